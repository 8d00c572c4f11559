"""Shell scripts and notebooks are read, and edited with every other byte left as it was."""

import json

import pytest

from glm_doctor_fixes.context import Context
from glm_doctor_fixes.editing.commands import Commands
from glm_doctor_fixes.editing.notebook import Notebook
from glm_doctor_fixes.folder import Folder
from glm_doctor_fixes.plan import open_defects, plan_repairs
from support.stand_ins import lay_out_libraries


@pytest.fixture
def context(tmp_path):
    return Context(lay_out_libraries(tmp_path))


@pytest.mark.parametrize(
    ("name", "text", "script", "options"),
    [
        (
            "a.sh",
            "N=2\ntorchrun --nproc-per-node=$N t.py \\\n --a $N --b-c=x --d # --e",
            "t.py",
            {"a": 2, "b_c": "x", "d": True},
        ),
        (
            "a.sh",
            'M="my model"\ncd job && python3 -u t.py --m "$M" --n ${X:-1e-4} > log 2>&1 &',
            "job/t.py",
            {"m": "my model", "n": 1e-4},
        ),
        (
            "a.sh",
            'O="--a 1 \\\n --b"\nO+=" --c false"\naccelerate launch --x y t.py $O "$@"',
            "t.py",
            {"a": 1, "b": True, "c": False},
        ),
        (
            "a.sh",
            'o=(\n --a -1 # x\n --b "y z"\n)\nCMD="deepspeed t.py"\neval $CMD "${o[@]}"',
            "t.py",
            {"a": -1, "b": "y z"},
        ),
        (
            "a.sh",
            "export P=$(shuf -n 1 | cat)\npython -m torch.distributed.run -m p.t --a $P --b $(x --c) | tee l",
            "p/t.py",
            {"a": ..., "b": ...},
        ),
        (
            "a.sh",
            "cat <<END\npython x.py --z\nEND\necho python y.py --z\nif x; then A=1; python t.py --a $A; fi",
            "t.py",
            {"a": 1},
        ),
        (
            "a.bat",
            '@echo off\r\nREM python x.py --z\r\nset "m=D:\\模型"\r\npython src\\t.py ^\r\n --m %M% --a %*',
            "src/t.py",
            {"m": "D:\\模型", "a": True},
        ),
        ("a.sh", "llamafactory-cli train --a x y", None, {"a": ["x", "y"]}),
    ],
)
def test_launches(name, text, script, options):
    [launch] = Commands(name, text.encode("gbk")).launches
    assert (launch.script, {key: entry.value for key, entry in launch.options.items()}) == (script, options)


def test_a_variable_that_doubles_stays_small():
    text = "A=x\n" + 'A="$A $A"\nB=$B$B$A\n' * 60 + "python t.py --a $B"
    assert len(Commands("a.sh", text.encode()).launches) == 1


def notebook(*cells, **options):
    """A cell's source is a list of lines, but for one that has a single line."""
    sources = (cell.splitlines(keepends=True) if "\n" in cell else cell for cell in cells)
    output = {"output_type": "stream", "text": ['"source": ["evaluation_strategy"] 损失']}
    code = [{"cell_type": "code", "outputs": [output], "metadata": {"source": 1.50}, "source": own} for own in sources]
    return json.dumps({"cells": [{"cell_type": "markdown", "source": ["no_cuda"]}, *code], "nbformat": 4}, **options)


