"""Input past a limit is refused at once and by name; users' text stays text."""

import re

import pytest

from support.models import edit_json
from support.native import native_model
from support.systems import WINDOWS
from support.using import doctor, found

LOAD = "from transformers import AutoModel\nmodel = AutoModel.from_pretrained(path, load_in_8bit=True)"
HOSTILE = "\x1b]0;title\x07\u202e<b>$(touch x)`id`"
HOSTILE_NAME = re.sub(r"[\x00-\x1f<>]", "", HOSTILE) if WINDOWS else HOSTILE
OBEYED = re.compile(r"[\x00-\x09\x0b-\x1f\u202e]")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("long.py", "x = 1\n" * 100_001, "100,000 lines"),
        ("deep.py", LOAD + ".half()" * 5000, "nested too deeply|recursion"),
        ("data.json", "[" + "1," * 40_000 + "1]", "64 KiB"),
        ("deep.yaml", "[" * 20_000, "cannot be parsed"),
        ("tabs.yaml", "a:\n\tb: 1", "cannot be parsed"),
    ],
    ids=lambda value: value[:10],
)
def test_limits(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    result = doctor("check", tmp_path / name)
    assert (result.exit_code, name in result.output) == (2, True)
    assert re.search(cause, result.output)


def test_megabytes_of_kernels_on_one_line_are_within_the_limits(tmp_path):
    (tmp_path / "compiled.py").write_text(f"kernels = '{'QlpoOTFB' * 500_000}'\n")
    assert found(tmp_path / "compiled.py") == {}


def test_branches_and_aliases_are_followed_once_each(tmp_path):
    (tmp_path / "TRAIN.PY").write_text(f"{LOAD}\n" + "if a: model = model.half()\n" * 60)
    assert "quantized-model-moved" in found(tmp_path / "TRAIN.PY")
    doubling = "".join(f"n{n}: &n{n} [*n{n - 1}, *n{n - 1}]\n" for n in range(1, 60))
    (tmp_path / "args.yaml").write_text(
        f"n0: &n0 [1]\n{doubling}output_dir: !!python/name:os.system x\nno_cuda: *n59\n"
    )
    assert doctor("check", tmp_path / "args.yaml").exit_code in (0, 1)


@pytest.mark.parametrize("format", ["text", "markdown"])
@pytest.mark.parametrize("command", ["check", "fix"])
def test_text_from_files_is_neither_obeyed_nor_rendered(tmp_path, command, format):
    model = native_model(tmp_path / HOSTILE_NAME)
    edit_json(
        model / "config.json",
        model_type=HOSTILE,
        vocab_size=70,
        torch_dtype=HOSTILE,
        auto_map={"AutoModel": f"{HOSTILE}.X"},
    )
    script = tmp_path / f"{HOSTILE_NAME}.py"
    script.write_text(f"{LOAD}.half()  # {HOSTILE}\nAutoModel.from_pretrained('/{HOSTILE}')\n", encoding="utf-8")
    output = doctor(command, model, script, "--format", format, "-v").output
    assert "title" in output
    assert not OBEYED.search(output)
    if format == "markdown":
        assert "<b>" not in re.sub(r"(?s)~~~~diff.*?\n~~~~|(`+)[^`].*?(?<!`)\1(?!`)", "", output)
