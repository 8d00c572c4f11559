"""A clean bill is earned: what counts as passed, and what the last line says was not examined."""

import json
import re
from dataclasses import replace

import pytest

from glm_doctor.diagnose import diagnose
from glm_doctor.facts import Facts
from glm_doctor.facts.environment import Nvidia
from glm_doctor.probes.target.probe import probe_targets
from glm_doctor.signatures import SIGNATURES
from glm_doctor.signatures.signature import Signature
from support.machines import card, machine
from support.models import edit, edit_json, lay_out, repair
from support.native import native_model
from support.using import doctor, doctor_json

SCRIPT = "from transformers import AutoModel\nmodel = AutoModel.from_pretrained(input())\n"
OTHER_MODEL = "from transformers import PreTrainedModel\nclass Other(PreTrainedModel): pass\n"
OTHER_TOKENIZER = "from transformers import PreTrainedTokenizer\nclass Other(PreTrainedTokenizer): pass\n"


def report(*targets, environment=None):
    return diagnose(Facts(environment or machine(), probe_targets([*map(str, targets)])), "en")


@pytest.fixture
def glm(tmp_path):
    return repair(lay_out("glm2", tmp_path / "glm"))


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/train.py").write_text(SCRIPT)
    return tmp_path / "project"


def test_needs_belong_to_real_tests():
    for signature in SIGNATURES.values():
        assert signature.in_environment or signature.environment_needs == Signature.environment_needs, signature.id
        assert signature.in_target or signature.target_needs == Signature.target_needs, signature.id
        assert signature.in_code or signature.repairs or not signature.code_needs, signature.id


def test_nothing_passes_on_a_machine_with_no_libraries():
    bare = replace(machine(torch=None, nvidia=Nvidia("unknown")), packages={})
    assert report(environment=bare).passed == []


def test_checks_of_the_gpu_need_one():
    ids = {"torch-cannot-use-gpu", "gpu-arch-not-in-torch-build", "bnb-native-library-missing", "bnb-int8-cublaslt"}
    assert ids <= {*report(environment=machine(nvidia=card())).passed}
    for nvidia in (Nvidia("absent"), Nvidia("unknown")):
        assert ids <= report(environment=machine(nvidia=nvidia)).skipped.keys()


def test_a_script_passes_no_check_of_a_model(project):
    gained = {*report(project / "train.py").passed} - {*report().passed}
    assert "whole-loop-autocast" in gained
    assert not {SIGNATURES[id].area for id in gained} & {"model", "weights", "memory"}
    assert not gained & {"tokenizer-init-order", "config-attribute-missing", "target-modules-not-found"}


def test_each_target_earns_its_own_checks(glm, project):
    ids = {"weights-file-corrupt", "tokenizer-init-order", "whole-loop-autocast", "target-modules-not-found"}
    assert ids <= {*report(glm, project / "train.py").passed}


def test_one_whole_model_does_not_vouch_for_another(glm, tmp_path):
    other = repair(lay_out("glm2", tmp_path / "other"))
    (other / "pytorch_model.bin").unlink()
    assert "weights-file-corrupt" in report(glm, other).skipped


@pytest.mark.parametrize(
    ("removed", "id"),
    [
        (["pytorch_model.bin"], "weights-file-corrupt"),
        (["pytorch_model.bin"], "quantization-bit-missing"),
        (["tokenizer_config.json", "tokenizer.model"], "tokenizer-model-file-corrupt"),
        (["tokenizer_config.json", "tokenization_chatglm.py"], "tokenizer-pad-padding-side-kwarg"),
        (["modeling_chatglm.py"], "config-attribute-missing"),
    ],
)
def test_a_check_is_skipped_without_its_file(glm, removed, id):
    assert id in report(glm).passed
    for name in removed:
        (glm / name).unlink()
    assert id in report(glm).skipped


def test_a_native_model_passes_no_check_of_model_code(tmp_path):
    found = report(native_model(tmp_path))
    assert "mixed-revision-model-files" in found.passed
    assert {"remote-code-transformers-5", "tokenizer-init-order", "repairs-outdated"} <= found.skipped.keys()


def write(name, text=""):
    def change(folder):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)

    return change


def own_class(folder):
    edit(folder / "tokenization_chatglm.py", "class SPTokenizer", "class Mine: pass\nclass SPTokenizer")
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["tokenization_chatglm.Mine", None]})


def vision_tower(folder):
    write("visual.py", "from torch import nn\nclass Tower(nn.Module): pass\n")(folder)
    edit(folder / "modeling_chatglm.py", "from .maths", "from .visual import Tower\nfrom .maths")


def on_the_hub(folder):
    edit_json(folder / "config.json", auto_map={"AutoModel": "someone/model--modeling_x.X"})


