"""Version rules on facts, and the one plan that repairs them."""

import shlex
from dataclasses import replace

import pytest

from glm_doctor.diagnose import diagnose
from glm_doctor.facts import Facts
from glm_doctor.facts.environment import Nvidia, TorchBuild
from glm_doctor.facts.packages import BrokenImport, Imports, Installation, Unmet
from glm_doctor.facts.target import Target
from glm_doctor.knowledge.rules import RULES
from glm_doctor.packages.plan import plan_packages
from glm_doctor.shell import shell_command
from glm_doctor.signatures import SIGNATURES
from glm_doctor_fixes.repair import Defect
from support.machines import CPU_BUILD, CU121, card, machine
from support.models import lay_out
from support.targets import probe_target

NAMES = (
    "torch",
    "transformers",
    "accelerate",
    "peft",
    "bitsandbytes",
    "tokenizers",
    "huggingface_hub",
    "numpy",
    "setuptools",
)
EARLY_2024 = dict(zip(NAMES, ["2.1.2", "4.38.2", "0.28.0", "0.9.0", "0.42.0", "0.15.2", "0.36.2", "1.26.4", "65.5.0"]))
LATE_2025 = dict(zip(NAMES, ["2.8.0", "4.57.6", "1.11.0", "0.17.1", "0.49.2", "0.22.2", "0.36.2", "2.4.6", "84.2.1"]))
MODEL = Target("model", "model", "/model")


def stack(base, python="3.11.7", installation=None, **changes):
    packages = {
        name: changes.pop(name) for name in list(changes) if not isinstance(changes[name], (Nvidia, TorchBuild))
    }
    environment = machine({**base, **packages}, **changes)
    return replace(
        environment, python=replace(environment.python, version=python), installation=installation or Installation()
    )


def findings(environment, *targets):
    return diagnose(Facts(environment, targets), "en").findings


def ids(environment, *targets):
    return {finding.id: finding.severity for finding in findings(environment, *targets)}


def plan(environment, *targets, unsafe=False):
    return plan_packages(Facts(environment, targets), findings(environment, *targets), unsafe)


def test_every_rule_has_a_signature():
    assert {rule.id for rule in RULES} <= SIGNATURES.keys()


@pytest.mark.parametrize(
    ("id", "base", "bad", "near_miss", "moves"),
    [
        ("accelerate-skew", EARLY_2024, {"peft": "0.17.1"}, {"peft": "0.13.2"}, {"peft": "0.13.2"}),
        ("accelerate-skew", EARLY_2024, {"accelerate": "1.0.1"}, {"accelerate": "0.34.2"}, {"accelerate": "0.34.2"}),
        ("accelerate-skew", EARLY_2024, {"accelerate": "0.25.0"}, {"accelerate": "0.26.1"}, {"accelerate": "0.28.0"}),
        ("accelerate-skew", LATE_2025, {"accelerate": "1.2.1"}, {"accelerate": "1.3.0"}, {"accelerate": "1.11.0"}),
        ("peft-transformers-skew", EARLY_2024, {"peft": "0.14.0"}, {}, {"peft": "0.13.2"}),
        (
            "peft-bnb-skew",
            EARLY_2024,
            {"bitsandbytes": "0.45.5"},
            {"bitsandbytes": "0.44.1"},
            {"bitsandbytes": "0.44.1"},
        ),
        ("numpy2-abi", EARLY_2024, {"numpy": "2.2.6"}, {"numpy": "2.2.6", "torch": "2.3.1"}, {"numpy": "1.26.4"}),
        ("torchao-skew", LATE_2025, {"torchao": "0.18.0"}, {"torchao": "0.17.0"}, {"torchao": "0.17.0"}),
        (
            "bnb-triton-ops",
            LATE_2025,
            {"bitsandbytes": "0.45.0", "triton": "3.4.0"},
            {"bitsandbytes": "0.45.1", "triton": "3.4.0"},
            {"bitsandbytes": "0.48.2"},
        ),
        (
            "torch-too-old",
            {**LATE_2025, "numpy": "1.26.4", "bitsandbytes": None},
            {"torch": "2.1.2"},
            {"torch": "2.2.2"},
            {"transformers": "4.51.3", "tokenizers": "0.21.4"},
        ),
        (
            "quantized-model-moved",
            {**EARLY_2024, "transformers": "4.44.2", "tokenizers": "0.19.1", "bitsandbytes": "0.43.3"},
            {"accelerate": "1.2.1"},
            {"accelerate": "1.1.1"},
            {"accelerate": "1.1.1"},
        ),
    ],
)
def test_a_bad_pair_its_near_miss_and_its_plan(id, base, bad, near_miss, moves):
    assert id in ids(stack(base, **bad))
    assert id not in ids(stack(base, **near_miss))
    assert plan(stack(base, **bad)).moves == moves
    assert ids(stack(base, **{**bad, **moves})) == {}


