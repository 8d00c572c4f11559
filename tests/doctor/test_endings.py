"""What ended the program of a log, and what it got past."""

import json
import subprocess
import sys
import textwrap

import pytest

from glm_doctor.logs import explain_log
from support.using import doctor, doctor_json

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
UNTRUSTED = "Loading m requires you to execute the configuration file in that repo on your local machine."
STEPS = "{'loss': 1.25, 'epoch': 0.1}\n{'loss': 1.12, 'epoch': 0.2}\n"
LIBRARY = "/env/lib/python3.11/site-packages/torch/nn/linear.py"
CHAIN = "\nDuring handling of the above exception, another exception occurred:\n\n"


def traceback(error, caught_in="<module>"):
    return (
        f'Traceback (most recent call last):\n  File "train.py", line 9, in {caught_in}\n    step(batch)\n    ^^^^^^^^^^^\n'
        f'  File "{LIBRARY}", line 125, in forward\n    return F.linear(x)\n{error}\n'
    )


UNKNOWN = traceback("KeyError: 'text'")
LAUNCHER = (
    "W0101 10:00:00.1 api.py:851] Sending process 7 closing signal SIGTERM\n"
    "E0101 10:00:00.2 api.py:869] failed (exitcode: {0}) local_rank: 0 (pid: 6) of binary: python\n"
    + traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ").replace(
        "train.py", "/env/bin/torchrun"
    )
    + "=====\ntrain.py FAILED\n-----\nRoot Cause (first observed failure):\n  exitcode  : {0} (pid: 6)\n=====\n"
)
GOT_PAST = [
    f"WARNING:exporter:could not read m: {UNTRUSTED}\nINFO:exporter:reading it by hand\n",
    f"2024-05-06 07:08:09,123 - app - WARNING - no config:\n{UNTRUSTED}\n",
    f"WARNING 01-11 13:09:40 config.py:36] ValueError: {UNTRUSTED}\n",
    f"/app/x.py:3: UserWarning: {OOM}\n  warnings.warn(error)\n",
    f"could not read m: {UNTRUSTED}\n",
    f"{OOM}\nRetrying with batch size 4\n{STEPS}",
    traceback(OOM, "find_batch_size") + STEPS,
    traceback(OOM) + "Falling back to the CPU\n" + STEPS,
    "ERROR:root:no luck\n" + traceback(f"ValueError: {UNTRUSTED}", "load") + "reading it by hand\n",
    "WARNING:root:no luck\n" + traceback(f"ValueError: {UNTRUSTED}") + "INFO:root:reading it by hand\n",
    traceback(OOM, "attempt") + CHAIN + traceback("RuntimeError: too large", "attempt") + STEPS,
]


def summary(log):
    report = explain_log(log, "en")
    return [found.id for found in report.errors], [failed.error for failed in report.failure]


@pytest.mark.parametrize("start", GOT_PAST)
@pytest.mark.parametrize("prefix", ["", "2024-01-02T03:04:05.678Z "])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_what_the_program_got_past_is_not_blamed(start, prefix, line_end):
    def report(end):
        return explain_log(textwrap.indent(start + end, prefix).replace("\n", line_end), "en")

    unknown = report(UNKNOWN)
    assert (unknown.findings, unknown.unexplained, len(unknown.bystanders)) == ([], "KeyError: 'text'", 1)
    known = report(traceback("NotImplementedError: Cannot copy out of meta tensor; no data!"))
    assert ([found.id for found in known.findings], known.bystanders) == (["meta-tensor-copy"], unknown.bystanders)
    healthy = report("Training finished.\n")
    assert (healthy.findings, healthy.failure, healthy.bystanders) == ([], [], unknown.bystanders)
    killed = report(f"{STEPS}Killed\n")
    assert (killed.findings, killed.unexplained) == ([], "Killed")


@pytest.mark.parametrize(
    "end",
    [
        "",
        "Training finished.\n",  # said by the shell script
        "  3%|▎   | 3/100 [00:05<02:41,  1.66s/it]\n",
        "wandb: Run summary:\nwandb: train/loss 1.25\nwandb: Synced 5 files, done\n",
        "[INFO] [launch.py:315:sigkill_handler] Killing subprocess 7\n[ERROR] ['python'] exits with return code = 1\n",
        "INFO:     Shutting down\nINFO:     Application shutdown complete.\nINFO:     Finished server process [7]\n",
        "Exception ignored in: <function Pool.__del__>\n" + traceback("AttributeError: closed", "__del__"),
        LAUNCHER.format(1),
        STEPS + traceback("RuntimeError: Connection closed by peer") + LAUNCHER.format(1),
        traceback("subprocess.CalledProcessError: Command 'python' returned non-zero exit status 1."),
        traceback("_queue.Empty"),
        "Segmentation fault (core dumped)\n",
        "srun: error: node1: task 0: Exited with exit code 1\n",
    ],
)
def test_what_follows_a_failure_does_not_hide_it(end):
    for error, ids in ((OOM, ["cuda-oom"]), ("KeyError: 'text'", [])):
        found, failure = summary(STEPS + traceback(error) + end)
        assert (found, failure[0]) == (ids, error.removeprefix("torch."))


