"""What differs on Windows. Elsewhere its rules are simulated, and tests/windows.py runs these on the real Python."""

import errno
import json
import locale
import os
import pickle
import stat
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import sentencepiece

from glm_doctor.__main__ import run
from glm_doctor.commands.console import enable_escapes
from glm_doctor.diagnose import diagnose
from glm_doctor.facts import Facts
from glm_doctor.probes.target.probe import probe_targets
from glm_doctor.shell import shell_word, windows_word
from glm_doctor_fixes.folder import Folder, read_files
from glm_doctor_fixes.plan import open_defects
from glm_doctor_quant import load_pieces_from_any_path
from support import ordinary_user, scripts
from support.caches import cache_on_hub
from support.machines import machine
from support.models import edit, lay_out, repair, snapshot
from support.systems import needs_links, only_on_windows
from support.using import TEXTS, doctor, doctor_json, found, load_tokenizer

PATH_FAULT = "sentencepiece-path-not-ascii"
MODELING = "modeling_chatglm.py"
COMMAND = [sys.executable, "-m", "glm_doctor"]


@pytest.fixture
def folder(tmp_path):
    return lay_out("glm2", tmp_path / "我的 模型")


def from_bytes(data):
    return sentencepiece.SentencePieceProcessor(model_proto=data)


@pytest.fixture
def narrow_paths(monkeypatch):
    """sentencepiece as it is on Windows before any repair, which lasts for the process."""

    class Processor(sentencepiece.SentencePieceProcessor):
        def __init__(self, model_file=None, model_proto=None, **options):
            super().__init__(model_proto=self.read(model_file) if model_file else model_proto, **options)

        def LoadFromFile(self, filename):
            return self.LoadFromSerializedProto(self.read(filename))

        def read(self, filename):
            if not (filename.isascii() and Path(filename).is_file()):
                raise OSError(f'Not found: "{filename}": No such file or directory Error #2')
            return Path(filename).read_bytes()

        def __reduce__(self):
            return from_bytes, (self.serialized_model_proto(),)

    monkeypatch.setattr(sentencepiece, "SentencePieceProcessor", Processor)
    return Processor


@pytest.mark.parametrize("name", ["glm2", "baichuan"])
def test_a_repaired_tokenizer_loads_saves_and_pickles_in_a_chinese_folder(tmp_path, narrow_paths, name):
    broken = repair(lay_out(name, tmp_path / "模型" / f"by_path_{name}"), without=("open-any-path",))
    with pytest.raises(OSError, match=r"Not found|Unable to load vocabulary"):
        load_tokenizer(broken)
    tokenizer = load_tokenizer(repair(lay_out(name, tmp_path / "模型" / f"by_bytes_{name}")))
    ids = tokenizer(TEXTS)["input_ids"]
    assert tokenizer.decode(ids[0], skip_special_tokens=True).endswith(TEXTS[0])
    tokenizer.save_pretrained(tmp_path / "保存" / f"saved_{name}")
    for copy in (load_tokenizer(tmp_path / "保存" / f"saved_{name}"), pickle.loads(pickle.dumps(tokenizer))):
        assert copy(TEXTS)["input_ids"] == ids


def test_only_a_file_that_is_there_is_read_as_bytes(folder, narrow_paths, monkeypatch):
    repairs = mock.Mock()
    load_pieces_from_any_path(sentencepiece, repairs)
    monkeypatch.chdir(folder)
    size = len(narrow_paths("tokenizer.model"))
    with pytest.raises(OSError, match="Not found"):
        narrow_paths(str(folder / "absent.model"))
    assert repairs.call_count == 0
    for method in ("Load", "load", "LoadFromFile", "load_from_file"):
        processor = narrow_paths()
        getattr(processor, method)(str(folder / "tokenizer.model"))
        assert len(processor) == size
    with_end = narrow_paths(model_file=str(folder / "tokenizer.model"), add_eos=True)
    assert (with_end.encode("a")[-1], repairs.call_count) == (with_end.eos_id(), 5)


@pytest.mark.parametrize(
    ("code", "is_defect"),
    [
        ("SentencePieceProcessor(path)", True),
        ("SentencePieceProcessor(); self.sp_model.load(path)", True),
        ("SentencePieceProcessor(); self.sp_model.LoadFromFile(filename=path)", True),
        ("SentencePieceProcessor(model_proto=open(path, 'rb').read())", False),
        ("SentencePieceProcessor(); self.sp_model.Load(model_proto=data); json.load(file)", False),
    ],
)
def test_only_a_load_by_path_is_a_defect(folder, code, is_defect):
    edit(folder / "tokenization_chatglm.py", "SentencePieceProcessor(model_file=path)", code)
    assert (PATH_FAULT in {defect.id for _, defect in open_defects(Folder(read_files(folder)))}) == is_defect


