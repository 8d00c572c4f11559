"""The manual is true: its links lead somewhere, and its examples run."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from glm_doctor.cli import COMMANDS
from support.checkpoints import native_model, save_adapter
from support.convertible import remote_adapter, remote_model
from support.models import edit_json, lay_out, repair
from support.systems import CAN_LINK
from support.using import doctor, load, run_python

PROJECT = Path(__file__).parents[1]
PAGES = [path.relative_to(PROJECT).as_posix() for path in sorted([*PROJECT.glob("*.md"), *PROJECT.glob("docs/*.md")])]
BLOCK = re.compile(r"(?ms)^```(\w*)\n(.*?)^```")
WRITTEN_PAGES = [page for page in PAGES if not page.startswith("docs/failures")]  # the others are generated
TWINS = [page for page in WRITTEN_PAGES if page.replace(".md", ".zh.md") in PAGES]
TRAIN = """\
import torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("chatglm2-6b", trust_remote_code=True)
model(input_ids=torch.tensor([[5, 6, 7]]), labels=torch.tensor([[5, 6, 7]])).loss.backward()
"""
# What the pages' Python takes for granted.
SETTING = """\
import os, glm_doctor, torch, transformers
from support.using import load
os.chdir(sys.argv[1])
glm_doctor.preflight()
model, folder, linear = load(Path("chatglm2-6b")), "saved", torch.nn.Linear(8, 8)
sample = {"input_ids": [5, 6, 7], "labels": [5, 6, 7]}
arguments = transformers.TrainingArguments("out", max_steps=2, report_to=[])
trainer = transformers.Trainer(model, arguments, train_dataset=[sample] * 8)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
batches = [{name: torch.tensor([ids]) for name, ids in sample.items()}] * 2
"""


def text_of(page):
    return (PROJECT / page).read_text("utf-8")


def blocks(page, *languages):
    return [code for language, code in BLOCK.findall(text_of(page)) if language in languages]


def typed_lines(page):
    """What the reader types at a shell, without the output."""
    lines = []
    for language, code in BLOCK.findall(text_of(page)):
        if language == "sh":
            lines += code.splitlines()
        elif language == "console":
            lines += re.findall(r"(?m)^\$ (.*)", code)
    return [shlex.split(line, comments=True) for line in lines]


def commands(page):
    return [words[1:] for words in typed_lines(page) if words[0] == "glm-doctor"]


def run_command(arguments):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run([sys.executable, "-m", "glm_doctor", *arguments], env=environment, capture_output=True)
    only_looks = arguments[0] in ("check", "explain", "fix") and "--apply" not in arguments
    assert done.returncode in ((0, 1) if only_looks else (0,)), (arguments, done.stdout[-2000:], done.stderr[-2000:])


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """The files that the examples name."""
    for name, kind in (("chatglm2-6b", "glm2"), ("chatglm2-6b-int4", "glm2-int4"), ("model", "glm2")):
        config = lay_out(kind, tmp_path / name) / "config.json"
        classes = json.loads(config.read_bytes())["auto_map"]
        edit_json(config, auto_map=classes | {"AutoModel": classes["AutoModelForCausalLM"]})
    base = repair(lay_out("glm2", tmp_path / "repaired"))
    save_adapter(load(base), tmp_path / "lora", target_modules=["query_key_value"])
    (tmp_path / "train.py").write_text(TRAIN)
    (tmp_path / "train.sh").write_text(f"'{sys.executable}' train.py\n")
    (tmp_path / "arguments.json").write_text('{"output_dir": "out", "evaluation_strategy": "no"}')
    (tmp_path / "error.log").write_text("AttributeError: 'ChatGLMTokenizer' object has no attribute 'tokenizer'")
    if CAN_LINK:
        (tmp_path / ".venv").symlink_to(sys.prefix)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([\w./]*)#?([\w-]*)\)", text_of(page)):
        target = (PROJECT / page).parent / file if file else PROJECT / page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(("page", "language"), [("docs/failures.md", "en"), ("docs/failures.zh.md", "zh")])
def test_the_reference_is_current(page, language):
    written = doctor("explain", "--all", "--format", "markdown", "--lang", language).output
    assert text_of(page).splitlines() == written.splitlines(), "see Add a failure, in docs/architecture.md"


def test_the_readme_and_the_tasks_have_chinese_twins():
    assert {"README.md", "docs/loading.md", "docs/training.md", "docs/deploy.md"} <= set(TWINS)


@pytest.mark.parametrize("page", TWINS)
def test_twins_give_the_same_commands(page):
    def instructions(page):
        python = [re.sub(r" +#.*", "", block) for block in blocks(page, "python")]
        return typed_lines(page), python, re.findall(r"`(glm-doctor [^`]*)`", text_of(page))

    assert instructions(page) == instructions(page.replace(".md", ".zh.md"))


@pytest.mark.parametrize("page", WRITTEN_PAGES)
def test_the_findings_that_are_shown_have_the_real_words(page):
    language = "zh" if page.endswith(".zh.md") else "en"
    in_reports = re.findall(
        r"(?m)^ *(?:error|warning|错误|警告) ([a-z0-9-]+)(?: \(.*?\))?: (.*?)(?: \(.*)?$", text_of(page)
    )
    in_logs = re.findall(r"(?:error|warning|错误|警告) \[([a-z0-9-]+)\] (.*?)(?: \(|（)", text_of(page))
    for id, message in in_reports + in_logs:
        assert message in doctor("explain", id, "--lang", language).output


@pytest.mark.parametrize("page", PAGES)
def test_plain_words(page):
    """The manual says "repair" and "affects". A released name in backticks may hold the other words."""
    prose = re.sub(r"`[^`\n]+`", "", text_of(page))
    assert not re.findall(r"(?i)\b(?:(?:un)?mend(?:s|ed|ing)?|bites?|biting|bitten)\b", prose)


@pytest.mark.parametrize("page", PAGES)
def test_each_option_that_is_named_exists(page):
    for command, rest in re.findall(rf"glm-doctor (?!run)({'|'.join(COMMANDS)}) ([^`\n#]*)", text_of(page)):
        help = doctor(command, "--help")
        assert set(re.findall(r"--[a-z-]+", rest)) <= set(re.findall(r"--[a-z-]+", help.output))


@pytest.mark.skipif(os.name == "nt", reason="the examples are for a POSIX shell")
@pytest.mark.parametrize(
    "page",
    ["docs/loading.md", "docs/training.md", "docs/environment.md", "docs/run.md", "docs/scripts.md"],
)
def test_commands(desk, page):
    assert commands(page)
    for arguments in commands(page):
        if "--packages" in arguments or arguments == ["undo"]:  # test_package_changes.py gives these their own venv
            continue
        if not {"jupyter", "llamafactory-cli", "swift"}.intersection(arguments):  # no stack has these
            run_command(arguments)


def test_merge_and_deploy(desk):
    train, *from_merging_on = typed_lines("README.md")[-4:]
    assert train in typed_lines("docs/training.md")
    assert all(words in typed_lines("docs/deploy.md") for words in from_merging_on)
    converting = [words for words in commands("docs/deploy.md") if words[0] == "convert" or "model.gguf" in words]
    for arguments in commands("docs/deploy.md"):
        if arguments not in converting:
            run_command(arguments)
    run_python("\n".join(blocks("docs/deploy.md", "python")))
    for name in ("merged", "chatglm2-6b"):  # converting needs every tensor of the real architecture
        shutil.rmtree(name)
        remote_model(desk / name)
    shutil.rmtree("lora")
    remote_adapter(desk / "lora")
    for arguments in converting:
        run_command(arguments)


@pytest.mark.parametrize(
    "page", ["README.md", "docs/training.md", "docs/checkpoints.md", "docs/preflight.md", "docs/quantization.md"]
)
def test_python(desk, page):
    if page == "docs/checkpoints.md":
        native_model("glm", desk / "glm-4-9b")
        doctor("quantize", "glm-4-9b", "--out", "glm-4-9b-int4", "--bits", "4")
    assert blocks(page, "python")
    run_python("\n".join([SETTING, *blocks(page, "python")]), desk)


def test_the_walk_throughs(tmp_path):
    """Each block goes into the file that it names, in a copy of the project, and is registered as the text says."""
    for name in ("doctor", "fixes", "quant", "tests"):
        shutil.copytree(PROJECT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(PROJECT / "pyproject.toml", tmp_path)
    files = []
    for block in blocks("docs/architecture.md", "python"):
        name, code = block.removeprefix("# ").split("\n", 1)
        with (tmp_path / name).open("a", encoding="utf-8") as file:
            file.write(code)
        files.append(name)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(tmp_path / n) for n in ("doctor", "fixes", "quant"))}

    def python(*arguments):
        return subprocess.run([sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True).stdout

    assert b"2 passed" in python("-m", "pytest", "-k", "numpy_alias", *(f for f in files if f.startswith("tests/")))
    (tmp_path / "old.py").write_text("x = np.float(1)\n")
    assert b"error numpy-alias-removed" in python("-m", "glm_doctor", "check", "old.py")


def test_the_architecture_names_every_folder_and_loose_module():
    packages = [*PROJECT.glob("*/glm_doctor*/__init__.py")]
    folders = {f"{file.parent.name}/" for init in packages for file in init.parent.glob("*/**/*.py")}
    modules = {file.name for init in packages for file in init.parent.glob("*.py")}
    assert len(packages) == 3
    assert [name for name in folders | modules if f"`{name}`" not in text_of("docs/architecture.md")] == []