@pytest.mark.parametrize("line", ["Killed", "train.py: error: no such split"])
@pytest.mark.parametrize("start", [traceback(OOM, "attempt"), f"cannot use the GPU: {UNTRUSTED}\n"])
def test_nothing_before_an_abrupt_end_explains_it(start, line):
    assert summary(f"{start}building the data\n{line}\n") == ([], [line])


def test_an_exception_that_a_message_quotes_does_not_stand_for_it():
    assert (
        summary(traceback("ValueError: two rows are bad\nrow 1: TypeError: no text"))[1][0]
        == "ValueError: two rows are bad"
    )


def test_the_users_frame_of_a_crash():
    stack = f'  File "{LIBRARY}", line 125 in forward\n  File "train.py", line 4 in step\n  File "train.py", line 9 in <module>'
    log = f"Fatal Python error: Segmentation fault\n\nCurrent thread 0x7f (most recent call first):\n{stack}\n"
    assert explain_log(log, "en").failure[0].frame.line == 4


def test_a_log_with_no_error_shows_its_last_line():
    assert "The log ends with: give me data" in doctor("explain", "-", input="starting\ngive me data\n").output
    assert explain_log("starting\nDone\n", "en").last_line is None


@pytest.mark.parametrize(
    "words", ["```\nInstall completed.", "I tried reducing the batch, and it finished.", "我已经安装成功"]
)
def test_what_the_reporter_adds_is_not_the_programs(words):
    assert summary(traceback(OOM, "train") + words)[0] == ["cuda-oom"]


def test_a_servers_last_error_is_its_failure():
    log = traceback(OOM, "run_asgi") + 'INFO:     10.0.0.1:5 - "GET /health HTTP/1.1" 200 OK\n'
    assert summary(log)[0] == ["cuda-oom"]


def test_the_failure_of_one_rank_counts_when_another_fails_differently():
    log = textwrap.indent(traceback(OOM), "[rank1]: ") + textwrap.indent(UNKNOWN, "[rank0]: ")
    assert summary(log) == (["cuda-oom"], ["KeyError: 'text'"])


def test_a_kernels_message_explains_the_exception_below_it():
    log = "Indexing.cu:1: Assertion `srcIndex < srcSelectDimSize` failed.\n"
    log += traceback("RuntimeError: CUDA error: device-side assert triggered").replace("linear", "modeling_chatglm")
    assert summary(log)[0] == ["embedding-accessor-or-resize"]


def test_an_error_that_was_survived_once_and_then_was_not():
    assert summary(f"WARNING: {OOM}\n{STEPS}{traceback(OOM)}")[0] == ["cuda-oom"]


def test_a_run_that_learnt_nothing_does_not_end_well():
    assert summary("{'loss': nan, 'epoch': 1}\n{'train_runtime': 5.0}\nDone\n") == (["non-finite-loss-or-logits"], [])


def test_a_warning_alone_is_a_warning():
    assert [found.severity for found in explain_log(f"WARNING:root:{OOM}", "en").findings] == ["warning"]


