"""How close int4 models stay to the float ones: KL in nats a token, on text that calibration has not seen.

    python benchmarks/quality.py [MODEL ...] [--calibration TEXT_FILE] [--text TEXT_FILE ...] [--tokens N] [--quick]

It downloads the models, and needs bitsandbytes and gguf. Each ratio is to the better of NF4 and Q4_0. By default it
calibrates on the first half of Python's language reference, and measures on the second and on each `--text`.
Then it merges adapters into each model, and compares the logits with peft's.
`--quick` leaves out calibration and the merges.
"""

import argparse
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import bitsandbytes
import gguf
import peft
import torch
import transformers
from huggingface_hub import snapshot_download

from glm_doctor.checkpoints import merge, quantize
from glm_doctor_quant import dequantize_weight, quantize_weight

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
WINDOW = 512
ADAPTERS = {
    "LoRA": {},
    "rsLoRA, patterns": {"use_rslora": True, "rank_pattern": {"v_proj": 4, "c_fc": 4}, "alpha_pattern": {"c_attn": 4}},
    "DoRA": {"use_dora": True},
    "embeddings": {"target_modules": ["embed_tokens", "wte"]},
    "saved head": {"modules_to_save": ["lm_head"]},
}


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, torch_dtype=torch.float32).eval()


def by_nf4(rows):
    return bitsandbytes.functional.dequantize_4bit(*bitsandbytes.functional.quantize_4bit(rows, quant_type="nf4"))


def by_q4_0(rows):
    kind = gguf.GGMLQuantizationType.Q4_0
    return torch.from_numpy(gguf.dequantize(gguf.quantize(rows.numpy(), kind), kind))


def by_chatglms_formula(rows):
    return dequantize_weight(*quantize_weight(rows, 4), 4)


def rounded(model, rule):
    """The same layers as `quantize` takes."""
    for name, layer in model.named_modules():
        if type(layer).__name__ in ("Linear", "Conv1D") and name != "lm_head":
            rows = layer.weight if isinstance(layer, torch.nn.Linear) else layer.weight.T
            rows.copy_(rule(rows.detach().contiguous()))
    return model


def compare_quantizers(folder, scratch, texts, calibration):
    model = load(folder)
    exact = {name: [model(ids[None]).logits[0].log_softmax(-1) for ids in windows] for name, windows in texts.items()}

    def divergences(model):
        for name, windows in texts.items():
            found = (model(ids[None]).logits[0].log_softmax(-1) for ids in windows)
            each = [float((one.exp() * (one - other)).sum(-1).mean()) for one, other in zip(exact[name], found)]
            yield sum(each) / len(each)

    def show(name, found, note=""):
        print(f"  {name:24}", *(f"{kl:8.3f} {kl / best:5.2f}x" for kl, best in zip(found, better)), note, flush=True)

    print(f"  {'':24}", *(f"{name:>15}" for name in texts))
    rules = {"bitsandbytes NF4": by_nf4, "GGUF Q4_0": by_q4_0, "ChatGLM's formula": by_chatglms_formula}
    theirs = {name: list(divergences(rounded(load(folder), rule))) for name, rule in rules.items()}
    better = list(map(min, theirs["bitsandbytes NF4"], theirs["GGUF Q4_0"]))
    for name, found in theirs.items():
        show(name, found)
    ours = {"quantize --group-size 0": {"group_size": 0}, "quantize": {}}
    if calibration:
        ours["quantize --calibration"] = {"calibration": calibration}
    for name, options in ours.items():
        start = time.perf_counter()
        out = quantize(folder, scratch / name, bits=4, **options).out
        seconds = time.perf_counter() - start
        show(name, list(divergences(load(out))), f" in {seconds:.1f} s")


def compare_merges(folder, scratch, ids):
    for index, (name, options) in enumerate(ADAPTERS.items()):
        torch.manual_seed(0)
        model = load(folder)
        before = model(ids).logits
        model = peft.get_peft_model(
            model, peft.LoraConfig(**{"r": 8, "target_modules": "all-linear", **options})
        ).eval()
        for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
            parameter += 0.005 * torch.randn_like(parameter)
        model.save_pretrained(scratch / f"adapter{index}")
        out = merge(folder, scratch / f"adapter{index}", scratch / f"merged{index}", dtype="float32").out
        expected = model(ids).logits
        effect, error = ((logits - expected).abs().max() for logits in (before, load(out)(ids).logits))
        print(
            f"  merge, {name:16} the adapter moves logits by {effect:.2f}; ours are {error:.0e} from peft's", flush=True
        )


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--calibration", type=Path)
    parser.add_argument("--text", type=Path, action="append", default=[])
    parser.add_argument("--tokens", type=int, default=6 * WINDOW, help="of each text")
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # Some topics quote others.
    paragraphs = list(
        dict.fromkeys(" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    )
    first, second = "\n".join(paragraphs[: len(paragraphs) // 2]), "\n".join(paragraphs[len(paragraphs) // 2 :])
    texts = {"reference": second} | {path.name: path.read_text(encoding="utf-8") for path in options.text}
    for name in options.models:
        print(name)
        folder = snapshot_download(
            name, allow_patterns=["*.json", "*.txt", "model*.safetensors"], ignore_patterns="*/*"
        )
        tokenizer, windows = transformers.AutoTokenizer.from_pretrained(folder), {}
        for title, text in texts.items():
            parts = torch.tensor(tokenizer(text)["input_ids"]).chunk(max(1, options.tokens // WINDOW))
            windows[title] = [part[:WINDOW] for part in parts]
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "text").write_text(first, encoding="utf-8")
            calibration = options.calibration or Path(scratch, "text")
            compare_quantizers(folder, Path(scratch), windows, None if options.quick else calibration)
            if not options.quick:
                compare_merges(folder, Path(scratch), windows["reference"][0][None, :64])


if __name__ == "__main__":
    main()
