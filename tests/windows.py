"""Run the tests on a Windows CPython under Debian's Wine, as a Chinese user would. Arguments go to pytest.

With no arguments it runs a few tests of each command. It needs micromamba, and installs the rest.
"""

import fcntl
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import venv
from contextlib import contextmanager, suppress
from pathlib import Path

from run import COMPRESSED_TENSORS, PROJECT, requirements

# Not in the project: Wine's folder has a link to `/`, which tools that walk a project would follow.
HOME = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "glm-doctor-tests", "windows")
DRIVE = HOME / "wine" / "drive_c"
UV = HOME / "uv" / "bin" / "uv"
PYTHON = "3.11"
DEBIAN_PACKAGES = ("wine", "wine64", "locales", "binutils")
SECONDS_FOR_A_TEST = 600
SHORT_LIST = (
    "test_windows.py",
    "doctor/test_commands.py",
    "doctor/test_common_logs.py",
    "doctor/test_bad_files.py::test_a_reader_that_leaves_does_not_stop_the_work",
    "guard/test_run.py::test_streams_arguments_and_status_pass_through",
    "checkpoint/test_merge.py::test_an_unrepaired_model_gives_a_complete_repaired_one",
    "checkpoint/test_quantize.py::test_calibration_on_a_models_own_code",
    "checkpoint/test_convert.py::test_a_sentencepiece_tokenizer",
    "verify/test_verify.py::test_the_command",
)
# mountmgr.sys would be asked for the drive's serial number at each `stat`, which takes most of an import's time.
TURNED_OFF = "mscoree,mshtml,winemenubuilder.exe,winedbg.exe,mountmgr.sys"
# Microsoft's own C and C++ libraries. With a mix of those and Wine's, each error of torch would corrupt the heap.
FROM_MICROSOFT = "ucrtbase,vcruntime140,vcruntime140_1,msvcp140,msvcp140_atomic_wait,concrt140"
WINE = {
    "WINEPREFIX": str(DRIVE.parent),
    "WINEDEBUG": "-all",
    "WINEDLLOVERRIDES": f"{TURNED_OFF}=;{FROM_MICROSOFT}=n,b",
    "LOCPATH": str(HOME / "locale"),
    "LC_ALL": "zh_CN.UTF-8",  # from which Wine takes code page 936
    "KMP_AFFINITY": "disabled",  # Wine 8 lacks GetNumaNodeProcessorMaskEx, and torch's OpenMP aborts
    "PATH": os.defpath,
    "HOME": str(HOME),
}
# Wine hands LC_ALL and HOME on, and sets TEMP itself. `python -c AS_ON_WINDOWS FOLDER ARGUMENTS` puts that right.
AS_ON_WINDOWS = r"""
import os, subprocess, sys
folder, *arguments = sys.argv[1:]
for name in ("LC_ALL", "HOME"):
    os.environ.pop(name, None)
os.environ.update(TEMP=folder + r"\Temp", TMP=folder + r"\Temp", USERPROFILE=folder)
scripts = os.path.abspath(r".venv\Scripts")
os.environ["PATH"] = ";".join([scripts, r"C:\Python", r"C:\Python\Library\bin", os.environ["PATH"]])
sys.exit(subprocess.call([scripts + r"\python.exe", *arguments]))
"""


def call(*command, **options):
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL, **options)


def call_wine(*command):
    """Wine's services inherit the output of the command that starts them, and would never close a pipe."""
    with (HOME / "wine.log").open("ab") as log:
        subprocess.run(command, env=WINE, stdin=subprocess.DEVNULL, stdout=log, stderr=log, timeout=600, check=False)


def install_debian_packages():
    if subprocess.run(["dpkg", "--status", *DEBIAN_PACKAGES], capture_output=True).returncode == 0:
        return
    apt = ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
    if os.geteuid():
        apt.insert(0, "sudo")
    call(*apt, "update")
    call(*apt, "install", "--no-install-recommends", *DEBIAN_PACKAGES, stdout=subprocess.DEVNULL)


def install_windows():
    if not shutil.which("micromamba"):
        sys.exit("micromamba is needed, to get Python for Windows from conda-forge")
    print(f"Installing Wine, and Python {PYTHON} for Windows, in {HOME}", flush=True)
    for folder in ("wine", "locale"):  # of an installation that was cut short
        shutil.rmtree(HOME / folder, ignore_errors=True)
        (HOME / folder).mkdir()
    call("localedef", "-i", "zh_CN", "-f", "UTF-8", HOME / "locale" / WINE["LC_ALL"])
    call_wine("wineboot", "--init")
    call_wine("wineserver", "--wait")
    python, system = DRIVE / "Python", DRIVE / "windows" / "system32"
    call("micromamba", "create", "-qy", "--platform=win-64", "-c", "conda-forge", "-p", python, f"python={PYTHON}")
    shutil.rmtree(python / "lib", ignore_errors=True)  # noarch packages land there, and Wine would take it for Lib
    (system / "ucrtbase.dll").unlink()  # Wine 8's lacks crealf, which numpy 2 calls
    shutil.copy(python / "ucrtbase.dll", system)
    add_random_numbers(system)
    venv.create(UV.parents[1], with_pip=True, clear=True)
    call(UV.with_name("python"), "-m", "pip", "install", "--quiet", "uv")


