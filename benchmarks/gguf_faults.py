"""Plant faults in a right GGUF file, and see whether `verify` finds and places each, and spares right variants.

    python benchmarks/gguf_faults.py FILE FOLDER [--quantize LLAMA_QUANTIZE [--imatrix FILE]] [--only WORD,...]

FILE is a conversion of FOLDER in floats, by any converter. With llama.cpp's `llama-quantize`, its types are tried too.
No model code is run.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np

import glm_doctor
from glm_doctor_quant.checkpoint.measuring.gguf import GgufTokenizer, read_gguf

WEIGHTS, MISSING, CONFIG = "weights-differ-from-original", "weights-missing", "config-changed"
TOKENS, IDS, CHAT = "token-ids-changed", "tokenizer-behaves-differently", "chat-template-replaced"
TYPES = ("Q8_0", "Q6_K", "Q5_K_M", "Q5_1", "Q4_K_M", "Q4_0", "IQ4_XS", "Q3_K_M", "Q2_K")
WITH_IMATRIX = ("Q4_0", "Q4_K_M", "IQ3_XXS", "Q2_K", "IQ2_XS", "IQ1_M")
T = "tokenizer.ggml."


class Bench:
    def __init__(self, options, home):
        self.options, self.out = options, home / "case.gguf"
        self.file = read_gguf(options.file)
        self.known = self.found(options.file)
        self.results = []
        print("What the file has already, which is not counted:", self.known or "nothing")

    def found(self, path):
        report = glm_doctor.verify(path, against=self.options.folder, language="en")
        return {one.id: " | ".join(one.evidence) for one in report.findings if one.severity != "info"}

    def write(self, change=None, settings=(), **splitting):
        """A setting that is None is left out."""
        tensors = {name: weight.whole().half().numpy() for name, weight in self.file.weights.items()}
        tensors |= {name: self.file.weights[name].whole().numpy() for name in tensors if self.file.kinds[name] == "F32"}
        if change:
            change(tensors)
        stated = self.file.settings | dict(settings)
        writer = gguf.GGUFWriter(self.out, stated.pop("general.architecture"), **splitting)
        for key, value in stated.items():
            if value is not None:
                kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
                writer.add_key_value(key, value, kind)
        for name, values in tensors.items():
            writer.add_tensor(name, np.ascontiguousarray(values))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return min(self.out.parent.glob("case*.gguf"))

    def quantized(self, source, kind, *options):
        out = self.out.with_name("case_quantized.gguf")
        subprocess.run([self.options.quantize, *options, source, out, kind, "1"], check=True, capture_output=True)
        return out

    def case(self, title, make, id=None, place=""):
        """With no `id` it is right. A fault is placed if its finding has `place`."""
        if self.options.only and not any(word in title for word in self.options.only):
            return
        found = {id: words for id, words in self.found(make()).items() if words != self.known.get(id)}
        is_right = place in found[id] if id in found else not id and not found
        print(f"{'ok   ' if is_right else 'WRONG'} {title:42} {', '.join(found) if is_right else found}", flush=True)
        self.results.append((bool(id), is_right))
        for path in self.out.parent.glob("case*"):
            path.unlink()


def tensor_cases(bench):
    case, write, names = bench.case, bench.write, [*bench.file.weights]
    down, other = (next(name for name in names if f"blk.{block}.attn_output.weight" in name) for block in (1, 0))
    query = next(name for name in names if re.match(r"blk\.1\.attn_q\w*\.weight", name) and "norm" not in name)
    table, norm = "token_embd.weight", "blk.1.attn_norm.weight"

    def swap(t):
        t[down], t[other] = t[other], t[down]

    def put(name, place, value):
        return lambda t: t[name].__setitem__(place, value(t[name]))

    def halves(values):
        return values.reshape(-1, 8, 2, values.shape[-1]).swapaxes(1, 2).reshape(values.shape)

    faults = {
        "a tensor left out": (lambda t: t.pop(down), MISSING, down),
        "two layers' tensors swapped": (swap, WEIGHTS, down),
        "a tensor doubled": (put(down, ..., lambda values: values * 2), WEIGHTS, down),
        "queries in another order": (put(query, ..., halves), WEIGHTS, query),
        "a norm plus one": (put(norm, ..., lambda values: values + 1), WEIGHTS, norm),
        "one token's embedding": (put(table, 700, lambda values: values[900]), WEIGHTS, "from 700 to 700"),
    }
    if experts := next((name for name in names if "_exps" in name), None):
        faults["one expert for another"] = put(experts, 1, lambda values: values[0]), WEIGHTS, experts
    if bias := next((name for name in names if re.search(r"attn_q\w*\.bias", name)), None):
        faults["a bias left out"] = lambda t: t.pop(bias), MISSING, bias
    case("right: written again", write)
    case("right: in several files", lambda: write(split_max_tensors=len(names) // 3))
    case("right: in float32", lambda: write(lambda t: t.update({name: t[name].astype("float32") for name in t})))
    case("one NaN", lambda: write(put(down, (3, 5), lambda _: np.nan)), "weights-not-finite", down)
    case("a tensor scaled by 0.98", lambda: write(put(down, ..., lambda values: values * 0.98)), WEIGHTS, down)
    for title, (change, id, place) in faults.items():
        case(title, lambda change=change: write(change), id, place)
    if not bench.options.quantize:
        return
    for kind in TYPES:
        case(f"right: {kind}", lambda kind=kind: bench.quantized(bench.options.file, kind))
    for kind in WITH_IMATRIX if bench.options.imatrix else ():
        options = ("--imatrix", bench.options.imatrix)
        case(f"right: {kind}, imatrix", lambda kind=kind, o=options: bench.quantized(bench.options.file, kind, *o))
    for kind in ("Q4_K_M", "Q2_K"):
        for title, (change, id, place) in faults.items():
            case(f"{title}, in {kind}", lambda c=change, k=kind: bench.quantized(write(c), k), id, place)


def setting_cases(bench):
    stated = bench.file.settings
    tokenizer, own = GgufTokenizer(stated), stated["general.architecture"]

    def case(title, settings, *expected):
        bench.case(title, lambda: bench.write(settings=settings), *expected)

    wrong = {"rope.freq_base": 500.0, "attention.layer_norm_rms_epsilon": 1e-3, "context_length": 64}
    wrong |= {"rope.dimension_count": 4, "rope.scaling.factor": 4.0}
    if f"{own}.expert_count" in stated:
        wrong |= {"expert_used_count": 1, "expert_weights_scale": 0.5, "expert_gating_func": 1}
    for name, value in wrong.items():
        case(f"{name} changed", {f"{own}.{name}": value}, CONFIG, name)
    case("right: scaling by one", {f"{own}.rope.scaling.type": "linear", f"{own}.rope.scaling.factor": 1.0})

    tokens, types = [*tokenizer.tokens], [*tokenizer.types]
    tokens[3000], tokens[3001], types[3000] = tokens[3001], tokens[3000], gguf.TokenType.CONTROL.value
    case("two tokens swapped", {f"{T}tokens": tokens}, TOKENS, "id 3000")
    case("a word that is never printed", {f"{T}token_type": types}, TOKENS, "id 3000")
    case("an end token after each text", {f"{T}add_eos_token": True}, IDS, "round each text")
    stops = {f"{T}{role}_token_id": 3000 for role in ("eos", "eot")}
    case("a word as the stop id", stops, "runaway-or-garbage-output", "3000")
    if merges := tokenizer.merges:
        case("no pre-tokenizer", {f"{T}pre": None}, IDS)
        case("the last merges lost", {f"{T}merges": merges[: len(merges) * 9 // 10]}, IDS)
        case("merges in reverse", {f"{T}merges": merges[::-1]}, IDS)
    else:
        case("no scores", {f"{T}scores": None}, IDS)
        case("the first blank", {f"{T}add_space_prefix": not stated.get(f"{T}add_space_prefix", True)}, IDS)
    if template := tokenizer.chat_template:
        key = "tokenizer.chat_template"
        case("right: a comment in the template", {key: "{# a note #}" + template})
        case("no template", {key: None}, CHAT, "no chat template")
        case("a line break after the template", {key: template + "{{ '\\n' }}"}, CHAT, "in a conversation")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("folder")
    parser.add_argument("--quantize")
    parser.add_argument("--imatrix")
    parser.add_argument("--only", type=lambda words: words.split(","))
    with tempfile.TemporaryDirectory() as home:
        bench = Bench(parser.parse_args(), Path(home))
        tensor_cases(bench)
        setting_cases(bench)
    for is_fault, words in ((True, "faults found and placed"), (False, "right variants spared")):
        own = [is_right for kind, is_right in bench.results if kind == is_fault]
        print(f"{sum(own)} of {len(own)} {words}")
    sys.exit(not all(is_right for _, is_right in bench.results))


if __name__ == "__main__":
    main()
