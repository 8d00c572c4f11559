"""`check` on real virtual environments with made-up libraries, broken in each way that it knows."""

import json
import os
import struct
import sys
from dataclasses import replace

import pytest

from glm_doctor.facts.environment import Interpreter
from glm_doctor.probes.environment.hardware import probe_amd_gpus
from glm_doctor.probes.environment.interpreter import this_interpreter
from glm_doctor.probes.environment.kernels import probe_kernels
from glm_doctor.probes.environment.requirements import requirements
from glm_doctor_fixes.libraries.installed import Installed
from support.sites import install, isolated_venv
from support.using import doctor

SIZE = 9000
# Headers that each promise SIZE bytes.
ELF = struct.pack("<6s26xQ14xHH6x8xQ16xQ16x", b"\x7fELF\x02\x01", 64, 56, 1, 0, SIZE).ljust(SIZE, b"\0")
PE = struct.pack("<2s58xI4s2xH12xH2x16xII16x", b"MZ", 64, b"PE", 1, 0, SIZE - 512, 512).ljust(SIZE, b"\0")
NEW_PEFT = {"peft/__init__.py": "from .a import b\n", "peft/a.py": "from accelerate.utils import clear_device_cache\n"}
PINNING = {
    "transformers/dependency_versions_check.py": 'pkgs_to_check_at_runtime = [\n    "huggingface-hub",\n]\n',
    "transformers/dependency_versions_table.py": 'deps = {"huggingface-hub": "huggingface-hub>=0.19.3,<1.0"}\n',
}


@pytest.fixture
def env(tmp_path, monkeypatch):
    return isolated_venv(tmp_path, monkeypatch)


