"""Hold a model's config.json against its original's.

A plain save adds the defaults, drops settings that say nothing, and spells some anew. So only those settings are
compared that change what the model computes, each in one spelling.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from glm_doctor_fixes import ROPE_NUMBERS, Setting, Severity
from glm_doctor_quant.checkpoint.reading import ROPE_BASE, read_config, rotation
from glm_doctor_quant.common.families import ALL_SIZES, FAMILIES, NATIVE_TYPES, Sizes, family_of, of_all
from glm_doctor_quant.common.text import Text

from ...facts.original import Difference
from .model_folder import ModelFolder

COMPUTES = re.compile(
    r"""
      (^|_)eps(ilon)?$ | ^hidden_act | ^activation_function$ | _bias(_linear)?$ | softcapping$ | _multiplier$
    | ^scale_ | _scalar$ | ^use_qk_norm$ | ^sliding_window$ | ^alibi$ | ^rotary_dim$ | _lora_rank$ | _head_dim$
    | experts | ^routed_scaling_factor$ | topk | ^n_group$ | ^first_k_dense_replace$ | ^moe_intermediate_size$
    """,
    re.VERBOSE,
)
OF_FAMILIES = of_all(lambda family: [*family.native_needs, *family.prompt.marker_ids], FAMILIES)
# New tokens change the vocabulary, and the positions may grow.
SIZES = [name for name in Sizes._fields if name not in ("vocabulary", "positions")]
TIED = "tie_word_embeddings"
DIFFERS = Text("{file}: {name} is {new}, and the original has {old}", "{file}：{name} 是 {new}，而原模型是 {old}")
LOST = Text("{file}: {name} is absent, and the original has {old}", "{file}：缺少 {name}，而原模型是 {old}")


def differs(file: str, name: str, new: object, old: object) -> Text:
    shown = {"new": json.dumps(new, ensure_ascii=False)[:120], "old": json.dumps(old, ensure_ascii=False)[:120]}
    return (LOST if new is None else DIFFERS).format(file=file, name=name, **shown)


class Config:
    """That of the language model, which a model for images keeps in `text_config`."""

    def __init__(self, folder: ModelFolder) -> None:
        self.folder = folder
        whole = read_config(folder.directory)
        inner = whole.get("text_config")
        self.place = ("text_config",) if isinstance(inner, dict) else ()
        self.values = whole | inner if isinstance(inner, dict) else whole
        self.family = family_of(whole)

    def setting(self, name: str, value: Any) -> tuple[Setting, ...]:
        """Where config.json points to a later file, transformers reads that, so each of them gets the value."""
        later = self.folder.setting("configuration_files", list) or []
        files = [path.name for path in self.folder.directory.glob("config.*.json") if path.name in later]
        return tuple(Setting(file, (*self.place, name), value) for file in ("config.json", *files))

    def size(self, role: str) -> tuple[str, Any]:
        names = (*getattr(self.family.sizes, role), *getattr(ALL_SIZES, role))
        return next(((name, self.values[name]) for name in names if name in self.values), (names[0], None))

    @cached_property
    def code(self) -> list[bytes]:
        return [path.read_bytes() for path in self.folder.directory.glob("modeling*.py") if path.is_file()]

    def rope(self, other: Config) -> dict[str, Any]:
        """As transformers 5 spells it. A copy without code runs with the other's."""
        values = self.values
        ratio = values.get("rope_ratio", 1)
        if self.family.native_type and isinstance(ratio, (int, float)):
            meaning = rotation(ratio, self.code or other.code) or {"rope_scaling": {"rope_ratio": ratio}}
            values = self.usual_rope | meaning
        rope = {name: values.get(name) for name in ROPE_NUMBERS}
        stated = values.get("rope_scaling") or values.get("rope_parameters")  # the first replaces the second whole
        if isinstance(stated, dict):
            rope |= stated
        rope.setdefault("rope_type", rope.pop("type", None))
        return {name: value for name, value in rope.items() if value not in (None, "default")}

    @property
    def usual_rope(self) -> dict[str, Any]:
        is_glm = (self.family.native_type or self.family.model_type).startswith(NATIVE_TYPES)
        return {"rope_theta": ROPE_BASE, "partial_rotary_factor": 0.5 if is_glm else 1.0}