def test_one_plan_for_several_faults():
    unmet = Installation(unmet=(Unmet("transformers", "huggingface_hub", "<1.0,>=0.19.3", "1.0.1", True),))
    environment = stack(EARLY_2024, installation=unmet, peft="0.17.1", numpy="2.2.6", huggingface_hub="1.0.1")
    assert plan(environment).moves == {"peft": "0.13.2", "huggingface_hub": "0.36.2", "numpy": "1.26.4"}


def test_a_release_beyond_the_table_goes_back_into_it():
    broken = Installation(Imports((BrokenImport("peft", "peft.config", "accelerate.utils", "gone"),)))
    assert plan(stack(LATE_2025, installation=broken, accelerate="9.0.0")).moves == {"accelerate": "1.16.0"}


def test_a_new_model_takes_transformers_up_with_what_it_needs():
    environment = stack(LATE_2025, installation=Installation(model_types={"glm4_moe_lite": False}))
    moves = plan(environment, replace(MODEL, model_type="glm4_moe_lite")).moves
    assert (moves.keys(), moves["transformers"]) == ({"transformers", "peft", "huggingface_hub"}, "5.0.0")


def test_torch_moves_only_when_unsafe_and_only_when_it_must():
    target = replace(MODEL, model_type="glm4v_moe")
    environment = stack(EARLY_2024, installation=Installation(model_types={"glm4v_moe": False}))
    assert not plan(environment, target)
    bold = plan(environment, target, unsafe=True)
    assert (bold.unsafe, "torch" in bold.moves) == (True, True)
    assert not plan(replace(environment, nvidia=card(driver="470.82")), target, unsafe=True)
    assert plan(stack(EARLY_2024, numpy="2.2.6"), unsafe=True).moves == {"numpy": "1.26.4"}


def test_model_code_is_repaired_and_no_package_goes_back_for_it(tmp_path):
    target = probe_target(str(lay_out("glm2", tmp_path / "model")))
    assert ids(stack(LATE_2025), target)["tokenizer-init-order"] == "error"
    assert not plan(stack(LATE_2025), target, unsafe=True)


def test_transformers_is_not_taken_past_what_the_models_code_can_take(monkeypatch):
    skewed = {
        "transformers": "4.42.4",
        "tokenizers": "0.19.1",
        "accelerate": "0.32.1",
        "peft": "0.14.0",
        "bitsandbytes": "0.45.5",
    }
    monkeypatch.setitem(SIGNATURES, "made-up", replace(SIGNATURES["extract-past-api-drift"], affects=">=4.43"))
    defect = Defect("made-up", "modeling.py", 1, "code")
    assert plan(stack(EARLY_2024, **skewed)).moves.keys() == {"transformers"}
    for target in (replace(MODEL, defects=(defect,)), replace(MODEL, unrecognised=("modeling.py",))):
        assert plan(stack(EARLY_2024, **skewed), target).moves == {"peft": "0.13.2", "bitsandbytes": "0.44.1"}


def test_bitsandbytes_moves_to_a_release_with_the_binary():
    environment = stack(LATE_2025, bitsandbytes="0.47.0", nvidia=card(driver="580.65"))
    environment = replace(environment, torch=replace(CU121, cuda="13.0"))
    assert plan(environment).moves == {"bitsandbytes": "0.48.2"}


def test_a_range_is_quoted(monkeypatch):
    environment = stack(
        EARLY_2024, installation=Installation(unmet=(Unmet("transformers", "tqdm", ">=4.27", None, True),))
    )
    (command,) = plan(environment).commands(environment.python)
    words = shlex.shlex(shell_command(command), posix=True, punctuation_chars=True)
    assert list(words)[-1] == "tqdm>=4.27"
    with monkeypatch.context() as patch:
        patch.setattr("os.name", "nt")
        windows = shell_command(command)
    assert windows.endswith(' "tqdm>=4.27"')


def test_no_name_from_a_models_code_is_installed():
    target = replace(MODEL, imports=("einops", "stranger"))
    environment = stack(LATE_2025, installation=Installation(absent_modules=target.imports))
    assert [install.name for install in plan(environment, target).installs] == ["einops"]


def with_kernels(environment, **changes):
    return replace(environment, kernels=replace(environment.kernels, **changes))