def test_this_stack_is_healthy_on_a_cpu_and_no_other_variable_is_shown(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SOME_SERVICE_KEY", "not-for-reports")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for format in ("text", "markdown", "json"):
        result = doctor("check", "-v", "--format", format)
        assert result.exit_code == 0
        assert "not-for-reports" not in result.output
    facts = json.loads(result.stdout)["facts"]["environment"]["installation"]
    assert ["peft", "transformers"] in facts["imports"]["followed"]


@pytest.mark.parametrize(
    ("utils", "expected"), [("", {"accelerate-skew": "error"}), ("def clear_device_cache(): ...", {})]
)
def test_skew_is_found_in_releases_that_no_table_knows(env, utils, expected):
    install(env.site, "peft", "0.13.2", NEW_PEFT)
    install(env.site, "accelerate", "0.99.0", {"accelerate/utils.py": utils})
    assert env.severities() == expected


def test_patched_source_outweighs_a_known_range(env):
    install(env.site, "peft", "0.14.0")
    assert env.severities() == {"peft-transformers-skew": "error"}
    install(env.site, "peft", "0.14.0", {"peft/__init__.py": "import transformers\n"})
    assert env.severities() == {}


@pytest.mark.parametrize(
    "source",
    [
        "try:\n    from transformers import Gone\nexcept ImportError:\n    pass\n",
        '"""Use:\nfrom transformers import Gone\n"""\n',
        "def later():\n    from transformers import Gone\n",
        "if TYPE_CHECKING:\n    from transformers import Gone\n",
        "if is_bnb_available():\n    import bitsandbytes\n",
    ],
)
def test_imports_that_do_not_run(env, source):
    install(env.site, "peft", "0.9.0", {"peft/__init__.py": source})
    assert env.severities() == {}


def test_an_import_that_only_trainer_makes_is_a_warning(env):
    trainer = {"transformers/trainer.py": "if is_accelerate_available():\n    from accelerate import Gone\n"}
    install(env.site, "transformers", "4.38.2", trainer)
    assert env.severities() == {}
    install(env.site, "accelerate", "0.28.0")
    assert env.severities() == {"accelerate-skew": "warning"}


def test_pkg_resources(env):
    install(env.site, "accelerate", "0.28.0", {"accelerate/__init__.py": "import pkg_resources\n"})
    assert env.severities() == {"pkg-resources-missing": "error"}
    install(env.site, "setuptools", "69.0.0", {"pkg_resources/__init__.py": ""})
    assert env.severities() == {}


@pytest.mark.parametrize(
    ("hub", "files", "severity"), [("1.0.1", PINNING, "error"), ("1.0.1", None, "warning"), ("0.36.2", PINNING, None)]
)
def test_pins(env, hub, files, severity):
    requires = ["huggingface-hub (<1.0,>=0.19.3)", 'dataclasses; python_version < "3.7"', 'ray>=2; extra == "ray"']
    install(env.site, "transformers", "4.38.2", files, requires)
    install(env.site, "huggingface_hub", hub)
    assert env.severities() == ({"dependency-pin-violated": severity} if severity else {})


@pytest.mark.parametrize(("file", "whole"), [("_sentencepiece.so", ELF), ("_sentencepiece.pyd", PE)], ids=["elf", "pe"])
def test_a_cut_library_is_damaged_and_a_stripped_one_is_not(env, file, whole):
    install(env.site, "sentencepiece", "0.2.0", {f"sentencepiece/{file}": whole + b"symbols"})
    for left, expected in (
        (SIZE, {}),
        (SIZE - 1, {"package-files-damaged": "error"}),
        (0, {"package-files-damaged": "error"}),
    ):
        (env.site / "sentencepiece" / file).write_bytes(whole[:left])
        assert env.severities() == expected


@pytest.mark.parametrize(
    ("cuda", "lost", "named"),
    [("12.1", "libcudnn.so.8", True), ("12.1", "libcudnn_adv.so.8", False), ("11.8", "libcudnn.so.8", False)],
)
def test_cuda_libraries_that_torch_loads(env, cuda, lost, named):
    install(env.site, "torch", "2.1.2", {"torch/version.py": f"__version__ = '2.1.2'\ncuda = '{cuda}'\n"})
    install(env.site, "nvidia_cudnn_cu12", "8.9.2.26", {f"nvidia/cudnn/lib/{lost}": ELF})
    (env.site / "nvidia/cudnn/lib" / lost).unlink()
    assert ("package-files-damaged" in env.findings()) == named


def test_a_package_that_lost_its_code_is_not_called_uninstalled(env):
    (env.site / "transformers/__init__.py").unlink()
    assert env.severities() == {"package-files-damaged": "error"}


def test_a_package_of_another_python(env):
    install(
        env.site,
        "numpy",
        "1.26.4",
        {"numpy/core/_multiarray_umath.cpython-37m-x.so": ELF, "numpy/a.cpython-38-x.so": ELF},
    )
    assert env.severities() == {"package-built-for-another-python": "error"}


@pytest.mark.parametrize(
    ("file", "text", "severity"),
    [
        ("transformers.py", "", "error"),
        ("transformers/__init__.py", "", "error"),
        ("transformers/__init__.py", "__version__ = '4.38.2'", "warning"),
        ("transformers/notes.txt", "", None),
        ("peft.py", "", None),  # it hides nothing
        ("utils.py", "", None),
    ],
)
def test_local_files(env, tmp_path, file, text, severity):
    (tmp_path / "work" / file).parent.mkdir(exist_ok=True)
    (tmp_path / "work" / file).write_text(text)
    assert env.severities().get("package-shadowed") == severity


@pytest.mark.parametrize(
    ("file", "severity"),
    [
        ("lesser.py", "error"),
        ("random.py", "error"),  # which only that one imports
        ("jinja2.py", "error"),
        ("csv.py", "warning"),
        ("declared.py", "warning"),
        ("unrelated.py", None),
        ("turtle.py", None),
    ],
)
def test_a_local_file_with_the_name_of_a_dependency(env, tmp_path, file, severity):
    code = "import csv\nfrom lesser import a\nif is_jinja_available():\n    from jinja2.ext import b\n"
    install(env.site, "transformers", "4.38.2", {"transformers/__init__.py": code}, ["declared"])
    install(env.site, "lesser", "1", {"lesser/__init__.py": "import random\na = random.Random()\n"})
    for name in ("jinja2", "declared", "unrelated"):
        install(env.site, name, "1")
    (tmp_path / "work" / file).touch()
    assert env.severities().get("package-shadowed") == severity


OPTIONAL = "try:\n    from kernels import Layer\n    LAYERS = {'a': Layer(name='a')}\nexcept ImportError:\n    pass\n"
REFUSES = "        if version is None:\n            raise ValueError\n"


@pytest.mark.parametrize(
    ("version", "source", "severity"),
    [
        ("0.19", f"class Layer:\n    def __init__(self, name, version=None):\n{REFUSES}", "error"),
        ("0.19", "def Layer(label): ...\n", "error"),
        ("0.19", "def Layer(name, version=None): ...\n", "info"),
        ("0.19", "", "info"),  # the import is in a `try`
        ("0.12", "def Layer(name): ...\n", None),
    ],
)
def test_an_optional_package_outside_its_range(env, version, source, severity):
    install(env.site, "transformers", "4.38.2", {"transformers/__init__.py": OPTIONAL}, ['kernels<0.13; extra == "k"'])
    install(env.site, "kernels", version, {"kernels/__init__.py": source})
    assert env.severities().get("dependency-pin-violated") == severity


@pytest.mark.parametrize(("code", "severity"), [("import httpx\n", "error"), ("", "warning")])
def test_an_absent_requirement_is_an_error_if_it_is_imported(env, code, severity):
    install(env.site, "transformers", "4.38.2", {"transformers/__init__.py": code}, ["httpx"])
    assert env.severities()["library-missing"] == severity


def test_a_script_sees_its_own_folder(env, tmp_path):
    (tmp_path / "train.py").write_text("import transformers\n")
    (tmp_path / "work/torch.py").touch()
    assert "package-shadowed" not in env.findings(tmp_path / "train.py")
    (tmp_path / "torch.py").touch()
    assert str(tmp_path / "torch.py") in env.findings(tmp_path / "train.py")["package-shadowed"]["evidence"][0]


def test_pythonpath_wins_and_no_install_is_advised_behind_it(env, tmp_path, monkeypatch):
    install(env.site, "numpy", "1.26.4")
    install(tmp_path / "overlay", "numpy", "2.2.6")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "overlay"))
    assert env.severities() == {"numpy2-abi": "error", "package-duplicated": "info"}
    assert "numpy==" not in env.findings()["numpy2-abi"]["remedy"]


