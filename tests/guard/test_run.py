"""`glm-doctor run`, as a process between a shell and a command."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import venv

import pytest

from support.models import lay_out, snapshot
from support.sites import install
from support.systems import WINDOWS
from support.training import doctor_command, finished
from support.using import installed

posix = pytest.mark.skipif(os.name == "nt", reason="needs signals")


def python(code):
    return [sys.executable, "-c", textwrap.dedent(code)]


def run(*command, **options):
    return finished(doctor_command("run", *command), **options)


def test_streams_arguments_and_status_pass_through(tmp_path):
    script = tmp_path / "训练 one.py"
    script.write_text("import sys; print(sys.argv[1:], input()); print('note', file=sys.stderr); sys.exit(7)")
    done = run(script, "--lang", "$HOME", "--help", input="typed\n")
    assert (done.returncode, done.stdout, done.stderr) == (7, "['--lang', '$HOME', '--help'] typed\n", "note\n")


@posix
def test_two_streams_to_one_place_keep_their_order():
    code = "import os\nfor number in range(2000): os.write(1 + number % 2, b'%d\\xff\\r\\n' % number)"
    done = subprocess.run(doctor_command("run", *python(code)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert done.stdout == b"".join(b"%d\xff\r\n" % number for number in range(2000))


@posix
def test_a_terminal_stays_a_terminal():
    reader, terminal = os.openpty()
    code = "import os; print([os.isatty(stream) for stream in range(3)])"
    subprocess.run(doctor_command("run", *python(code)), stdin=terminal, stdout=terminal, stderr=terminal)
    assert os.read(reader, 100) == b"[True, True, True]\r\n"


def test_an_exception_is_diagnosed_after_much_output():
    code = "import sys; sys.stderr.write('step\\n' * 10**6); raise ValueError('Attempting to unscale FP16 gradients.')"
    done = run("--format", "json", *python(code))
    report = json.loads(done.stderr.partition("gradients.\n")[2])
    assert (done.returncode, done.stdout, report["findings"][0]["id"]) == (1, "", "grad-scaler-dtype")


@posix
@pytest.mark.parametrize(("name", "id"), [("SIGKILL", "host-ram-exhausted"), ("SIGSEGV", "process-crashed")])
def test_a_death_by_signal_is_diagnosed_and_passed_on(tmp_path, name, id):
    done = run(*python(f"import os, signal; os.kill(os.getpid(), signal.{name})"), cwd=tmp_path)
    assert (done.returncode, f"error {id}" in done.stderr) == (-getattr(signal, name), True)


@posix
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_signals_reach_the_command(name):
    code = f"import signal, sys, time; signal.signal(signal.{name}, lambda *_: sys.exit(9)); print(flush=True); time.sleep(60)"
    command = doctor_command("run", *python(code))
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True) as process:
        process.stdout.readline()
        process.send_signal(getattr(signal, name))
        assert (process.wait(30), process.stderr.read()) == (9, b"")


@posix
def test_a_hangup_under_nohup_neither_ends_the_command_nor_hides_its_diagnosis():
    code = """
        import os, signal, time
        time.sleep(0.2), os.kill(os.getppid(), signal.SIGHUP), time.sleep(0.2)
        raise ValueError("Attempting to unscale FP16 gradients.")
    """
    done = finished(["nohup", *doctor_command("run", *python(code))], stdin=subprocess.DEVNULL)
    assert (done.returncode, "error grad-scaler-dtype" in done.stderr) == (1, True)


@posix
def test_a_daemon_is_not_waited_for_and_keeps_its_output():
    command = doctor_command("run", "sh", "-c", "exec 3<&0; (read line <&3; echo $line >&2) & exit 0")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.wait(30) == 0
        assert process.communicate(b"later\n")[1].endswith(b"later\n")


def test_what_cannot_be_run_or_guarded(tmp_path):
    done = run("no-such-command")
    assert (done.returncode, done.stderr) == (2, "glm-doctor: no-such-command: no such command or script\n")
    done = run(sys.executable, "-I", "-c", "pass")
    assert (done.returncode, "no process was guarded" in done.stderr) == (0, True)


def test_an_environment_without_us_or_our_requirements(tmp_path):
    venv.create(tmp_path / "bare")
    (tmp_path / "own").mkdir()
    (tmp_path / "own/sitecustomize.py").write_text("print('their own')")
    (tmp_path / "own/bitsandbytes.py").write_text("")
    code = """
        import importlib.util, sys
        print([importlib.util.find_spec(name) for name in ("click", "filelock", "numpy")])
        print([path for path in sys.path if "glm_doctor" in path])
        import bitsandbytes
    """
    bare = tmp_path / "bare" / ("Scripts/python" if os.name == "nt" else "bin/python")
    start = f"import os; os.environ['PYTHONPATH'] = {str(tmp_path / 'own')!r}; from glm_doctor.cli import main; main()"
    done = finished([sys.executable, "-c", start, "run", bare, "-c", textwrap.dedent(code)])
    assert (done.returncode, done.stdout) == (0, "their own\n[None, None, None]\n[]\n")
    assert "[library-missing]" in done.stderr


def test_founding_case_3_in_a_spawned_child(tmp_path):
    (tmp_path / "serve.py").write_text(
        textwrap.dedent("""
            import multiprocessing, sys

            def build():
                import bitsandbytes
                layer = bitsandbytes.nn.Linear4bit(64, 64)
                layer.to("meta")
                print(type(layer.weight).__name__, layer.weight.device)

            if __name__ == "__main__":
                worker = multiprocessing.get_context("spawn").Process(target=build)
                worker.start(), worker.join(), sys.exit(worker.exitcode)
        """)
    )
    done = run(tmp_path / "serve.py")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "Params4bit meta"), done.stderr
    assert done.stderr.count("[params4bit-rewrapped]") == 1


def test_an_unedited_script_is_repaired_examined_and_watched(tmp_path):
    folder = lay_out("glm2-int4", tmp_path / "model")
    before = snapshot(folder)
    code = """
        import sys, torch
        from pathlib import Path
        from support.training import losses, trainer
        from support.using import add_lora, load
        model = add_lora(load(Path("model")))
        healthy = trainer(model, "out", max_steps=12)
        healthy.train()
        assert sum(losses(healthy)[-4:]) < sum(losses(healthy)[:4])
        try:
            trainer(model, "out", learning_rate=0.0).train()
        except RuntimeError as error:
            print("watched:", error.report.errors[0].id)
        trainer(model.requires_grad_(False), "out").train()
    """
    done = run(*python(code), cwd=tmp_path)
    assert (done.returncode, "watched: weights-not-changing" in done.stdout) == (1, True), done.stderr
    assert "PreflightError: error [no-gradient-path]" in done.stderr.splitlines()[-2]  # `run` sums up last
    assert snapshot(folder) == before


@pytest.mark.skipif(installed("torch", "<2.3"), reason="accelerate then wants a GPU for bf16")
@pytest.mark.skipif(WINDOWS, reason="the launcher sets KMP_AFFINITY, and OpenMP then aborts under Wine")
def test_the_launchers_mixed_precision_with_an_fp32_head(tmp_path):
    script = """
        import glm_doctor
        from support.training import losses, native, trainer
        model = native().bfloat16()
        model.lm_head.float()
        job = trainer(model, "out", use_cpu=True)
        assert "non-finite-loss-or-logits" in glm_doctor.preflight(job).passed
        job.train()
        assert losses(job)[-1] < losses(job)[0]
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--cpu", "--num_processes=1"]
    done = run(*launcher, "--mixed_precision=bf16", "train.py", cwd=tmp_path)
    assert (done.returncode, "half-float-mismatch" in done.stderr) == (0, False), done.stderr[-4000:]


@pytest.mark.parametrize(
    ("rest", "stops"),
    [
        ("from peft import LoraConfig", True),
        ("import sys\nsys.modules['peft'] = sys\nimport peft", False),
        ("# from peft import LoraConfig", False),
        ("try:\n    import peft\nexcept ImportError:\n    pass", False),
    ],
)
def test_a_broken_library_stops_only_a_script_whose_import_of_it_fails(tmp_path, rest, stops):
    install(tmp_path / "overlay", "peft", "0.9.0", {"peft/__init__.py": "from accelerate import Gone\n"})
    (tmp_path / "job.py").write_text(f"import glm_doctor\nglm_doctor.preflight()\n{rest}\n")
    done = finished([sys.executable, tmp_path / "job.py"], env={"PYTHONPATH": str(tmp_path / "overlay")})
    assert "[accelerate-skew]" in done.stderr
    assert ("PreflightError" in done.stderr, done.returncode) == (stops, int(stops))
