"""`check` on models and projects against importing torch, which every peer pays; and `explain` on long logs.

Whole processes, best of 7; best of 2 for the projects.

python benchmarks/diagnosis.py [MODEL_FOLDER...]
"""

from __future__ import annotations

import compileall
import json
import os
import random
import sys
import tempfile
from importlib.util import find_spec
from itertools import cycle, product
from pathlib import Path
from unittest.mock import patch

from processes import Cost, measure

ERROR = "RuntimeError: Only Tensors of floating point and complex dtype can require gradients (quantization.py)\n"
WORDS = "step loss epoch object has no attribute transformers 训练 File line in forward error warning"
LOG_BYTES = 200_000_000
EXPERTS = 64
SCRIPT = """\
import torch
from transformers import AutoModel, TrainingArguments
{base}

class Own(Base):
    def rows(self):
        return len(self.tokenizer)

model = AutoModel.from_pretrained("THUDM/chatglm3-6b", trust_remote_code=True)
Own(model, TrainingArguments("out", evaluation_strategy="steps"))
"""
FUNCTION = """\
def step{n}(model, batch, scale={n}):
    total = 0
    for name, rows in batch.items():
        if name.startswith("input"):
            rows = rows.to(model.device)
        total += model(rows, use_cache=False).loss * scale
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    return {{"loss": total, "step": {n}}}


"""
READ_HEADERS = """
import json, pathlib, sys
for path in pathlib.Path(sys.argv[1]).glob("*.safetensors"):
    with path.open("rb") as file:
        json.loads(file.read(int.from_bytes(file.read(8), "little")))
"""


def best(*arguments: object, runs: int = 7) -> Cost:
    return min(measure(*arguments, statuses=(0, 1)) for _ in range(runs))


def hollow_experts(folder: Path, layers: int, experts: int) -> Path:
    """A checkpoint of GLM-4.5-Air's layer shapes, a shard a layer, with holes for its data."""
    folder.mkdir()
    files = {}
    for layer in range(layers):
        parts = [f"experts.{n}.{part}_proj" for n in range(experts) for part in ("gate", "up", "down")]
        names = [f"model.layers.{layer}.mlp.{part}.weight" for part in parts]
        if layer == 0:
            names.append("model.embed_tokens.weight")
        size = 1408 * 4096 * 2
        file = f"model-{layer:05}.safetensors"
        entries = {
            name: {"dtype": "BF16", "shape": [1408, 4096], "data_offsets": [n * size, (n + 1) * size]}
            for n, name in enumerate(names)
        }
        header = json.dumps(entries).encode()
        with (folder / file).open("wb") as stream:
            stream.write(len(header).to_bytes(8, "little") + header)
            stream.truncate(8 + len(header) + size * len(names))
        files |= dict.fromkeys(names, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps({"model_type": "glm4_moe", "num_hidden_layers": layers}))
    return folder


def hollow_packages(folder: Path, count: int) -> Path:
    for number in range(count):
        metadata = folder / f"package{number}-1.0.dist-info"
        metadata.mkdir(parents=True)
        (metadata / "METADATA").write_text(f"Name: package{number}\nVersion: 1.0\nRequires-Dist: torch>=2\n")
        (metadata / "RECORD").write_text(f"package{number}.py,,0\n")
        (folder / f"package{number}.py").touch()
    return folder


def generated_project(folder: Path, lines: int) -> Path:
    """Every file imports transformers, derives from a class of the file before it, and has calls to repair."""
    for number in range(lines // 500):
        file = folder / f"part{number // 20}" / f"job{number}.py"
        file.parent.mkdir(parents=True, exist_ok=True)
        base = f"from job{number - 1} import Own as Base" if number % 20 else "from transformers import Trainer as Base"
        file.write_text(SCRIPT.format(base=base) + "".join(FUNCTION.format(n=n) for n in range(49)))
    return folder


def copied_project(folder: Path, lines: int) -> Path:
    """The installed peft and accelerate, as many times as it takes."""
    roots = [Path(find_spec(name).origin).parent for name in ("peft", "accelerate")]
    files = [(root.parent, file) for root in roots for file in sorted(root.rglob("*.py"))]
    for number, (site, file) in enumerate(cycle(files)):
        copy = folder / f"copy{number // len(files)}" / file.relative_to(site)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(data := file.read_bytes())
        if (lines := lines - data.count(b"\n")) <= 0:
            break
    return folder


def write_log(path: Path, line_end: str, encoding: str) -> Path:
    words = WORDS.split()
    lines = (
        f"\x1b[32m[rank{n % 8}]: {' '.join(random.choices(words, k=9))} {random.random()}{line_end}"
        for n in range(9000)
    )
    block = "".join(lines).encode(encoding)
    with path.open("wb") as file:
        for index in range(count := LOG_BYTES // len(block)):
            file.write(block)
            if index == count // 2:
                file.write(ERROR.encode(encoding))
    return path


def main() -> None:
    def show(name: str, cost: Cost, note: str = "") -> None:
        print(f"{name:48}{cost.seconds:7.3f} s{cost.peak / 2**20:6.0f} MiB  {note}")

    # As pip did for torch. An editable install has no bytecode if PYTHONDONTWRITEBYTECODE is set.
    for package in ("glm_doctor", "glm_doctor_fixes", "glm_doctor_quant"):
        compileall.compile_dir(Path(find_spec(package).origin).parent, quiet=1)
    with tempfile.TemporaryDirectory() as scratch:
        show("import torch", torch := best("-c", "import torch"))
        for model in (hollow_experts(Path(scratch, "small"), 2, 2), *sys.argv[1:]):
            cost = best("-m", "glm_doctor", "check", model)
            show(f"check {Path(model).name}", cost, f"{torch.seconds / cost.seconds:.1f}x faster")
        for count in (300, 3000):
            with patch.dict(os.environ, PYTHONPATH=str(hollow_packages(Path(scratch, f"site{count}"), count))):
                show(f"check with {count} more packages", best("-m", "glm_doctor", "check", Path(scratch, "small")))
        for make, lines in product((generated_project, copied_project), (100_000, 1_000_000)):
            cost = best("-m", "glm_doctor", "check", make(Path(scratch, f"{make.__name__}{lines}"), lines), runs=2)
            note = f"{cost.seconds / torch.seconds:.1f}x `import torch`"
            show(f"check {make.__name__.replace('_', ' ')}, {lines:,} lines", cost, note)
        for name, line_end, encoding in (
            ("UTF-8", "\n", "utf-8"),
            ("UTF-16", "\r\n", "utf-16-le"),
            ("one line", " ", "gbk"),
        ):
            log = write_log(Path(scratch, "log"), line_end, encoding)
            show(f"explain 200 MB, {name}", measure("-m", "glm_doctor", "explain", log, statuses=(1,)))
        # Last, because building these raises the peak that children start from.
        for name, shards in (("100 GB", 46), ("1 TB", 460)):
            model = hollow_experts(Path(scratch, name), shards, EXPERTS)
            headers = best("-c", READ_HEADERS, model).seconds
            show(
                f"check {name}, {shards} shards, {shards * 3 * EXPERTS} tensors",
                best("-m", "glm_doctor", "check", model),
                f"headers alone {headers:.3f} s",
            )


if __name__ == "__main__":
    main()
