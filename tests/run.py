"""Install a library stack in `.venv-STACK`, and run the tests on it. Other arguments go to pytest."""

import argparse
import os
import subprocess
import sys
import venv
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]
LIBRARIES = ("torch", "transformers", "accelerate", "peft", "bitsandbytes")
STACKS = {
    "2023": ("2.0.1", "4.30.2", "0.20.3", "0.4.0", "0.39.1"),
    "2024a": ("2.1.2", "4.38.2", "0.28.0", "0.3.0", "0.42.0"),
    "2024b": ("2.1.2", "4.46.3", "1.1.1", "0.13.2", "0.42.0"),
    "2025": ("2.13.0", "4.57.6", "1.11.0", "0.17.1", "0.49.2"),
    "current": ("2.13.0", "5.27.1", "1.16.0", "0.22.0", "0.51.0"),
}
FOR_OLD_TORCH = ("numpy<2", "setuptools<70", "scipy")
COMPRESSED_TENSORS = "compressed-tensors==0.21.0"

# Only the ranks of tests/guard/test_sharded.py see these. Later releases no longer need one of our repairs.
DEEPSPEED = ("deepspeed==0.18.9", "einops", "hjson", "msgpack", "py-cpuinfo")


def requirements(stack):
    pins = [f"{name}=={version}" for name, version in zip(LIBRARIES, STACKS[stack])]
    return [*pins, "sentencepiece", "tiktoken", *(FOR_OLD_TORCH if stack < "2025" else ())]


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--stack", choices=STACKS, default="current" if sys.version_info >= (3, 11) else "2023")
    options, pytest_arguments = parser.parse_known_args()
    home = PROJECT / f".venv-{options.stack}"
    python = home / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

    def pip(*arguments):
        done = subprocess.run(
            [python, "-m", "pip", *arguments], cwd=PROJECT, check=True, stdout=subprocess.PIPE, text=True
        )
        return set(done.stdout.splitlines())

    if not python.exists():
        venv.create(home, with_pip=True)
    print(f"Installing the {options.stack} stack in {home.name}", flush=True)
    pip("install", "--no-compile", *requirements(options.stack))
    before = pip("freeze", "--all", "--exclude-editable")
    # On Windows, Python before 3.13 misreads the link to an editable project whose path has Chinese in it.
    editable = () if os.name == "nt" else ("--editable",)
    pip("install", *editable, ".[fast]")
    if moved := before - pip("freeze", "--all", "--exclude-editable"):
        sys.exit(f"Installing glm-doctor changed packages of the stack: {sorted(moved)}")
    pip("install", *editable, ".[test]")
    if options.stack == "current":  # the makers' own reader and writer of that format. It needs a recent torch
        pip("install", "--no-compile", *requirements("current"), COMPRESSED_TENSORS)
    # A CUDA build of torch brings its own. Triton's interpreter and compiler need no GPU.
    if options.stack == "current" and sys.platform == "linux":
        pip("install", "--no-compile", "triton==3.9.0")
        if not (home / "deepspeed").exists():
            pip("install", "--no-deps", "--target", home / "deepspeed", *DEEPSPEED)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of the tests' processes would compile torch again
    sys.exit(subprocess.run([python, "-m", "pytest", "-n", "auto", *pytest_arguments], cwd=PROJECT).returncode)


if __name__ == "__main__":
    main()
