"""Python runs this at start-up, because its folder is first on PYTHONPATH. That folder holds nothing else.

It makes glm-doctor importable in an environment that lacks it, and adds nothing to sys.path, so that none of our
site-packages can hide one of the user's. It stays light, and parses on Python 3.7, since every Python
that a job starts runs it.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec

OURS = ("glm_doctor", "glm_doctor_fixes", "glm_doctor_quant")
REQUIREMENTS = ("charset_normalizer", "filelock", "packaging", "psutil", "pynvml", "yaml")
TRIGGERS = ("torch", "transformers", "peft", "bitsandbytes", "accelerate", "datasets", "huggingface_hub", "trl")
MODEL_CODE = ("modeling_", "configuration_", "tokenization_")  # a project's own copy may be its first import
HOMES = os.environ.get("GLM_DOCTOR_HOMES", "").split(os.pathsep)
NOTES = os.environ.get("GLM_DOCTOR_NOTES")  # set by `run` alone
IS_SUPPORTED = sys.version_info >= (3, 9)


class OurPackages:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, HOMES) if name in OURS else None


class OurRequirements:
    """Last in line, and only for our own imports: to the user's code, what is not installed stays absent."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in REQUIREMENTS:
            return None
        frame = sys._getframe(1)
        while frame.f_back and "importlib" in frame.f_globals.get("__name__", ""):
            frame = frame.f_back
        is_ours = frame.f_globals.get("__name__", "").partition(".")[0] in OURS
        return PathFinder.find_spec(name, HOMES) if is_ours else None


class FirstLibrary:
    """Turns the guard on when an ML library is first looked for."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        is_trigger = name in TRIGGERS or name.rpartition(".")[2].startswith(MODEL_CODE)
        if not is_trigger or self not in sys.meta_path:
            return None
        sys.meta_path.remove(self)
        try:
            from glm_doctor.launch.child import guard_this_process

            guard_this_process()
        except Exception as error:
            sys.stderr.write(f"glm-doctor: this process runs unguarded: {error!a}\n")
        return find_spec(name)  # through the finders that the guard has just added


def note_this_python(notes: str) -> None:
    try:
        with open(os.path.join(notes, "pythons"), "ab") as file:  # noqa: PTH118, PTH123
            file.write(os.fsencode(sys.executable) + b"\n" if IS_SUPPORTED else b"")
    except OSError:
        return  # a daemon has outlived `run`


def run_the_one_that_this_hides() -> None:
    others = [folder for folder in sys.path if not folder.endswith(os.path.join("glm_doctor", "launch", "site"))]  # noqa: PTH118
    sys.path[:] = others
    spec = PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if IS_SUPPORTED:
        sys.meta_path[:] = [OurPackages(), *sys.meta_path, OurRequirements()]
    if NOTES:
        note_this_python(NOTES)
    if NOTES and IS_SUPPORTED:
        sys.meta_path.insert(0, FirstLibrary())
    run_the_one_that_this_hides()