def config_differences(model: ModelFolder, original: ModelFolder) -> Iterator[Difference]:
    new, old = Config(model), Config(original)
    (name, positions), (_, old_positions) = new.size("positions"), old.size("positions")
    are_known = type(positions) is int and type(old_positions) is int
    yield from _rope(new, old, is_lengthened=are_known and positions > old_positions)
    for role in SIZES:
        yield from _setting(new, *new.size(role), old.size(role)[1])
    if new.family.model_type == old.family.model_type:
        for key, value in old.values.items():
            if _computes(key, old.values) and not _is_renamed(key, new.values, old.values):
                yield from _setting(new, key, new.values.get(key), value)
    else:
        for native, own in old.family.native_settings.items():
            yield from _setting(new, native, new.values.get(native), old.values.get(own))
    # A merge into the embeddings rightly parts them from the head. The other way round, the head is lost.
    if new.values.get(TIED) is True and old.values.get(TIED) is False:
        yield from _setting(new, TIED, True, False)
    if are_known and positions < old_positions:
        evidence = differs("config.json", name, positions, old_positions)
        yield Difference("config", "warning", evidence, new.setting(name, old_positions))


def _computes(key: str, config: dict[str, Any]) -> bool:
    is_idle = key == "pre_seq_len" or (key == "sliding_window" and not config.get("use_sliding_window", True))
    return bool(COMPUTES.search(key) or key in OF_FAMILIES) and not is_idle and not isinstance(config[key], dict)


def _is_renamed(key: str, new: dict[str, Any], old: dict[str, Any]) -> bool:
    """As transformers 5 saves `num_experts` as `num_local_experts`."""
    ending = f"_{key.rpartition('_')[2]}"
    return key not in new and any(name.endswith(ending) and new[name] == old[key] for name in new.keys() - old.keys())


def _setting(new: Config, name: str, value: Any, old: Any) -> Iterator[Difference]:
    """One that is absent gets the class's default, which may be the right value."""
    if old is not None and not _is_same(value, old) and (old or value is not None):
        severity: Severity = "warning" if value is None else "error"
        yield Difference("config", severity, differs("config.json", name, value, old), new.setting(name, old))


def _is_same(new: Any, old: Any) -> bool:
    return math.isclose(new, old, rel_tol=1e-6) if type(new) is type(old) is float else bool(new == old)


def _rope(new: Config, old: Config, is_lengthened: bool) -> Iterator[Difference]:
    found, wanted = new.rope(old), old.rope(new)
    if any(isinstance(value, dict) for value in found.values()) != any(isinstance(v, dict) for v in wanted.values()):
        return  # transformers 5 has settings for each kind of layer, and each model's code spells those its own way
    found = new.usual_rope | found
    # What only the copy states is its class's default, which a save writes out. But no class scales by default.
    changed = [name for name in wanted if not _is_same(found.get(name), wanted[name])]
    added = ["rope_type"] if "rope_type" in found.keys() - wanted.keys() else []
    is_comparable = "rope_ratio" not in wanted or new.family.native_type  # or else no code says what the ratio does
    if not (is_comparable and (changed or added)):
        return
    name = (changed or added)[0]
    evidence = differs("config.json", name, found.get(name), wanted.get(name, "default"))
    if new.family.native_type and (ratio := new.values.get("rope_ratio")) != old.values.get("rope_ratio"):
        evidence = differs("config.json", "rope_ratio", ratio, old.values.get("rope_ratio", 1))
    if is_lengthened:  # which is how a model is given a longer context
        yield Difference("config", "info", evidence)
    else:
        yield Difference("config", "error" if changed else "warning", evidence, _as_in(new, old))


def _as_in(new: Config, old: Config) -> tuple[Setting, ...]:
    """The original's rope settings, in the spelling of the new config."""
    if new.family.native_type:  # if the ratios are the same, then the code differs
        ratio = old.values.get("rope_ratio", 1)
        is_setting = old.family.native_type and new.values.get("rope_ratio", 1) != ratio
        return new.setting("rope_ratio", ratio) if is_setting else ()
    rope = {"rope_theta": new.rope(old).get("rope_theta", ROPE_BASE)} | old.rope(new)
    wanted: dict[str, Any] = {}
    if "rope_parameters" in new.values:
        wanted["rope_parameters"] = {"rope_type": "default"} | rope
    if "rope_parameters" not in new.values or new.values.keys() & {"rope_theta", "rope_scaling"}:
        scaling = {name: value for name, value in rope.items() if name not in ROPE_NUMBERS}
        wanted |= {"rope_theta": rope["rope_theta"], "rope_scaling": scaling or None}
    if "partial_rotary_factor" in rope:
        wanted["partial_rotary_factor"] = rope["partial_rotary_factor"]
    changed = {name: value for name, value in wanted.items() if new.values.get(name) != value}
    return tuple(setting for name, value in changed.items() for setting in new.setting(name, value))
