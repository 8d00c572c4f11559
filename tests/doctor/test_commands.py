import json
import os
import subprocess
import sys

import pytest

from support import journeys
from support.caches import cache_on_hub
from support.models import lay_out, snapshot
from support.using import doctor, doctor_json, found, run_python


@pytest.fixture
def folder(tmp_path):
    return lay_out("glm2-int4", tmp_path / "model")


def command(*arguments, **environment):
    return subprocess.run(
        [sys.executable, "-m", "glm_doctor", *map(str, arguments)],
        capture_output=True,
        env={**os.environ, **environment},
    )


def test_check_then_fix_then_check(folder):
    before = doctor("check", folder)
    assert before.exit_code == 1
    assert all(
        word in before.output
        for word in ("Python", "GPU", "Weights", "Evidence", "Cause", f"glm-doctor fix {folder} --apply")
    )
    assert doctor("fix", folder).exit_code == 1
    assert doctor("fix", folder, "--apply").exit_code == 0
    assert found(folder) == {"quantized-kernel-path": "info"}


def test_json_is_alone_on_stdout_with_errors_first(folder):
    done = command("check", folder, "--format", "json")
    report = json.loads(done.stdout)
    assert (done.returncode, done.stderr) == (1, b"")
    assert all(
        finding.keys() >= {"id", "severity", "confidence", "message", "evidence", "remedy"}
        for finding in report["findings"]
    )
    order = [finding["severity"] for finding in report["findings"]]
    assert order == sorted(order, key=["error", "warning", "info"].index)
    assert not {finding["id"] for finding in report["findings"]} & {*report["passed"], *report["skipped"]}


def test_looking_imports_no_ml_library_and_runs_no_model_code(folder):
    with (folder / "configuration_chatglm.py").open("a") as file:
        file.write("\nraise SystemExit(99)\n")
    code = """
        from glm_doctor.cli import main
        for arguments in (["check"], ["fix"], ["fix", "--apply"], ["undo"]):
            try:
                main([*arguments, sys.argv[1]])
            except SystemExit as end:
                assert end.code in (0, 1)
        assert not {"torch", "transformers", "accelerate", "peft", "bitsandbytes", "numpy"} & sys.modules.keys()
    """
    run_python(code, folder)


def test_chinese_from_the_locale_survives_a_gbk_console(tmp_path):
    folder = lay_out("glm2-int4", tmp_path / "模型 🙂")
    done = command("check", folder, LC_ALL="zh_CN.UTF-8", PYTHONUTF8="1", PYTHONIOENCODING="gbk")
    assert (done.returncode, done.stderr) == (1, b"")
    assert all(word in done.stdout.decode("gbk") for word in ("模型", "原因", "下一步"))


@pytest.mark.skipif(os.name == "nt", reason="no such file name")
def test_a_folders_name_stays_text(tmp_path):
    folder = lay_out("glm2-int4", tmp_path / "a`b\x1b[2J; $(c)")
    assert "\x1b" not in doctor("check", folder, "--format", "markdown").output
    remedy = doctor_json("check", folder)["findings"][0]["remedy"]
    assert f"fix '{folder}' --apply" in remedy