@pytest.mark.parametrize(
    ("code_page", "name", "severity"),
    [(936, "../我的 模型", "error"), (936, ".", "warning"), (65001, "../我的 模型", "info"), (None, ".", "info")],
)
def test_the_path_is_an_error_where_it_fails(folder, monkeypatch, code_page, name, severity):
    monkeypatch.chdir(folder)
    [target] = probe_targets([name])

    def rated(target):
        report = diagnose(Facts(replace(machine(), code_page=code_page), (target,)), "en")
        return next(finding.severity for finding in report.findings if finding.id == PATH_FAULT)

    assert rated(target) == severity
    assert rated(replace(target, name="model", directory=r"D:\models\model")) == "info"


@pytest.mark.parametrize(
    "message",
    [
        'RuntimeError: NOT_FOUND: "{}": No such file or directory',
        'OSError: Not found: "{}": No such file or directory Error #2',
        'OSError: Not found: "{}": Illegal byte sequence Error #42',
    ],
)
@pytest.mark.parametrize(
    ("path", "is_known"),
    [
        (r"C:\Users\张三/.cache\huggingface\hub\snapshots\1d24\ice_text.model", True),
        (r"模型\tokenizer.model", True),
        (r"D:\models\tokenizer.model", False),
        ("/home/张三/tokenizer.model", False),
    ],
)
def test_explain_knows_the_path(message, path, is_known):
    findings = doctor_json("explain", "-", input=message.format(path).encode("gbk"))["findings"]
    assert (PATH_FAULT in [finding["id"] for finding in findings]) == is_known


@only_on_windows
def test_the_real_failure_is_found_explained_mended_by_run_and_repaired(tmp_path):
    folder = repair(lay_out("glm2", tmp_path / "模型" / "glm"), without=("open-any-path",))
    script = tmp_path / "load.py"
    script.write_text(
        "import sys, transformers\n"
        "print(transformers.AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=True).tokenize('fox'))\n"
    )
    failed = subprocess.run([sys.executable, script, folder], capture_output=True)
    assert doctor_json("explain", "-", input=failed.stderr)["findings"][0]["id"] == PATH_FAULT
    assert found(folder)[PATH_FAULT] == "error"
    mended = subprocess.run([*COMMAND, "run", script, folder], capture_output=True)
    assert mended.returncode == 0, mended.stderr
    doctor("fix", folder, "--apply")
    assert PATH_FAULT not in found(folder)
    assert str(load_tokenizer(folder).tokenize("fox")) == mended.stdout.decode("gbk").strip()


@only_on_windows
@pytest.mark.parametrize(("name", "ids"), [("glm", []), ("../模型/glm", [PATH_FAULT])])
def test_a_rehearsal_blames_the_models_path_and_never_the_twins(tmp_path, monkeypatch, name, ids):
    monkeypatch.chdir(repair(lay_out("glm2", tmp_path / "模型" / "glm"), without=("open-any-path",)).parent)
    stage = doctor_json("rehearse", name, "--trust-remote-code")["stages"][0]
    assert (stage["name"], stage["ids"]) == ("tokenize", ids)