@pytest.mark.parametrize("layout", [{"indent": 1, "ensure_ascii": False}, {"indent": 4}, {}])
@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig")])
def test_only_the_repaired_lines_of_a_notebook_change(context, layout, newline, encoding):
    cells = [
        "!pip install 'x' \\\n  y # 安装\n%cd ..\npip install z\nfiles = !ls\nx = (5\n% 2)\nfor a in b:\n    !echo {a}\nx?",
        "%%time\nfrom transformers import TrainingArguments, AdamW",
        "%%html\n<b>no_cuda</b>",
        "def broken(:",
        "名 = '好'; %s",
        "await x\n%time TrainingArguments('输出', no_cuda=True)\n",
    ]
    after = [
        cell.replace("no_cuda=", "use_cpu=").replace(", AdamW", "\nfrom torch.optim import AdamW") for cell in cells
    ]
    before, after = (notebook(*own, **layout).replace("\n", newline).encode(encoding) for own in (cells, after))
    folder = Folder({"a.ipynb": before}, context)
    assert [defect.place for _, defect in open_defects(folder)] == ["a.ipynb:cell 3:2", "a.ipynb:cell 7:2"]
    assert [*folder.unreadable] == ["a.ipynb:cell 5", "a.ipynb:cell 6"]
    assert [change.after for change in plan_repairs(folder.files, context=context).changes] == [after]


def test_the_commands_of_a_notebook():
    cells = (
        "x = '好'\n!python a.py \\\n --a 1",
        "%%bash\nB=2\npython b.py --b $B",
        "%run c.py --c",
        "'''\n!python d.py\n'''",
    )
    launches = Notebook("a.ipynb", notebook(*cells).encode()).commands.launches
    assert [(launch.script, *launch.options) for launch in launches] == [("a.py", "a"), ("b.py", "b"), ("c.py", "c")]


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"cells": 1}', '{"cells": [{"cell_type": "code", "source": [1]}]}'])
def test_a_damaged_notebook_is_named(text):
    assert [*Folder({"a.ipynb": text.encode()}).unreadable] == ["a.ipynb"]


PREFIX = """\
import torch
saved = torch.load(sys.argv[1] + "/pytorch_model.bin")
prefix_encoder = saved
"""


def test_a_prefix_is_read_from_either_file(context, tmp_path):
    from types import SimpleNamespace

    import torch
    from safetensors.torch import save_file

    [change] = plan_repairs({"a.py": PREFIX.encode()}, context=context).changes
    for value, name, save in ((1, "model.safetensors", save_file), (2, "pytorch_model.bin", torch.save)):
        save({"w": torch.tensor([value])}, str(tmp_path / name))
        exec(change.after, names := {"sys": SimpleNamespace(argv=["a.py", str(tmp_path)])})
        assert names["saved"]["w"] == value
    for other in (PREFIX.replace("prefix_encoder", "x"), PREFIX.replace("saved = t", "if exists(x): saved = t")):
        assert not open_defects(Folder({"a.py": other.encode()}, context))


PARSER = "from transformers import HfArgumentParser, TrainingArguments\nHfArgumentParser(TrainingArguments)\n"


def repaired(files, context):
    files = {name: text if isinstance(text, bytes) else text.encode() for name, text in files.items()}
    return {change.name: change.after for change in plan_repairs(files, context=context, only=files).changes}


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("a.sh", "python t.py --a 1 --overwrite_output_dir # 好", "python t.py --a 1 # 好"),
        ("a.sh", "python t.py \\\n  --overwrite_output_dir True \\\n  --a\nls", "python t.py \\\n  --a\nls"),
        ("a.sh", "python t.py --a \\\r\n  --overwrite_output_dir\r\nls", "python t.py --a\r\nls"),
        ("a.sh", "python t.py --evaluation-strategy=$S --no_cuda", "python t.py --eval_strategy=$S --use_cpu"),
        ("a.sh", 'A="--no_cuda --overwrite_output_dir"\npython t.py $A x', 'A="--use_cpu"\npython t.py $A x'),
        ("a.sh", "python t.py --group_by_length", "python t.py --train_sampling_strategy group_by_length"),
        (
            "scripts/a.bat",
            "rem 好\r\npython ..\\t.py ^\r\n --overwrite_output_dir\r\npause",
            "rem 好\r\npython ..\\t.py\r\npause",
        ),
        (
            "a.ipynb",
            notebook("x = '好'\n!python t.py --no_cuda \\\n --overwrite_output_dir"),
            notebook("x = '好'\n!python t.py --use_cpu"),
        ),
    ],
)
def test_options_are_updated(context, name, before, after):
    assert repaired({name: before.encode("gbk"), "t.py": PARSER}, context) == {name: after.encode("gbk")}