def test_of_two_metadata_folders_the_code_decides(env):
    install(env.site, "numpy", "2.2.6")
    install(env.site, "numpy", "1.26.4", {"numpy/version.py": "__version__ = '1.26.4'\n"})
    assert env.severities() == {"package-duplicated": "warning"}


@pytest.mark.parametrize(("model_type", "severity"), [("glm4", "error"), ("homemade", "warning"), ("gpt2", None)])
def test_model_types(env, tmp_path, model_type, severity):
    install(
        env.site,
        "transformers",
        "4.38.2",
        {"transformers/models/auto/configuration_auto.py": '[("gpt2", "GPT2Config")]'},
    )
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert env.severities(tmp_path).get("model-type-unknown") == severity


def test_model_types_of_the_real_transformers():
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    from glm_doctor.probes.environment.packages import model_types

    assert CONFIG_MAPPING_NAMES.keys() <= model_types(Installed(tuple(sys.path)))


def test_cpm_kernels_search_on_windows(tmp_path, monkeypatch):
    install(tmp_path, "cpm_kernels", "1.0.11")
    for file in (
        "physx/cudart64_65.dll",
        "cuda/cudart64_12.dll",
        "cuda/cublasLt64_12.dll",
        "cuda/nvrtc64_120_0.dll",
        "a.exe",
    ):
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).touch()
    python = Interpreter("python", "3.10.1", "win32", (str(tmp_path),))

    def search(*entries):
        monkeypatch.setenv("PATH", os.pathsep.join(str(tmp_path / entry) for entry in entries))
        kernels = probe_kernels(python, Installed(python.path))
        return kernels.cpm_lacks, kernels.cpm_trips_on

    assert search("physx", "cuda") == (("cudart",), None)
    assert search("cuda", "physx", "a.exe") == ((), None)
    assert search("a.exe", "cuda") == ((), str(tmp_path / "a.exe"))


def test_the_toolkit_and_flash_attn_build(tmp_path, monkeypatch):
    install(tmp_path, "deepspeed", "0.14.0", {"include/cuda.h": "#define CUDA_VERSION 12020\n"})
    install(tmp_path, "flash_attn", "2.5.8+cu122torch2.3cxx11abifalse")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    python = replace(Interpreter("python", "3.10.1", "linux", ()), path=(str(tmp_path),))
    kernels = probe_kernels(python, Installed(python.path))
    assert (kernels.toolkit, kernels.flash_attn_torch) == ("12.2", "2.3")


@pytest.mark.skipif(sys.platform != "linux", reason="ROCm's driver")
def test_amd_cards(tmp_path, monkeypatch):
    for node, target in enumerate((0, 90010, 110000)):
        (tmp_path / str(node)).mkdir()
        (tmp_path / f"{node}/properties").write_text(f"simd_count 4\ngfx_target_version {target}\n")
    monkeypatch.setattr("glm_doctor.probes.environment.hardware.AMD_NODES", tmp_path)
    monkeypatch.setattr("glm_doctor.probes.environment.hardware.WSL_GPU", tmp_path / "absent")
    assert probe_amd_gpus() == ("gfx90a", "gfx1100")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("llvmlite<0.51,>=0.50.0dev0", [("llvmlite", "<0.51,>=0.50.0dev0")]),
        ("Some.Name[fast] ( >= 1.0 )", [("some_name", ">=1.0")]),
        ("torch==2.1.2+cu118", [("torch", "==2.1.2")]),
        ("extractor; python_version >= '3'", [("extractor", "")]),
        ("old; python_version < '3'", []),
        ("ray; extra == 'ray'", []),
        ("helper @ file:///wheels/helper-1.0-py3-none-any.whl", []),
        ("helper===anything", []),
        ("--index-url=x", []),
    ],
)
def test_requirements_are_read_and_urls_refused(tmp_path, line, expected):
    install(tmp_path, "lib", "1.0", requires=[line, "last"])
    found = requirements(this_interpreter(), Installed((str(tmp_path),)), "lib")
    assert [*found] == [*expected, ("last", "")]


def test_a_packages_own_module_hides_nothing(env, tmp_path):
    install(env.site, "transformers", "4.38.2", {"transformers/__init__.py": "from logging import INFO\n"})
    install(tmp_path, "own", "1", {"own/logging.py": "import transformers\n"})
    assert "package-shadowed" not in env.findings(tmp_path / "own")
    assert "package-shadowed" in env.findings(tmp_path / "own/logging.py")