@pytest.mark.parametrize(
    ("where", "change", "kind", "name"),
    [
        ("glm", write("modeling_other.py", OTHER_MODEL), "unknown-code", "modeling_other.py"),
        ("glm", write("other.py", OTHER_TOKENIZER), "unknown-code", "other.py"),
        ("glm", own_class, "unknown-code", "tokenization_chatglm.py: Mine"),
        ("glm", vision_tower, "unknown-code", "visual.py"),
        ("glm", on_the_hub, "hub-code", "someone/model"),
        ("glm", write("maths.py", "<html>"), "broken-code", "maths.py"),
        ("glm", write("model.gguf", "GGUF"), "weights-format", "model.gguf"),
        ("glm", lambda folder: (folder / "pytorch_model.bin").unlink(), "weights-absent", "model.safetensors"),
        ("glm", write("train.yaml", "output_dir: x"), "arguments-beside-model", "train.yaml"),
        ("project", write("old.py", "print 1"), "unparsable", "old.py"),
        ("project", write("out/checkpoint-5/config.json"), "subfolder", "out/checkpoint-5/"),
        ("glm", write("tune.ipynb", "{}"), "notebook", "tune.ipynb"),
        ("project", write("run.ps1", "python train.py"), "shell-script", "run.ps1"),
        ("project", write("big.yaml", "# x\n" * 200_000 + "output_dir: x"), "large-arguments", "big.yaml"),
    ],
)
def test_the_last_line_names_what_was_not_examined(request, where, change, kind, name):
    folder = request.getfixturevalue(where)
    change(folder)
    for command in (["check"], ["fix"], ["fix", "--apply"]):
        [unread] = doctor_json(*command, folder)["unread"]
        assert (unread["kind"], unread["name"], unread["target"]) == (kind, name, str(folder))
        for options in (["--lang", "en"], ["--lang", "zh"], ["--format", "markdown"]):
            text = doctor(*command, folder, *options).stdout
            last = re.sub("`…` stands for.*", "", text).rstrip().splitlines()[-1]  # Markdown may add that footnote
            assert last.startswith(("Errors: ", "错误 "))
            assert f"`{name}`" in last
            assert not any(words in text for words in ("nothing to repair", ": repaired.", "没有需要修复", "已修复。"))
    assert f"[ok] {'Weights' if 'weights' in kind else 'Code'}" not in doctor("check", folder).stdout


def test_data_and_by_products_are_not_listed(glm):
    for name in ("optimizer.pt", "rng_state_0.pth", "training_args.bin", "data/a.jsonl", ".git/hooks/a.py"):
        write(name)(glm)
    write("venv/pyvenv.cfg")(glm)
    write("venv/lib/a.py")(glm)
    write("trainer_state.json", '{"max_steps": 1}')(glm)
    write("samples.json", json.dumps(["text"] * 50_000))(glm)
    assert doctor_json("check", glm)["unread"] == []
    assert "nothing to repair" in doctor("fix", glm, "--apply").stdout


def test_a_subfolder_that_is_a_target_too_is_not_listed(project):
    model = repair(lay_out("glm2", project / "checkpoint-5"))
    assert [unread["name"] for unread in doctor_json("check", project)["unread"]] == ["checkpoint-5/"]
    assert doctor_json("check", project, model)["unread"] == []


def test_what_a_script_imports_is_listed_unless_it_is_a_target_too(project):
    for name in ("helper.py", "tools/data.py", "unused.py", "json/rows.txt"):
        write(name)(project)
    write("train.py", SCRIPT + "import helper, json\ndef late():\n    from tools import data\n")(project)
    assert [item.name for item in report(project / "train.py").unread] == ["helper.py", "tools/data.py"]
    assert report(project / "train.py", project / "helper.py", project / "tools/data.py").unread == []


def test_a_script_with_two_models_is_said_to_be_checked_against_neither(project):
    assert report(project).unread == []
    write("train.py", SCRIPT + "teacher = AutoModel.from_pretrained(other)")(project)
    assert "Not examined: `train.py` (it loads several models" in doctor("check", project).stdout


def test_ignoring_a_finding_does_not_hide_that_code_was_not_examined(glm):
    write("modeling_other.py", OTHER_MODEL)(glm)
    assert "modeling_other.py" in doctor("check", glm, "--ignore", "model-code-unrecognised").stdout.splitlines()[-1]


@pytest.mark.parametrize("command", [["check"], ["fix"], ["fix", "--apply"]])
def test_a_current_folder_that_is_no_target(tmp_path, monkeypatch, command):
    write("src/hello.py", "print(1)")(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert "Not examined: the current folder" in doctor(*command).stdout.splitlines()[-1]
    assert [unread["kind"] for unread in doctor_json(*command)["unread"]] == ["no-target"]


def test_a_rehearsal_names_the_wrong_tokenizer_and_what_it_did_not_run(glm):
    edit_json(glm / "tokenizer_config.json", auto_map={"AutoTokenizer": ["tokenization_chatglm.Other", None]})
    done = doctor("rehearse", glm, "--trust-remote-code")
    errors = [line for line in done.stdout.splitlines() if line.startswith("error ")]
    assert errors[0].startswith("error tokenizer-of-another-model")
    assert "dynamic-module-cache-race" not in done.stdout
    assert done.stdout.splitlines()[-1].endswith("(its real weights; the twin has random ones).")
