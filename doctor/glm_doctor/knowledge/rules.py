"""Releases that fail together although their declared requirements allow it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from glm_doctor_fixes.libraries import is_among

from ..facts.environment import Environment
from ..findings import Severity

# From each release of transformers on, the oldest neighbour that it does not treat as absent.
FLOORS = {
    "torch": {"4.52": "2.1", "5.0": "2.2", "5.1": "2.4", "5.15": "2.5", "5.20": "2.6"},
    "accelerate": {"4.36": "0.21", "4.45": "0.26", "5.0": "1.1"},
    "bitsandbytes": {"5.0": "0.46.1"},
    "peft": {
        "4.33": "0.5",
        "5.0": "0.18",
        "5.6": "0.18.2",
        "5.12": "0.19",
        "5.13": "0.19.1",
        "5.18": "0.20",
        "5.24": "0.22",
    },
}
SUMS_GRADIENTS = ">=4.46,<4.48.1"  # the transformers whose Trainer does not average for some built-in models
IMPORTS_TORCHAO: dict[str, Severity] = {">=4.51,<5": "error", "<4.51|>=5": "warning"}  # always, or for some jobs
# What only some jobs use, and the words by which a script shows that it does.
FEATURES = {
    "peft": ("peft", "Trainer", "trl"),
    "bitsandbytes": ("bitsandbytes", "BitsAndBytes", "load_in_", "peft"),
    "accelerate": ("accelerate", "device_map", "peft", "Trainer", "trl"),
    "numpy": ("numpy", "Trainer", "datasets"),
}


@dataclass(frozen=True)
class Rule:
    """No plan brings these releases together. It parts them if a finding of this id stands."""

    id: str
    releases: Mapping[str, str]  # it holds if each package is at one of these
    symptom: str
    severity: Severity | None = None  # None if another test, which knows the target, reports it
    feature: str | None = None  # one of FEATURES, if nothing else fails
    shows_in_imports: bool = False  # of the first package; the installed source then has the last word
    only_if: Callable[[Environment], bool] | None = None
    is_tolerable: bool = False  # a plan avoids it where that takes no more moves, and makes no move for it

    def holds(self, versions: Mapping[str, str | None]) -> bool:
        return all(is_among(versions.get(name), releases) for name, releases in self.releases.items())


def _import(id: str, name: str, severity: Severity = "error", **releases: str) -> Rule:
    feature = "peft" if next(iter(releases)) == "peft" else None
    return Rule(id, releases, f"cannot import '{name}'", severity, feature, shows_in_imports=True)


def _floors(id: str, library: str, symptom: str, severity: Severity | None) -> list[Rule]:
    starts = list(FLOORS[library])
    spans = [f">={start},<{end}" for start, end in zip(starts, starts[1:])] + [f">={starts[-1]}"]
    return [
        Rule(id, {"transformers": span, library: f"<{floor}"}, symptom.format(floor), severity)
        for span, floor in zip(spans, FLOORS[library].values())
    ]


def _trainer(symptom: str, **releases: str) -> Rule:
    return Rule("accelerate-skew", releases, f"Trainer: {symptom}", "warning")


def _torchao(symptom: str, **releases: str) -> Rule:
    return Rule("torchao-skew", releases, f"LoRA: {symptom}", "error", "peft")


def _old_torch(symptom: str, severity: Severity = "error", **releases: str) -> Rule:
    return Rule("torch-too-old", releases, symptom, severity)


SAFE_TORCH_LOAD = "2.6"  # the first torch in which `weights_only` cannot be got round
TORCH_LOAD_GATE = Rule(
    "torch-load-cve-gate", {"transformers": ">=4.52", "torch": f"<{SAFE_TORCH_LOAD}"}, ".bin weights", is_tolerable=True
)
RULES = (
    _import("accelerate-skew", "clear_device_cache", peft=">=0.15", accelerate="<0.32"),
    _import("accelerate-skew", "is_npu_available", peft=">=0.5,<0.15", accelerate="<0.21"),
    _import("accelerate-skew", "split_torch_state_dict_into_shards", accelerate=">=0.32", huggingface_hub="<0.21"),
    _import("accelerate-skew", "is_mlu_available", "warning", transformers=">=4.43,<4.45", accelerate=">=0.21,<0.29"),
    *_floors("accelerate-skew", "accelerate", "Trainer, device_map: requires accelerate>={}", "warning"),
    Rule(
        "accelerate-skew",
        {"transformers": ">=4.31,<4.36", "accelerate": "<0.20.3"},
        "accelerate>=0.20.3 is required",
        "error",
    ),
    _trainer("unexpected keyword argument 'dispatch_batches'", transformers=">=4.32,<4.40", accelerate=">=1"),
    _trainer("unexpected keyword argument 'use_seedable_sampler'", transformers=">=4.38,<4.45", accelerate="<0.26"),
    _trainer("'AdamW' object has no attribute 'train'", transformers=">=4.45", accelerate=">=0.30,<0.34"),
    _trainer("unexpected keyword argument 'keep_torch_compile'", transformers=">=4.52", accelerate="<1.3"),
    _import("peft-transformers-skew", "EncoderDecoderCache", peft=">=0.14", transformers="<4.43"),
    _import("peft-transformers-skew", "HybridCache", peft=">=0.16,<0.18", transformers="==4.43.*|>=5"),
    _import("peft-transformers-skew", "transformers.modeling_layers", peft="==0.18.0", transformers="<4.52"),
    _import("peft-transformers-skew", "PeftMixedModel", "warning", transformers=">=5,<5.4", peft="<0.7"),
    *_floors("peft-transformers-skew", "peft", "load_adapter: requires peft>={}", None),
    _import("library-skew", "file_exists", peft=">=0.7,<0.13", huggingface_hub="<0.17"),
    _import("library-skew", "HFValidationError", peft="==0.13.*", huggingface_hub="<0.23"),
    Rule(
        "peft-bnb-skew",
        {"peft": "<0.14", "bitsandbytes": ">=0.45"},
        "8-bit LoRA: 'MatmulLtState' object has no attribute 'memory_efficient_backward'",
        "warning",
    ),
    _torchao("incompatible version of torchao", peft=">=0.19,<0.22", torchao="<0.16"),
    _torchao("incompatible version of torchao", peft=">=0.14,<0.19", torchao="<0.4"),
    _torchao("cannot import 'LinearActivationQuantizedTensor'", peft=">=0.14,<0.19", torchao=">=0.18"),
    *(
        Rule(
            "torchao-skew",
            {"torchao": ">=0.13", "torch": "<2.6", "transformers": span},
            "import torchao fails",
            severity,
        )
        for span, severity in IMPORTS_TORCHAO.items()
    ),
    *_floors("torch-too-old", "torch", "Disabling PyTorch because PyTorch >= {} is required", "error"),
    _old_torch("module 'torch' has no attribute 'compiler'", transformers=">=4.50,<4.52", torch="<2.1"),
    _old_torch("no attribute 'register_pytree_node'", transformers=">=4.56,<5", torch="==2.1.*"),
    _old_torch("save_pretrained: cannot import 'DTensor'", "warning", transformers="==4.52.*", torch=">=2.1,<2.5"),
    Rule(
        "bnb-triton-ops",
        {"bitsandbytes": "<0.45.1", "triton": ">=3.2"},
        "No module named 'triton.ops'",
        "error",
        "bitsandbytes",
    ),
    # A move of torch takes Triton along.
    Rule(
        "bnb-triton-ops",
        {"bitsandbytes": "<0.45.1", "torch": ">=2.6"},
        "",
        only_if=lambda machine: machine.has("triton"),
    ),
    Rule("numpy2-abi", {"torch": "<2.3", "numpy": ">=2"}, "Numpy is not available", "error", "numpy"),
    Rule(
        "pkg-resources-missing", {"accelerate": "<0.21", "setuptools": ">=82|absent"}, "No module named 'pkg_resources'"
    ),
    *_floors("bnb-reported-unavailable", "bitsandbytes", "4-bit, 8-bit: requires bitsandbytes>={}", "warning"),
    Rule(
        "bnb-int8-cublaslt",
        {"bitsandbytes": "<0.45"},
        "8-bit on compute capability 9.0: cublasLt ran into an error",
        "warning",
        only_if=lambda machine: any(capability >= (9, 0) for capability in machine.capabilities),
    ),
    Rule(
        "protobuf-descriptors", {"icetk": "", "protobuf": ">=4"}, "import icetk: Descriptors cannot be created directly"
    ),
    Rule(
        "quantized-model-moved",
        {"transformers": "<4.45", "accelerate": ">=1.2", "bitsandbytes": ">=0.43.2"},
        "4-bit: `.to` is not supported",
    ),
    Rule(
        "torch-load-weights-only",
        {"transformers": "<4.47", "torch": ">=2.6"},
        "resume_from_checkpoint: Weights only load failed",
        "warning",
        is_tolerable=True,
    ),
    TORCH_LOAD_GATE,
    Rule(
        "params4bit-rewrapped",
        {"transformers": ">=5", "accelerate": "<1.13", "bitsandbytes": "<0.50"},
        "4-bit with offload: unexpected keyword argument '_is_hf_initialized'",
        "info",
        is_tolerable=True,
    ),
    Rule("integer-tensor-requires-grad", {"accelerate": "<0.27"}, "", is_tolerable=True),
    Rule("integer-tensor-requires-grad", {"transformers": ">=4.43,<4.50", "torch": "==2.1.*"}, "", is_tolerable=True),
)


def rules_for(environment: Environment) -> list[Rule]:
    return [rule for rule in RULES if rule.only_if is None or rule.only_if(environment)]


def broken_rules(environment: Environment, id: str) -> list[Rule]:
    return [rule for rule in rules_for(environment) if rule.id == id and rule.holds(environment.packages)]