@pytest.mark.parametrize(
    ("files", "is_repaired"),
    [
        ({"t.py": "from args import get", "args.py": f"def get(): pass\n{PARSER}"}, True),
        (
            {
                "t.py": "from args import Own\n" + PARSER.replace("(TrainingArguments", "([Own]"),
                "args.py": "import transformers\nclass Own(transformers.TrainingArguments): pass",
            },
            True,
        ),
        ({"t.py": PARSER, "other.py": "parser.add_argument('--overwrite_output_dir')"}, True),
        ({"t.py": "import args\nparser.parse_args()", "args.py": PARSER}, False),
        ({"t.py": f"{PARSER}class Own:\n    overwrite_output_dir: bool = False"}, False),
        ({"t.py": f"{PARSER}if args.overwrite_output_dir: clear()"}, False),
        ({"t.py": PARSER.replace("(TrainingArguments", "((Unseen, TrainingArguments)")}, False),
        ({"other.py": PARSER}, False),
    ],
)
def test_only_an_option_that_reaches_the_library_is_dropped(context, files, is_repaired):
    assert ("a.sh" in repaired({"a.sh": "python t.py --overwrite_output_dir", **files}, context)) == is_repaired


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_commands_of_a_readme_are_repaired_and_its_prose_is_kept(context, newline):
    readme = (
        "It's 微调: python t.py --no_cuda\n```python\npython t.py --no_cuda\n```\npython t.py --no_cuda\n"
        "```\ncd other; echo it's --so\n```\n  ```shell\n  $ deepspeed t.py \\\n    --{} 0.1\n  ```\n"
    ).replace("\n", newline)
    files = {"job/t.py": PARSER, "other/t.py": "", "job/README_zh.md": readme.format("warmup_ratio")}
    assert repaired(files, context) == {"job/README_zh.md": readme.format("warmup_steps").encode()}


RESUME = """\
import os, torch
name = os.path.join(folder, "pytorch_model.bin")
if not os.path.exists(name):
    name = os.path.join(folder, "adapter_model.bin")
if os.path.exists(name):
    set_peft_model_state_dict(model, torch.load(name))
else:
    print("not found")
"""


@pytest.mark.parametrize(
    ("script", "other", "is_passed_over"),
    [
        (RESUME, "", True),
        (RESUME, "torch.save(args, 'args.bin')  # not adapter_model.bin", True),
        (RESUME, "torch.save(state, os.path.join(out, 'adapter_model.bin'))", False),
        (RESUME.replace('print("not found")', "model.load_adapter(folder)"), "", False),
        (f"{RESUME}model.save_pretrained(out, safe_serialization=False)", "", False),
        (RESUME.replace("torch.load(name)", "torch.load(own)"), "", False),
    ],
)
def test_a_resume_that_looks_only_for_a_bin_file(context, script, other, is_passed_over):
    defects = open_defects(Folder({"a.py": script.encode(), "b.py": other.encode()}, context))
    assert [defect.id for _, defect in defects] == ["checkpoint-is-safetensors"] * is_passed_over


OWN_ARGUMENTS = "class TrainingArguments(transformers.TrainingArguments): pass\n"
PARSES = "def main(): transformers.HfArgumentParser(TrainingArguments)\n"


@pytest.mark.parametrize(
    ("code", "is_sure"),
    [
        (OWN_ARGUMENTS + PARSES, True),
        (f"if x:\n    {OWN_ARGUMENTS}{PARSES}", False),
        (f"{PARSES}main()\n{OWN_ARGUMENTS}", False),
        (f"def other():\n    global TrainingArguments\n    TrainingArguments = x\n{OWN_ARGUMENTS}{PARSES}", False),
    ],
)
def test_a_class_that_takes_the_name_of_an_import(context, code, is_sure):
    script = f"import transformers\nfrom elsewhere import TrainingArguments\n{code}"
    assert bool(repaired({"t.py": script, "a.sh": "python t.py --no_cuda\n"}, context)) == is_sure