RICH = f"""╭──────── Traceback (most recent call last) ────────╮
│ /w/train.py:9 in <module>                         │
│                                                   │
│    8 try:                                         │
│ ❱  9 │   step(batch)                              │
│   10 except OSError: pass                         │
│ {LIBRARY}:125 in forward │
│ ❱ 125 │   return F.linear(x)                      │
╰───────────────────────────────────────────────────╯
ERROR
"""
NOTEBOOK = f"""---------------------------------------------------------------------------
NAME                                  Traceback (most recent call last)
Cell In[3], line 9
      8 batch = next(loader)
----> 9 step(batch)

File {LIBRARY}:125, in Linear.forward(self, x)
--> 125     return F.linear(x)

ERROR
"""
FORMS = {
    "plain": (traceback("ERROR"), "train.py"),
    "windows": (traceback("ERROR").replace("\n", "\r\n"), "train.py"),
    "ranks": (textwrap.indent(traceback("ERROR"), "[rank3]: ") + LAUNCHER.format(1), "train.py"),
    "vllm": (textwrap.indent(traceback("ERROR"), "ERROR 01-11 13:09:40 engine.py:366] "), "train.py"),
    "rich": (RICH, "/w/train.py"),
    "notebook": (NOTEBOOK, "Cell In[3]"),
    "colab": (
        NOTEBOOK.replace("Cell In[3], line 9", "<ipython-input-3-ab> in <cell line: 9>()"),
        "<ipython-input-3-ab>",
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("error", ["KeyError: 'text'", "AssertionError", "StopIteration", "BadZipFile: not a zip file"])
def test_the_line_that_failed_and_the_users_frame(form, error):
    log, file = FORMS[form]
    log = (
        log.replace("\nERROR\n", f"\n{error}\n").replace("\nERROR\r", f"\n{error}\r").replace(" ERROR\n", f" {error}\n")
    )
    [failed] = explain_log(log.replace("NAME", error.partition(":")[0]), "en").failure
    assert (failed.error, failed.frame.file, failed.frame.line, failed.frame.code) == (error, file, 9, "step(batch)")


@pytest.mark.parametrize(
    "line",
    [
        "KeyError: 'text'",
        "KeyError('loss')",
        "Killed",
        "run.sh: line 3:  4242 Killed python train.py",
        "Segmentation fault (core dumped)",
        "zsh: illegal hardware instruction  python train.py",
        "Fatal Python error: Aborted",
        "train.py: error: the following arguments are required: --data",
        "bash: torchrun: command not found",
        "python: can't open file 'trian.py': [Errno 2] No such file or directory",
        "/usr/bin/python: No module named trian",
        "ERROR: No matching distribution found for torch==9",
        "llama_model_load: error loading model: missing tensor 'blk.46.attn_norm.weight'",
        "what(): std::bad_alloc",
        "Process finished with exit code -1073741819 (0xC0000005)",
        "'torchrun' 不是内部或外部命令，也不是可运行的程序",
    ],
)
def test_a_last_line_of_any_program(line):
    assert summary(line)[1] == summary(f"INFO:app:starting\n{STEPS}{line}\n")[1] == [" ".join(line.split())]


def test_a_launcher_gives_way_to_what_its_worker_said():
    refusal = "train.py: error: unrecognized arguments: --local-rank=0"
    assert summary(f"usage: train.py [-h]\n{refusal}\n{LAUNCHER.format(2)}")[1] == [refusal]
    ids, [line] = summary(STEPS + LAUNCHER.format(-9))
    assert (ids, "exitcode: -9" in line) == (["host-ram-exhausted"], True)


@pytest.mark.parametrize(
    "log",
    [
        f"{STEPS}Done\n",
        f"ERROR: pip's dependency resolver does not take all packages into account\n{STEPS}",
        "INFO:app:will retry on TimeoutError: 3 times\n",
        "eval error: 0.25\n",
        "Process finished with exit code 0\n",
    ],
)
def test_a_healthy_log_has_no_failure(log):
    assert summary(log) == ([], [])


def test_each_format_shows_the_chain_beside_a_known_finding():
    log = traceback(OOM, "attempt") + CHAIN + UNKNOWN
    for format in ("text", "markdown"):
        output = doctor("explain", "-", "--format", format, input=log).output
        assert all(
            text in output for text in ("cuda-oom", "OutOfMemoryError", "KeyError: 'text'", "train.py:9: step(batch)")
        )
    assert doctor_json("explain", "-", input=log)["failure"][1] == {
        "program": None,
        "error": "KeyError: 'text'",
        "frame": {"file": "train.py", "line": 9, "function": "<module>", "code": "step(batch)"},
    }


def test_an_exception_that_was_survived_is_still_shown():
    result = doctor("explain", "-", input=traceback(OOM, "attempt") + STEPS)
    assert (result.exit_code, "went on after: OutOfMemoryError" in result.output) == (0, True)


def test_run_blames_what_ended_the_command(tmp_path):
    script = tmp_path / "export.py"
    script.write_text(
        f"import logging\ntry:\n    raise ValueError({UNTRUSTED!r})\nexcept ValueError:\n"
        "    logging.exception('no config')\nsize = {}['vocab_size']\n"
    )
    command = [sys.executable, "-m", "glm_doctor", "run", "--format", "json", sys.executable, script]
    errors = subprocess.run(command, capture_output=True, text=True).stderr
    report = json.loads(errors[errors.index('{\n  "format"') :])
    assert (report["findings"], report["unexplained"]) == ([], "KeyError: 'vocab_size'")
    assert report["failure"][0]["frame"]["line"] == 6
