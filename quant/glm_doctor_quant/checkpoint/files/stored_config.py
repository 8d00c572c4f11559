"""Store a config so that a transformers which would load the model wrongly cannot load it at all.

transformers only warns of a quantizer that it does not know, and passes over settings that it does not know. But every
release, for every architecture, calls `int` on the keys of `id2label` as it builds a config. So a key that is a
sentence stops the load before any weight is read, and the error shows the sentence. We call such a key a lock.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ...common.families import NATIVE_TYPES
from .quantized_config import FORMAT, is_ours
from .settings import read_settings, setting

IMPORT_LOCK = "import glm_doctor_quant before loading this model"
RELEASE_LOCK = "this model needs transformers 4.48 or later, because earlier releases ignore its rope_scaling"
LATER_CONFIG = "config.4.48.0.json"  # transformers reads it in place of config.json from that release on
# Format 1 had no lock, but put this after the name of the activation, if the config had one of these.
ACTIVATION_MARK = f" ({IMPORT_LOCK})"
ACTIVATIONS = ("hidden_act", "hidden_activation", "activation_function")


def read_config(folder: Path) -> dict[str, Any]:
    """A model's config, without its locks."""
    path = folder / "config.json"
    config = read_settings(path)
    if setting(config, "configuration_files", list, path) == [LATER_CONFIG]:
        config = read_settings(folder / LATER_CONFIG) or config
        config.pop("configuration_files", None)
    return unlocked(config, IMPORT_LOCK, RELEASE_LOCK)


def config_files(config: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The files that hold `config`, with config.json last."""
    config = locked_if_quantized(config)
    if not has_scaled_positions(config):
        return {"config.json": config}
    earlier = config | {"id2label": with_lock(config, RELEASE_LOCK), "configuration_files": [LATER_CONFIG]}
    return {LATER_CONFIG: config, "config.json": earlier}


def has_scaled_positions(config: dict[str, Any]) -> bool:
    """Whether it is a native GLM that divides its positions, as ChatGLM2-6B-32K does."""
    scaling = config.get("rope_scaling")
    is_native = config.get("model_type") in NATIVE_TYPES
    return is_native and isinstance(scaling, dict) and scaling.get("rope_type") == "linear"


def with_lock(config: dict[str, Any], lock: str) -> dict[str, Any]:
    """The config's `id2label`, with the lock."""
    labels = config.get("id2label")
    return {lock: "", **labels} if isinstance(labels, dict) else {lock: ""}


def locked_if_quantized(config: dict[str, Any]) -> dict[str, Any]:
    if not is_ours(config):
        return config
    settings = config["quantization_config"] | {"format": FORMAT}
    config = config | {"quantization_config": settings, "id2label": with_lock(config, IMPORT_LOCK)}
    if isinstance(config.get("text_config"), dict):  # a text model's class reads only this part
        config["text_config"] = locked_if_quantized(config["text_config"] | {"quantization_config": settings})
    return config


def unlocked(config: dict[str, Any], *locks: str) -> dict[str, Any]:
    config = dict(config)
    labels = config.get("id2label")
    if isinstance(labels, dict) and labels.keys() & locks:
        config["id2label"] = {key: label for key, label in labels.items() if key not in locks}
        if not config["id2label"]:
            del config["id2label"]
    for key in ACTIVATIONS:
        if isinstance(config.get(key), str):
            config[key] = config[key].removesuffix(ACTIVATION_MARK)
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = unlocked(config["text_config"], *locks)
        if is_ours(config) and is_ours(config["text_config"]):
            del config["text_config"]["quantization_config"]
    return config


def loads_codes_as_weights(config: dict[str, Any]) -> bool:
    """Whether nothing stops a transformers that lacks our quantizer. int4 codes do not fit a layer, and so stop it."""
    if not is_ours(config) or config["quantization_config"].get("bits") != 8:
        return False
    labels = config.get("id2label")
    inner = config.get("text_config")
    part = inner if isinstance(inner, dict) else config
    # A model with two such settings, as Gemma has, may read only the one that is not marked.
    marks = [str(part[key]).endswith(ACTIVATION_MARK) for key in ACTIVATIONS if key in part]
    return not (isinstance(labels, dict) and IMPORT_LOCK in labels) and not (marks and all(marks))