def test_run_passes_its_arguments_on_unchanged(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.json").touch()
    Path("UP.PY").write_text("import json, sys; json.dump(sys.argv[1:], open('got', 'w'))")
    words = ["*.json", "cost $$5 100%% $PATH %PATH%", "~", "", 'say "hi"', "中 文\\"]
    subprocess.run([*COMMAND, "--lang", "en", "run", "UP.PY", *words], check=True)
    assert json.loads(Path("got").read_text()) == words


@only_on_windows
def test_a_programs_path_may_leave_out_exe():
    python = str(Path(sys.executable).with_suffix(""))
    assert subprocess.run([*COMMAND, "run", python, "-c", "raise SystemExit(7)"]).returncode == 7
    assert doctor_json("check", "--python", python)["facts"]["environment"]["python"]["given"] == python


@pytest.mark.parametrize(("command", "handed_over"), [("run", ["run", "check", "*.py"]), ("fix", None)])
def test_click_expands_only_our_own_arguments(monkeypatch, command, handed_over):
    monkeypatch.setattr(sys, "argv", ["glm-doctor", command, "check", "*.py"])
    with mock.patch("glm_doctor.cli.main") as main, mock.patch("gc.set_threshold"), mock.patch("atexit.register"):
        run()
    assert main.call_args.args == (handed_over,)


def test_a_copy_on_another_drive_needs_no_link(folder, tmp_path, monkeypatch):
    snapshot_folder = cache_on_hub(folder, tmp_path / "cache", "THUDM/chatglm2-6b")
    monkeypatch.setattr(os, "symlink", ordinary_user.refuse_link)
    monkeypatch.setattr(os, "link", mock.Mock(side_effect=OSError(errno.EXDEV, "不是同一驱动器")))
    out = tmp_path / "fixed"
    assert doctor("fix", snapshot_folder, "--apply", "--out", out).exit_code == 0
    assert (out / "tokenizer.model").read_bytes() == (folder / "tokenizer.model").read_bytes()
    assert doctor_json("fix", out)["fixes"][0]["files"] == []


@needs_links
def test_undo_writes_a_file_where_it_may_not_link(folder, monkeypatch):
    original = (folder / MODELING).rename(folder.with_name(MODELING))
    (folder / MODELING).symlink_to(original)
    doctor("fix", folder, "--apply")
    monkeypatch.setattr(Path, "symlink_to", ordinary_user.refuse_link)
    assert doctor("undo", folder).exit_code == 0
    assert (folder / MODELING).read_bytes() == original.read_bytes()


@pytest.fixture
def read_only_files_stay(monkeypatch):
    for name in ("replace", "unlink"):
        change = ordinary_user.keeping_read_only_files(getattr(os, name))
        monkeypatch.setattr(Path, name, lambda *paths, missing_ok=False, change=change: if_there(change, paths))

    def if_there(change, paths):
        if os.path.lexists(paths[0]):
            change(*paths)


def mark_read_only(folder):
    for path in filter(Path.is_file, folder.rglob("*")):
        path.chmod(stat.S_IREAD)


def test_read_only_files_are_repaired_and_restored(folder, read_only_files_stay):
    before = snapshot(folder)
    (folder / f".{MODELING}.glm-doctor-tmp").touch()  # as an earlier release left it
    mark_read_only(folder)
    assert doctor("fix", folder, "--apply").exit_code == 0
    assert ordinary_user.is_read_only(folder / MODELING) and snapshot(folder)[MODELING] != before[MODELING]
    mark_read_only(folder)
    assert (doctor("undo", folder).exit_code, snapshot(folder)) == (0, before)
    assert ordinary_user.is_read_only(folder / MODELING)


@only_on_windows
def test_a_file_that_is_open_elsewhere_leaves_the_folder_as_it_was(folder):
    before = snapshot(folder)
    mark_read_only(folder)
    with (folder / "tokenization_chatglm.py").open("rb"):
        result = doctor("fix", folder, "--apply")
    assert (result.exit_code, snapshot(folder)) == (2, before)
    assert "tokenization_chatglm.py" in result.output
    assert ordinary_user.is_read_only(folder / "tokenization_chatglm.py")


@pytest.mark.parametrize(("number", "status"), [(errno.EINVAL, 0), (errno.ENOSPC, 1)])
def test_a_closed_pipe_is_passed_over_and_a_full_disk_is_not(number, status):
    code = f"""
        import click
        from unittest import mock
        from glm_doctor.commands.output import echo
        with mock.patch("click.echo", side_effect=OSError({number}, "")):
            echo("a")
    """
    assert subprocess.run([sys.executable, "-c", f"if 1:{code}"], capture_output=True).returncode == status


WORDS = {
    "D:\\edge case\\open\\": '"D:\\edge case\\open\\\\"',
    "D:\\模型\\": "D:\\模型\\",
    "torch>=2,<3": '"torch>=2,<3"',
    'a\\"b': '"a\\\\\\"b"',
    "": '""',
}


def test_words_are_quoted_for_windows():
    assert {word: windows_word(word) for word in WORDS} == WORDS


@only_on_windows
def test_quoted_words_arrive_whole_and_an_escaped_quote_is_explained(folder):
    line = f'"{sys.executable}" -c "import sys; print(ascii(sys.argv[1:]))" {" ".join(map(shell_word, WORDS))}'
    assert subprocess.check_output(line, text=True).strip() == ascii([*WORDS])
    assert "backslash" in doctor("check", f'{folder}" -v').output


@only_on_windows
def test_a_name_in_another_case_is_the_same_file(tmp_path):
    (tmp_path / "Merge.py").write_text(scripts.MERGE, "utf-8")
    before = snapshot(tmp_path)
    doctor("fix", tmp_path / "merge.py", "--apply")
    assert snapshot(tmp_path)["Merge.py"] != before["Merge.py"]
    (tmp_path / "Merge.py").unlink()
    assert (doctor("undo", tmp_path / "MERGE.PY").exit_code, snapshot(tmp_path)) == (0, before)


@pytest.mark.parametrize(("is_console", "obeys", "allowed"), [(1, 1, True), (1, 0, False), (0, 0, True)])
def test_a_console_is_asked_to_obey_colours(is_console, obeys, allowed):
    def get_mode(handle, mode):
        mode.contents.value = 3
        return is_console

    kernel = mock.Mock(GetConsoleMode=get_mode)
    kernel.GetStdHandle.return_value, kernel.SetConsoleMode.return_value = 7, obeys
    assert enable_escapes(kernel) == allowed
    modes = {call.args[1] for call in kernel.SetConsoleMode.call_args_list}
    assert modes == ({7} if is_console else set())


@only_on_windows
def test_the_language_is_that_of_windows():
    if locale.getpreferredencoding() != "cp936":
        pytest.skip("this Windows is not Chinese")
    variables = {name: value for name, value in os.environ.items() if name != "LC_ALL"}
    assert "检查" in subprocess.check_output([*COMMAND, "--help"], env=variables).decode("gbk")
