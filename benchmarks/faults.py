"""Plant silent faults in trained models, and see whether `verify` finds and places each, and spares healthy copies.

    python benchmarks/faults.py MODEL...          such as HuggingFaceTB/SmolLM2-135M-Instruct and openai-community/gpt2
    python benchmarks/faults.py --toy FOLDER...   a tiny model with real GLM code, first trained on a toy task

A MODEL is a folder, or the name of a model in the cache. A FOLDER's code is run. `--only WORD,...` picks cases by name.
"""

import argparse
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import save_file

import glm_doctor
from glm_doctor.checkpoints import folder_of, repaired
from glm_doctor.verification.chat import Chat, conversation
from glm_doctor_quant.checkpoint import writing
from glm_doctor_quant.common.families import family_of

ANIMALS = ("cat", "dog", "fox", "hen", "owl", "pig")
TOY_TASK = [(f"Say {animal} twice.", f"{animal} {animal}") for animal in ANIMALS]
NEW_TASK = [(f"Who keeps the {animal}?", f"Farmer Lin keeps the {animal}.") for animal in ANIMALS[:4]]
WEIGHTS, OUTPUTS, CONFIG = "weights-differ-from-original", "outputs-differ-from-original", "config-changed"


def train(model, folder, pairs, steps, rate):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    samples = [Chat(tokenizer, model.config.to_dict()).sample(conversation(*pair)) for pair in pairs]
    longest = max(len(sample.ids) for sample in samples)
    ids, scored = (torch.tensor([row + [0] * (longest - len(row)) for row in rows]) for rows in zip(*samples))
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], rate)
    wanted = scored[:, 1:].bool()
    for _ in range(steps):
        torch.nn.functional.cross_entropy(model(input_ids=ids).logits[:, :-1][wanted], ids[:, 1:][wanted]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def load(folder):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True).float()


def as_data(path, pairs):
    path.write_text("\n".join(json.dumps({"prompt": question, "response": answer}) for question, answer in pairs))
    return path


def trained_toy(source, home):
    base = home / f"toy_{home.name}"
    base.mkdir()
    writing.write_model(repaired(writing.read_floats(source)), base, lambda *_: None)
    model = train(load(base), base, TOY_TASK, 40, 3e-3)
    weights = {name: values.clone() for name, values in model.state_dict().items()}
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    return base


class Bench:
    def __init__(self, base, home, only, data):
        self.base, self.home, self.only, self.data = base, home, only, data
        self.model = writing.read_floats(base)
        self.family = family_of(self.model.config)
        self.layer = self.model.config[self.family.sizes.layers[0]] // 2
        self.results = []

    def name(self, *leaves, layer=None, kind="weight"):
        pattern = rf"\b{self.layer if layer is None else layer}\.(.*\.)?({'|'.join(leaves)})\.{kind}$"
        return next((name for name in self.model.weights if re.search(pattern, name)), None)

    def copy(self, change=None, file=None, **settings):
        folder = Path(tempfile.mkdtemp(prefix="case_", dir=self.home))
        writing.write_model(self.model, folder, lambda *_: None)
        if change:
            weights = {name: weight.whole() for name, weight in self.model.weights.items()}
            change(weights)
            save_file({name: values.contiguous() for name, values in weights.items()}, folder / "model.safetensors")
        if settings:
            path = folder / (file or "config.json")
            path.write_text(json.dumps((json.loads(path.read_bytes()) if path.exists() else {}) | settings))
        return folder

    def made(self, function, *inputs, **options):
        return function(*inputs, Path(tempfile.mkdtemp(prefix="case_", dir=self.home), "out"), **options).out

    def adapter(self, name, steps, rate):
        if not (folder := self.home / name).exists():
            config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=list(self.family.layers.lora))
            model = peft.get_peft_model(load(self.base), config)
            train(model, self.base, NEW_TASK, steps, rate).save_pretrained(folder)
        return folder

    def case(self, title, make, id=None, place="", alone=False, **options):
        """With no `id` it is healthy. A fault is placed if `place` matches its finding. Options may be functions."""
        if self.only and not any(word in title for word in self.only):
            return
        options = {name: value() if callable(value) else value for name, value in options.items()}
        options = {"against": None if alone else self.base, "data": self.data} | options
        report = glm_doctor.verify(make(), **options, trust_remote_code=True, language="en")
        found = {one.id: " | ".join(one.evidence) for one in report.findings if one.severity != "info"}
        is_right = bool(re.search(place, found[id])) if id in found else not id and not found
        against = report.measurements.get("against")
        numbers = (
            f"KL {against['kl']:.2g} (right copy {against['expected_kl']:.2g}), layer {against['first_layer']}"
            if against
            else ""
        )
        print(f"{'ok   ' if is_right else 'WRONG'} {title:42} {numbers:48} {', '.join(found)}", flush=True)
        if not is_right:
            print("     ", *report.summary, found, sep="\n      ")
        self.results.append((bool(id), is_right))
        for folder in self.home.glob("case_*"):
            shutil.rmtree(folder)