def add_random_numbers(system):
    """Rust's wheels (tokenizers, safetensors, tiktoken) import ProcessPrng. Wine 8 has only RtlGenRandom."""
    with tempfile.TemporaryDirectory() as folder:
        exports = "LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n"
        Path(folder, "exports.def").write_text(exports)
        call("as", "-o", "empty.o", cwd=folder)
        call("objcopy", "-O", "pe-x86-64", "empty.o", "empty.obj", cwd=folder)
        library = system / "bcryptprimitives.dll"
        call("ld", "-m", "i386pep", "--shared", "-e", "0", "-o", library, "empty.obj", "exports.def", cwd=folder)


def install_libraries():
    """Outside the user's folder, since sentencepiece's trainer cannot find its own data in a Chinese path."""
    site = DRIVE / "Python" / "Lib" / "site-packages"
    call(
        *(UV, "pip", "install", "--quiet", "--python-platform=windows", f"--python-version={PYTHON}"),
        *("--only-binary=:all:", "--target", site, "-r", PROJECT / "pyproject.toml", "--extra=fast", "--extra=test"),
        *(*requirements("current"), COMPRESSED_TENSORS, "pip", "pytest-timeout"),
    )
    shutil.copy(PROJECT / "tests" / "support" / "ordinary_user.py", site)
    (site / "ordinary_user.pth").write_text("import ordinary_user; ordinary_user.install()\n")


@contextmanager
def running_wine():
    """Several runs may share Wine. The last to end stops it, and whatever the tests left running."""
    HOME.mkdir(parents=True, exist_ok=True)
    with (HOME / "installing").open("w") as installing, (HOME / "running").open("w") as running:
        try:
            fcntl.flock(installing, fcntl.LOCK_EX)
            fcntl.flock(running, fcntl.LOCK_SH)
            install_debian_packages()
            if not UV.exists():  # which is installed last
                install_windows()
            install_libraries()
            call_wine("wineserver", "--persistent")
            call_wine("wine", "cmd", "/c", "exit")
            fcntl.flock(installing, fcntl.LOCK_UN)
            yield
        finally:
            with suppress(BlockingIOError, FileNotFoundError):
                fcntl.flock(running, fcntl.LOCK_EX | fcntl.LOCK_NB)
                call_wine("wineserver", "--kill")
                call_wine("wineserver", "--wait")


def copy_project(clone):
    listed = subprocess.check_output(["git", "ls-files", "-z", "-co", "--exclude-standard"], cwd=PROJECT)
    for name in os.fsdecode(listed).split("\0"):
        if (PROJECT / name).is_file():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(PROJECT / name, clone / name)


def python(*arguments, cwd):
    """Run Windows' Python, and show what it prints. It cannot start with a file for its output."""
    command = ["wine", r"C:\Python\python.exe", *arguments]
    variables = WINE | {name: value for name, value in os.environ.items() if name.startswith("GLM_DOCTOR_TEST_")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    options = {"cwd": cwd, "env": variables, "encoding": "gbk", "errors": "replace", "preexec_fn": os.setpgrp}
    process = subprocess.Popen(command, **pipes, **options)
    process.stdin.close()

    def show():
        for line in process.stdout:
            print(line, end="", flush=True)

    shower = threading.Thread(target=show, daemon=True)  # a stray child may hold the pipe open for ever
    shower.start()
    try:
        status = process.wait()
    finally:
        with suppress(ProcessLookupError):  # Wine goes on for as long as another run needs it
            os.killpg(process.pid, signal.SIGKILL)
    shower.join(timeout=5)
    if status:
        sys.exit(status)


def main():
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    arguments = sys.argv[1:] or ["-q", *(f"tests/{name}" for name in SHORT_LIST)]
    with running_wine(), tempfile.TemporaryDirectory(prefix="张三", dir=DRIVE / "users") as folder:
        user, clone = Path(folder), Path(folder, "我的 项目")
        (user / "Temp").mkdir()
        copy_project(clone)
        call(UV, "build", "--quiet", "--wheel", "--out-dir", user, clone)
        [wheel] = user.glob("*.whl")
        python("-m", "venv", "--system-site-packages", "--without-pip", ".venv", cwd=clone)
        as_user = ("-c", AS_ON_WINDOWS, rf"C:\users\{user.name}")
        python(*as_user, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", rf"..\{wheel.name}", cwd=clone)
        python(*as_user, "-m", "pytest", "-n", "auto", f"--timeout={SECONDS_FOR_A_TEST}", *arguments, cwd=clone)


if __name__ == "__main__":
    main()