def on(platform, environment, machine=""):
    return replace(environment, python=replace(environment.python, platform=platform, machine=machine))


FOUR_BITS = replace(MODEL, bitsandbytes_bits=4)
INT4 = replace(MODEL, quantization_bit=4, defects=(Defect("cpm-kernels-not-loaded", "q.py", 1, "", repair="r"),))
ON_GPU = {"nvidia": card(), "cpm_kernels": "1.0.11", "deepspeed": "0.14.0", "flash_attn": "2.5.8"}
GPU = stack(EARLY_2024, **ON_GPU)
ROCM = replace(stack(LATE_2025), torch=TorchBuild("2.8.0+rocm6.4", None, "6.4", None))
VISION = replace(stack(LATE_2025, torchvision="0.23.0"), torch=CPU_BUILD)


@pytest.mark.parametrize(
    ("id", "target", "bad", "near_miss"),
    [
        ("torch-cannot-use-gpu", FOUR_BITS, stack(EARLY_2024), stack(LATE_2025)),
        ("torch-cannot-use-gpu", FOUR_BITS, stack(EARLY_2024), GPU),
        ("torch-cannot-use-gpu", MODEL, replace(ROCM, amd_gpus=()), replace(ROCM, amd_gpus=("gfx1100",))),
        (
            "torch-cannot-use-gpu",
            MODEL,
            replace(GPU, nvidia=card(visible="1")),
            replace(GPU, nvidia=card(visible="0,1")),
        ),
        (
            "torch-cannot-use-gpu",
            MODEL,
            replace(GPU, nvidia=card(driver="520.61")),
            replace(GPU, nvidia=card(driver="525.60")),
        ),
        ("gpu-arch-not-in-torch-build", MODEL, replace(GPU, nvidia=card((12, 0))), replace(GPU, nvidia=card((8, 9)))),
        ("bnb-reported-unavailable", FOUR_BITS, stack(LATE_2025, bitsandbytes=None), stack(LATE_2025)),
        ("bnb-int8-cublaslt", MODEL, replace(GPU, nvidia=card((9, 0))), GPU),
        ("flash-attn-unusable", MODEL, replace(GPU, nvidia=card((7, 5))), GPU),
        (
            "flash-attn-unusable",
            MODEL,
            with_kernels(GPU, flash_attn_torch="2.3"),
            with_kernels(GPU, flash_attn_torch="2.1"),
        ),
        ("deepspeed-toolkit-mismatch", MODEL, with_kernels(GPU, toolkit="11.8"), with_kernels(GPU, toolkit="12.4")),
        (
            "torchvision-mismatch",
            MODEL,
            with_kernels(VISION, torchvision_build="0.23.0+cu128"),
            with_kernels(VISION, torchvision_build="0.23.0+cpu"),
        ),
        ("torch-load-weights-only", MODEL, stack(EARLY_2024, torch="2.6.0"), stack(EARLY_2024, torch="2.5.1")),
        (
            "protobuf-descriptors",
            replace(MODEL, imports=("icetk",)),
            stack(EARLY_2024, icetk="0.0.7", protobuf="4.25.1"),
            stack(EARLY_2024, icetk="0.0.7", protobuf="3.20.3"),
        ),
        (
            "mps-half-precision-abort",
            replace(MODEL, dtype="float16"),
            on("darwin", machine(), "arm64"),
            on("darwin", stack(EARLY_2024), "arm64"),
        ),
        ("cpm-kernels-on-macos", INT4, on("darwin", GPU), GPU),
        ("cpm-kernels-cuda-library-not-found", INT4, with_kernels(GPU, cpm_lacks=("cudart",)), GPU),
        ("cpm-kernels-windows-path-entry", INT4, with_kernels(GPU, cpm_trips_on="C:\\a.exe"), GPU),
    ],
)
def test_machines(id, target, bad, near_miss):
    assert id in ids(bad, target)
    assert id not in ids(near_miss, target)


def test_a_torchvision_of_another_build_is_removed():
    assert plan(with_kernels(VISION, torchvision_build="0.23.0+cu128")).moves == {"torchvision": None}


def test_the_gate_on_pickles_is_met_by_torch_and_never_dodged(tmp_path):
    target = probe_target(str(lay_out("glm2", tmp_path / "model")))
    environment = stack(LATE_2025, torch="2.5.1")
    assert ids(environment, target)["torch-load-cve-gate"] == "error"
    assert not plan(environment, target)
    assert plan(environment, target, unsafe=True).moves == {"torch": "2.6.0"}