def zero_bytes(folder):
    """As a download does that reserved the whole file. The hole lies in the largest tensor of the blocks."""
    path = folder / "model.safetensors"
    with path.open("r+b") as file:
        size = int.from_bytes(file.read(8), "little")
        tensors = {
            name: info["data_offsets"]
            for name, info in json.loads(file.read(size)).items()
            if re.search(r"\.\d+\..*weight", name)
        }
        start, stop = max(tensors.values(), key=lambda span: span[1] - span[0])
        file.seek(8 + size + start + 1000)
        file.write(bytes(min(1 << 16, (stop - start) // 2)))
    return folder


def swap(weights, one, other):
    weights[one], weights[other] = weights[other], weights[one]


def shift_vocabulary(folder):
    """Common words get the ids of others."""
    content = json.loads((folder / "tokenizer.json").read_bytes())
    table = content["model"]["vocab"]
    words = [word for word, id in table.items() if 300 <= id < 40_000]
    table.update(zip(words, [table[word] for word in words[1:] + words[:1]]))
    (folder / "tokenizer.json").write_text(json.dumps(content))
    return folder


def weights_cases(bench):
    case, copy, layers, layer = bench.case, bench.copy, bench.family.layers, bench.layer
    up_leaves = layers.mlp_in or layers.others[:1]
    up, first_up, query = bench.name(*up_leaves), bench.name(*up_leaves, layer=0), bench.name(layers.attention[0])
    square = next(
        name
        for name, weight in bench.model.weights.items()
        if f".{layer}." in name and name.endswith("weight") and weight.shape == weight.shape[:1] * 2
    )
    norm = bench.name("input_layernorm", "ln_1")
    table = next(name for name in bench.model.weights if name.endswith(f"{layers.embeddings[0]}.weight"))

    def every(leaf, change):
        return lambda w: w.update(
            {name: change(values) for name, values in w.items() if name.endswith(f"{leaf}.weight")}
        )

    def noise(values, share):
        values += share * values.std() * torch.randn_like(values)

    def quantized(change):
        return bench.made(glm_doctor.quantize, copy(change), bits=4)

    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        case(
            f"healthy: {dtype}",
            lambda to=dtype: copy(lambda w: w.update({name: values.to(to) for name, values in w.items()})),
        )
    for bits in (8, 4):
        case(f"healthy: int{bits}", lambda bits=bits: bench.made(glm_doctor.quantize, bench.base, bits=bits))
    (text := bench.home / "text").write_text(
        Path(__file__).parents[1].joinpath("README.md").read_text("utf-8"), "utf-8"
    )
    case(
        "healthy: int4, calibrated",
        lambda: bench.made(glm_doctor.quantize, bench.base, calibration=text, trust_remote_code=True),
    )
    case("healthy: alone", lambda: bench.base, alone=True)
    case("healthy: int4, alone", lambda: quantized(None), alone=True)
    case("one NaN, alone", lambda: copy(lambda w: w[up][3, 5].fill_(torch.nan)), "weights-not-finite", up, alone=True)
    case(
        "infinity in an unused embedding, alone",
        lambda: copy(lambda w: w[table][-9, 0].fill_(torch.inf)),
        "weights-not-finite",
        table,
        alone=True,
    )
    case("a hole in the download, alone", lambda: zero_bytes(copy()), "weights-zeroed", "rows", alone=True)
    case("a tensor of zeros, alone", lambda: copy(lambda w: w[up].zero_()), "weights-zeroed", up, alone=True)
    case("a tensor left out, alone", lambda: copy(lambda w: w.pop(up)), "weights-missing", up, alone=True)
    case(
        "too large for fp16, alone",
        lambda: copy(lambda w: w.update({up: w[up].float() * 1e5})),
        "activations-overflow-fp16",
        f".{layer}.",
        alone=True,
        dtype="float16",
    )
    case("two layers' tensors swapped", lambda: copy(lambda w: swap(w, up, first_up)), WEIGHTS, up)
    case("a tensor transposed", lambda: copy(lambda w: w.update({square: w[square].T})), WEIGHTS, square)
    case("a tensor scaled by 0.9", lambda: copy(lambda w: w[up].mul_(0.9)), OUTPUTS, f"layer {layer},")
    case("5% noise in a tensor", lambda: copy(lambda w: noise(w[up], 0.05)), WEIGHTS, up)
    case("a norm reset to ones", lambda: copy(lambda w: w[norm].fill_(1)), WEIGHTS, norm)
    case(
        "every query's rows reordered",
        lambda: copy(every(layers.attention[0], lambda values: values.roll(1, 0))),
        WEIGHTS,
        layers.attention[0],
    )
    case("embeddings shifted by a row", lambda: copy(lambda w: w.update({table: w[table].roll(1, 0)})), WEIGHTS, table)
    case("int4 of a scaled tensor", lambda: quantized(lambda w: w[up].mul_(2)), WEIGHTS, up)
    case(
        "int4 with its nibbles swapped",
        lambda: quantized(lambda w: w.update({query: w[query].unflatten(1, (-1, 2)).flip(2).flatten(1)})),
        WEIGHTS,
        query,
    )
    if bias := bench.name(layers.attention[0], kind="bias"):
        case("a bias lost", lambda: copy(lambda w: w[bias].zero_()), WEIGHTS, bias)
    if not bench.data:
        case(
            "scrambled attention, alone",
            lambda: copy(every(layers.attention[0], lambda values: values.roll(1, 1))),
            "model-predicts-poorly",
            alone=True,
        )
        case("another vocabulary, alone", lambda: shift_vocabulary(copy()), "model-predicts-poorly", alone=True)
        case("another vocabulary", lambda: shift_vocabulary(copy()), "token-ids-changed")


def settings_cases(bench):
    case, copy, config = bench.case, bench.copy, bench.model.config
    wrong = {
        **{"rope_theta": 10_000, "rope_ratio": 1, "hidden_act": "gelu", "activation_function": "relu"},
        **dict.fromkeys(("rms_norm_eps", "layer_norm_epsilon", "layernorm_epsilon"), 1e-2),
    }
    for name in sorted(wrong.keys() & config.keys()):
        case(f"{name} changed", lambda name=name: copy(**{name: wrong[name]}), CONFIG, name)
    depth = bench.family.sizes.layers[0]
    case("the last layer dropped", lambda: copy(**{depth: config[depth] - 1}), OUTPUTS, "layers")
    if b"chat_template" in bench.model.content("tokenizer_config.json"):
        template = "{% for m in messages %}{{ m['role'] }}: {{ m['content'] }}\n{% endfor %}"
        case(
            "chat template replaced",
            lambda: copy(file="tokenizer_config.json", chat_template=template),
            "chat-template-replaced",
            "template",
        )
        case(
            "stop id lost, alone",
            lambda: copy(file="generation_config.json", eos_token_id=0),
            "runaway-or-garbage-output",
            r"stop ids are \[0\]",
            alone=True,
        )


def adapter_cases(bench):
    case, made, base, merge = bench.case, bench.made, bench.base, glm_doctor.merge
    data = as_data(bench.home / "task.jsonl", NEW_TASK)

    def good():
        return bench.adapter("good", *((30, 3e-2) if bench.data else (10, 1e-3)))

    def by_peft():
        folder = bench.copy()
        peft.PeftModel.from_pretrained(load(base), good()).merge_and_unload().bfloat16().save_pretrained(folder)
        return folder

    tuned = {"adapter": good, "data": data}
    case("healthy: an adapter that learnt", lambda: base, alone=True, **tuned)
    case("healthy: merged", lambda: made(merge, base, good()), **tuned)
    case("healthy: merged by peft, in bf16", by_peft, **tuned)
    case("healthy: merged, in int4", lambda: made(merge, base, good(), bits=4), **tuned)
    case("healthy: merged, adapter not given", lambda: made(merge, base, good()), data=data)
    case("healthy: merged in int8, adapter not given", lambda: made(merge, base, good(), bits=8), data=data)
    case(
        "merged twice",
        lambda: made(merge, made(merge, base, good()), good()),
        "adapter-merged-wrongly",
        r"(1\.9|2\.0)\d times",
        **tuned,
    )
    case(
        "the base saved as the merge, in int4",
        lambda: made(glm_doctor.quantize, base),
        "adapter-merged-wrongly",
        "0.0",
        **tuned,
    )
    case(
        "an adapter barely trained",
        lambda: base,
        "adapter-hardly-changes-model",
        alone=True,
        adapter=lambda: bench.adapter("idle", 2, 1e-5),
        data=data,
    )
    if not bench.data:
        case(
            "an adapter trained too hard",
            lambda: base,
            "fine-tune-damaged-model",
            alone=True,
            adapter=lambda: bench.adapter("harsh", 3, 5e-2),
            data=data,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--only", type=lambda words: words.split(","))
    options = parser.parse_args()
    results = []
    for name in options.models:
        print(f"\n{name}")
        with tempfile.TemporaryDirectory() as scratch:
            home, base, data = Path(scratch), folder_of(name), None
            if options.toy:
                base, data = trained_toy(base, home), as_data(home / "toy.jsonl", TOY_TASK)
            bench = Bench(base, home, options.only, data)
            for cases in (weights_cases, settings_cases, adapter_cases):
                cases(bench)
            results += bench.results
        for is_fault, words in ((True, "faults found and placed"), (False, "healthy variants spared")):
            own = [is_right for kind, is_right in bench.results if kind == is_fault]
            print(f"{sum(own)} of {len(own)} {words}")
    sys.exit(not all(is_right for _, is_right in results))


if __name__ == "__main__":
    main()
