"""Advice names `fix` only where `fix` repairs that very case."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from glm_doctor.shell import shell_word
from glm_doctor.signatures import SIGNATURES
from glm_doctor_quant.common.text import Text
from support.models import NAMES, edit, edit_json, lay_out, repair, snapshot
from support.systems import typed_words
from support.using import doctor, doctor_json

COMMAND = re.compile(r"`(glm-doctor fix[^`]*)`")
LORA = """\
from peft import LoraConfig, get_peft_model
from transformers import AutoModel
model = AutoModel.from_pretrained(input(), trust_remote_code=True)
model = get_peft_model(model, LoraConfig(target_modules=["q_proj", "v_proj"]))
"""
OLD_IMPORT = "from transformers.deepspeed import HfDeepSpeedConfig\nfrom peft import prepare_model_for_int8_training\n"


def in_a_cache(folder):
    snapshot_folder = Path("hub/models--someone--glm/snapshots/abc")
    snapshot_folder.parent.mkdir(parents=True)
    return Path(shutil.move(folder, snapshot_folder))


def script(text, folder=Path()):
    (folder / "train.py").write_text(text)
    return folder / "train.py"


def cached_with_a_copy():
    folder = in_a_cache(lay_out("glm2", Path("model")))
    doctor("fix", folder, "--apply")
    return [folder]


def read_only():
    folder = lay_out("glm2", Path("model"))
    folder.chmod(0o555)
    return [folder]


def without_a_helper():
    folder = repair(lay_out("glm2", Path("model")))
    (folder / "glm_doctor_common.py").unlink()
    return [folder]


def with_an_old_helper():
    folder = repair(lay_out("glm2", Path("model")))
    (folder / "glm_doctor_common.py").write_text("# old\n")
    return [folder]


def with_a_defect_that_has_no_change():
    folder = lay_out("glm2", Path("model"))
    edit(folder / "tokenization_chatglm.py", "SPTokenizer(vocab_file)  #", "SPTokenizer(vocab_file); self.a = 1  #")
    return [folder]


def with_code_on_the_hub():
    folder = lay_out("glm2", Path("model"))
    edit_json(folder / "config.json", auto_map={"AutoModel": "someone/model--modeling_x.X"})
    return [folder]


def project_with_model_code():
    lay_out("glm2", Path("project/glm"))
    return [script(OLD_IMPORT, Path("project")).parent]


CASES = {
    **{name: lambda name=name: [lay_out(name, Path("my model"))] for name in NAMES},
    "cached": lambda: [in_a_cache(lay_out("glm2", Path("model")))],
    "cached with a copy": cached_with_a_copy,
    "read-only": read_only,
    "without a helper": without_a_helper,
    "with an old helper": with_an_old_helper,
    "no change": with_a_defect_that_has_no_change,
    "code on the Hub": with_code_on_the_hub,
    "project with model code": project_with_model_code,
    "script and model": lambda: [lay_out("glm2", Path("model")), script(LORA + OLD_IMPORT)],
    "script and cached model with a copy": lambda: [*cached_with_a_copy(), script(LORA)],
    "cached script": lambda: [script(OLD_IMPORT, in_a_cache(lay_out("glm2", Path("model"))))],
}


def advised(*arguments):
    """The findings under each `fix` command. Those for packages would change the Python that runs the tests."""
    commands = {}
    for found in doctor_json("check", *arguments)["findings"]:
        for command in COMMAND.findall(found["remedy"]):
            if "--packages" not in command:
                commands.setdefault(command, []).append(found)
    return commands


@pytest.mark.parametrize("case", CASES)
def test_each_fix_command_in_a_report_removes_its_findings(tmp_path, monkeypatch, case):
    def fresh(name):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        return CASES[case]()

    commands = advised(*fresh("first"))
    assert commands or case == "cached script"
    for number, (command, findings) in enumerate(commands.items()):
        targets = fresh(str(number))
        before = snapshot(Path())
        done = doctor_json(*typed_words(command)[1:])
        assert snapshot(Path()) != before, command
        copies = {fix["target"]: fix["out"] for fix in done["fixes"] if fix["out"]}
        after = doctor_json("check", *(copies.get(str(target), target) for target in targets))["findings"]
        for found in findings:
            target = copies.get(found["target"], found["target"])
            left = [other for other in after if (other["id"], other["target"]) == (found["id"], target)]
            assert not left or "For what is left" in found["remedy"], (command, found["id"])
            assert not any(COMMAND.search(other["remedy"]) for other in left), (command, found["id"])


def test_a_command_has_only_the_flags_that_it_needs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = lay_out("glm2", Path("model"))
    assert [*advised(folder)] == ["glm-doctor fix model --apply"]
    python = shell_word(sys.executable)
    assert [*advised(folder, "--python", sys.executable)] == [f"glm-doctor fix model --apply --python {python}"]
    assert advised(repair(folder)) == {}


@pytest.mark.parametrize("id", SIGNATURES)
def test_no_fixed_words_promise_fix(id):
    signature = SIGNATURES[id]
    texts = [signature.message, signature.cause, signature.remedy_without_facts()]
    texts += [clue.detail for clue in signature.log if isinstance(clue.detail, Text)]
    assert not any(re.search(r"glm-doctor fix|`fix\b", text.en + text.zh) for text in texts)


@pytest.mark.parametrize("name", ["ChatGLM", "Moss"])
def test_a_log_of_any_makers_model(name):
    line = f"TypeError: {name}Tokenizer._pad() got an unexpected keyword argument 'padding_side'"
    remedy = doctor_json("explain", "-", input=line)["findings"][0]["remedy"]
    assert remedy.startswith("`glm-doctor check FOLDER` tells")
    assert "transformers_version" in remedy