def test_with_no_target_the_current_folder_is_examined(folder, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    assert (doctor("check").exit_code, doctor_json("check")["facts"]["targets"]) == (0, [])
    monkeypatch.chdir(folder)
    assert doctor_json("check")["facts"]["targets"][0]["quantization_bit"] == 4


def test_an_adapter_is_recognised(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "THUDM/chatglm2-6b"}')
    [target] = doctor_json("check", tmp_path)["facts"]["targets"]
    assert (target["kind"], target["base_model"]) == ("adapter", "THUDM/chatglm2-6b")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gbk"])
def test_a_config_in_another_encoding_is_read_and_mended(folder, encoding):
    config = {**json.loads((folder / "config.json").read_text()), "_name_or_path": "D:/模型/量化版本"}
    clean = found(folder)
    (folder / "config.json").write_bytes(json.dumps(config, ensure_ascii=False).encode(encoding))
    assert found(folder) == {**clean, "file-not-utf8": "error"}
    doctor("fix", folder, "--apply")
    assert json.loads((folder / "config.json").read_text(encoding="utf-8")) == config


def write(name, text):
    return lambda folder: (folder / name).write_text(text) and None


@pytest.mark.parametrize(
    ("prepare", "named", "cause"),
    [
        (lambda folder: [folder / "absent"], "absent", "does not exist"),
        (lambda folder: ["nobody/nothing"], "nobody/nothing", "cache"),
        (lambda folder: (folder / "empty").mkdir() or [folder / "empty"], "empty", "not a model folder"),
        (lambda folder: [folder / "tokenizer.model"], "tokenizer.model", "is not a model folder, a project"),
        (write("config.json", '{"model_type": "chatglm",\n}'), "config.json", "not valid JSON"),
        (write("config.json", "[]"), "config.json", "JSON object"),
        (
            write("config.json", '{"model_type": "chatglm", "quantization_bit": "4"}'),
            "config.json",
            "quantization_bit must be",
        ),
        (write("tokenizer_config.json", "{"), "tokenizer_config.json", "not valid JSON"),
        (
            write("model.safetensors.index.json", '{"weight_map": {"a": "../other"}}'),
            "index.json",
            "outside its folder",
        ),
        (
            lambda folder: write("train.py", "def (")(folder) or [folder / "train.py"],
            "train.py",
            "cannot be read",
        ),
        (lambda folder: [folder, "--python", folder / "absent"], "absent", "not a working Python"),
        (lambda folder: [folder, "--python", folder / "config.json"], "config.json", "not a working Python"),
        (lambda folder: [folder, "--python", "git"], "git", "not a working Python"),
        (lambda folder: [folder, "--out", folder / "copy"], "copy", "lies inside"),
        (lambda folder: [folder, "--out", folder.parent], "", "exists already"),
        pytest.param(
            lambda folder: folder.chmod(0o555),
            "model",
            "read-only",
            marks=pytest.mark.skipif(os.name == "nt", reason="POSIX"),
        ),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(folder, prepare, named, cause):
    arguments = prepare(folder) or [folder]
    before = snapshot(folder.parent)
    result = doctor("fix", *arguments, "--apply")
    [message] = result.output.splitlines()
    assert (result.exit_code, snapshot(folder.parent)) == (2, before)
    assert named in message
    assert cause in message


def test_undo_with_nothing_to_undo(folder):
    result = doctor("undo", folder)
    assert (result.exit_code, "no fix to undo" in result.output) == (2, True)


@pytest.mark.skipif(os.name == "nt", reason="needs symbolic links")
@pytest.mark.parametrize(
    "store",
    [
        "hub",
        "snapshot",
        "hub/models/ZhipuAI/tiny-v1___1",
        "hub/ZhipuAI/tiny-v1___1",
        "models/ZhipuAI--tiny-v1___1/snapshots/master",
    ],
)
def test_a_cached_model_is_repaired_into_a_local_folder(tmp_path, monkeypatch, store):
    cache, target = tmp_path / "cache", "THUDM/tiny-v1.1"
    monkeypatch.setenv("HF_HOME", str(cache))
    monkeypatch.setenv("MODELSCOPE_CACHE", str(cache / "modelscope"))
    monkeypatch.chdir(tmp_path)
    if "/" in store:
        lay_out("glm2-int4", cache / "modelscope" / store)
    else:
        directory = cache_on_hub(lay_out("glm2-int4", tmp_path / "download"), cache, target)
        target = directory if store == "snapshot" else target
    before = snapshot(cache)
    result = doctor_json("fix", target, "--apply")
    out = tmp_path / result["fixes"][0]["out"]
    assert [finding["id"] for finding in result["findings"]] == ["quantized-kernel-path"]
    assert snapshot(cache) == before
    assert (out / "pytorch_model.bin").resolve().is_relative_to(out)
    journeys.generate(out)
