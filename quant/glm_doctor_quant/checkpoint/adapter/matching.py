"""Hold a LoRA adapter against its config and its base model, for both `check` and `merge`.

It goes by names and shapes, and needs no torch.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from ...common.families import ALL_SIZES, LINEAGE, NEW_MODULES, TASK_HEADS
from ...common.text import Text
from ..files.shards import ADAPTER_CONFIG
from ..files.tensors import LAYER
from .base_model import BaseModel, Shape, Stack, is_plain_decoder, size_of
from .keys import PEFT_PREFIX, LayerId, factor_names, group_keys, plain_key, split_key
from .settings import before_replication, is_quick, is_targeted, listed, other_maths, value_for

TWICE = Text("it holds two versions of {name}", "其中有两份 {name}")
NO_PLACE = Text(
    "it changes {name}, which {base} does not have. Is that its base model?",
    "它修改了 {name}，但 {base} 中没有该层。基座模型是否选对了？",
)
UNTARGETED = Text(
    "it holds {name}, which the targets in its config leave out", "其中含有 {name}，但其配置的目标层不包括该层"
)
MISSING = Text("{name} is missing", "{name} 缺失")
UNDESCRIBED = Text("{name} is not what its config describes", "{name} 与其配置不符")
OTHER_RANK = Text("{name} has rank {rank}, but its config says r={r}", "{name} 的秩是 {rank}，但配置中 r={r}")
MISFIT = Text(
    "{name} is {shape}, but {wanted} in {base}, so it comes from another model. Is that its base model?",
    "{name} 的形状是 {shape}，而 {base} 中是 {wanted}，说明它来自另一个模型。基座模型是否选对了？",
)
OTHER_VOCABULARY = Text(
    "{name} is for {rows} tokens, and {base} has {wanted}: call resize_token_embeddings({rows}) before loading it",
    "{name} 对应 {rows} 个 token，而 {base} 有 {wanted} 个：加载之前请调用 resize_token_embeddings({rows})",
)
OTHER_GENERATION = Text(
    "it was trained on {recorded}, but {base} is {generation}. "
    f"If that is wrong, correct base_model_name_or_path in {ADAPTER_CONFIG}",
    "它是在 {recorded} 上训练的，而 {base} 是 {generation}。"
    f"如果记录有误，请修改 {ADAPTER_CONFIG} 中的 base_model_name_or_path",
)
FEWER_LAYERS = Text(
    "it targets {name} but ends before that layer, so it was trained on a model with fewer layers",
    "它的目标包含 {name}，却没有该层的权重，说明它是在层数更少的模型上训练的",
)
NO_SHAPE = Text("the files of {base} do not give the shape of {name}", "{base} 的文件没有给出 {name} 的形状")
OTHER_SHAPES = Text("with {name}, its shapes do not follow the base's", "设置了 {name} 后，其形状不再与基座模型对应")
SLOW_PATTERN = Text("its rank_pattern is too complex to run safely", "其 rank_pattern 过于复杂，无法安全地执行")
NO_MATRICES = Text("its file holds no LoRA matrices", "其文件中没有 LoRA 矩阵")
UNTRAINED = Text(
    "its LoRA matrices multiply to zero, as before training, so it would change nothing",
    "其 LoRA 矩阵之积为零，与训练前相同，因此不会带来任何改变",
)
NO_SCALE = Text("its lora_alpha is 0, so it would change nothing", "其 lora_alpha 为 0，因此不会带来任何改变")
PARTLY_TRAINED = Text(
    "its LoRA has no effect, so only the tensors that it saved whole can change the model",
    "其 LoRA 不起作用，只有完整保存的张量可能改变模型",
)

Kind = Literal[
    "unloaded",  # peft passes over the tensor
    "untrained",
    "partly trained",  # only a warning
    "misshapen",
    "other base",
    "resized",  # it fits once the base's vocabulary is resized
    "undecided",  # the files do not say whether it fits
]


class Fault(NamedTuple):
    kind: Kind
    text: Text


class Match:
    """Where each of the adapter's tensors belongs, and what stands against that. `base` is None if it is not known.

    `merge` refuses any fault, and `check` reports it.
    """

    def __init__(
        self, config: Mapping[str, Any], shapes: Mapping[str, Shape], base: BaseModel | None, any_pattern: bool = False
    ) -> None:
        """`any_pattern` runs the config's patterns however long they may take, as peft does."""
        self.config, self.base, self.any_pattern = config, base, any_pattern
        self.faults: list[Fault] = []
        self.resized: list[Text] = []  # the adapter brings these tables whole, so they are no fault of a merge
        self.layers: dict[LayerId, str | Stack] = {}  # the base's weight that each LoRA layer changes
        self.saved: dict[str, str] = {}  # the base's tensor that each saved one replaces
        self._loaded: dict[str, str] = {}  # each module, as the loaded base calls it
        self._rows: dict[str, int] = {}  # of the tables that saved ones resize
        self._keys = keys = group_keys(shapes, config)
        for name in keys.twice:
            self._add("unloaded", TWICE, name)
        for name, key in keys.saved.items():
            self._match_saved(name, shapes[key])
        for layer, parts in keys.layers.items():
            self._match_layer(layer, {part: shapes[key] for part, key in parts.items()})
        if base:
            self._match_once()
            self._match_depth(base)
            self._match_copies(base)
            self.faults += other_generation(config, base)
        self.peft_keys = {key: self._peft_key(key) for key in shapes}  # under which peft finds each tensor

    def lack_of_effect(self, is_zero: Callable[[str], bool]) -> Fault | None:
        """`is_zero` reads the tensor of a key."""
        layers = [
            [key for part, key in parts.items() if part.endswith(("_A", "_B"))] for parts in self._keys.layers.values()
        ]
        if not layers and self.config.get("target_modules"):
            return Fault("untrained", NO_MATRICES)
        has_scale = self.config.get("lora_alpha") != 0 or self.config.get("alpha_pattern")
        if not any(layers) or (has_scale and any(factors and not any(map(is_zero, factors)) for factors in layers)):
            return None
        # peft also saves tables that it did not train. A layer without factors holds trained tokens.
        trained = [f"{name}." for name in (*listed(self.config, "modules_to_save"), *TASK_HEADS)]
        saves_more = any(name.endswith(".bias") or any(own in name for own in trained) for name in self._keys.saved)
        if saves_more or not all(layers):
            return Fault("partly trained", PARTLY_TRAINED)
        return Fault("untrained", UNTRAINED if has_scale else NO_SCALE)

    def _add(self, kind: Kind, words: Text, name: str = "", **values: object) -> None:
        self.faults.append(Fault(kind, words.format(name=name, base=self.base and self.base.name, **values)))

    def _peft_key(self, key: str) -> str:
        name, module = plain_key(key).removeprefix(PEFT_PREFIX), split_key(plain_key(key)).module
        return PEFT_PREFIX + self._loaded.get(module, module) + name.removeprefix(module)

    def _find(self, base: BaseModel, module: str, part: str) -> str | None:
        name = f"{module}.{part}"
        found = base.find(before_replication(self.config, name))
        if found:
            loaded = base.loaded_name(name, found, self.config.get("task_type"))
            self._loaded[module] = loaded.removesuffix(f".{part}")
        return found

    def _has_no_place(self, base: BaseModel, module: str, is_own: bool = False) -> None:
        """A checkpoint does not show what a task or the user adds, nor all that transformers renames or stacks."""
        is_added = is_own or _is_new(module)
        is_hidden = is_added or ".experts" in module or not is_plain_decoder(base.config)
        self._add("undecided" if is_hidden else "unloaded", NO_PLACE, module)

    def _match_saved(self, name: str, shape: Shape) -> None:
        if (base := self.base) is None:
            return
        module, _, part = name.rpartition(".")
        found = self._find(base, module, part)
        if found:
            self.saved[name] = found
        if is_task_head(name):  # the number of labels is the adapter's to choose
            return
        if found is None:
            is_own = any(str(own) in module for own in listed(self.config, "modules_to_save"))
            self._has_no_place(base, name, is_own or ".lora_" in name)  # variants of LoRA have tensors of their own
        elif (wanted := base.shapes[found]) and shape != wanted:
            if base.is_table(wanted) and shape and shape[1:] == wanted[1:]:
                ends = [base.head, *base.tied]
                self._rows |= dict.fromkeys(ends if found in ends else [found], shape[0])
                self.resized.append(OTHER_VOCABULARY.format(name=name, rows=shape[0], base=base.name, wanted=wanted[0]))
            else:
                self._add("misshapen", MISFIT, name, shape=list(shape), wanted=list(wanted))

    def _match_layer(self, layer: LayerId, parts: dict[str, Shape]) -> None:
        module = layer.module
        place = self._place(layer, parts)
        if parts.keys() == {"trainable_tokens_delta"}:
            return
        follows_the_tie = self.config.get("ensure_weight_tying")  # peft then adds the other end to the targets
        names = {module, self._loaded.get(module, module)}
        if not follows_the_tie and all(is_targeted(self.config, name) is False for name in names):
            self._add("unloaded", UNTARGETED, module)
        if variants := [name for name in other_maths(self.config) if name != "layer_replication"]:
            self._add("undecided", OTHER_SHAPES, variants[0])
            return
        factors = factor_names(parts)
        needed = {*factors, "lora_magnitude_vector"} if self.config.get("use_dora") else {*factors}
        odd = needed ^ (parts.keys() - {"lora_B.bias"})
        odd |= {part for part in parts if part.endswith(("_A", "_B")) and len(parts[part]) < 2}
        if odd:
            part = min(odd)
            is_known = part.startswith(("lora_A", "lora_B", "lora_embedding_", "lora_magnitude_vector"))
            words = UNDESCRIBED if part in parts else MISSING
            self._add("misshapen" if is_known else "undecided", words, f"{module}.{part}")
            return
        down, up = (parts[name] for name in factors)
        if isinstance(place, Stack):
            self._match_rank(f"{module}.{place.parameter}", down, up, copies=place.shape[0])
            return
        copies = 1
        enabled = [bool(part) for part in listed(self.config, "enable_lora")]
        if any(enabled) and len(up) == 3:  # peft 0.2 gave some parts of a fused layer a rank each
            copies = sum(enabled)
            up = (up[0] // copies * len(enabled), up[1] * copies)
        if place or not self.config.get("target_parameters"):  # only the base says how many experts share a tensor
            self._match_rank(module, down, up, copies)
        if self.base and place:
            is_transposed = "lora_embedding_A" in parts or place in self.base.transposed
            shape = (up[0], *down[1:])
            self._match_shape(self.base, module, place, shape[::-1] if is_transposed else shape)
            magnitudes = parts.get("lora_magnitude_vector")
            if magnitudes is not None and math.prod(magnitudes) != up[0]:
                self._add("misshapen", UNDESCRIBED, f"{module}.lora_magnitude_vector")

    def _place(self, layer: LayerId, parts: dict[str, Shape]) -> str | Stack | None:
        if (base := self.base) is None:
            return None
        module = layer.module
        place = self._find(base, module, "weight") or self._find(base, module, "in_proj_weight")
        if found := place or self._stack(base, module, parts):
            self.layers[layer] = found
        else:
            self._has_no_place(base, module, is_own=bool(self.config.get("target_parameters")))
        return found

    def _stack(self, base: BaseModel, module: str, parts: dict[str, Shape]) -> Stack | None:
        """The key does not say which of the module's parameters is adapted, but the shapes do."""
        if not (parts.get("lora_A") and parts.get("lora_B")):
            return None
        sides = sorted([parts["lora_A"][-1], parts["lora_B"][0]])
        parameters = {str(target).rpartition(".")[2] for target in listed(self.config, "target_parameters")}
        stacks = (base.stack(module, parameter) for parameter in parameters)
        fitting = [stack for stack in stacks if stack and sorted(stack.shape[1:]) == sides]
        return fitting[0] if len(fitting) == 1 else None

    def _match_rank(self, module: str, down: Shape, up: Shape, copies: int) -> None:
        patterns = self.config.get("rank_pattern") or {}
        if not isinstance(patterns, dict) or not (self.any_pattern or all(map(is_quick, patterns))):
            self._add("undecided", SLOW_PATTERN)
            return
        try:
            r = value_for(self.config, module, "rank_pattern", "r")
        except re.error as error:
            self._add("misshapen", Text("rank_pattern: {name}", "rank_pattern：{name}"), str(error))
            return
        if type(r) is int and (others := {down[0], math.prod(up[1:])} - {r * copies}):
            self._add("misshapen", OTHER_RANK, module, rank=f"{min(others) / copies:g}", r=r)

    def _match_shape(self, base: BaseModel, module: str, place: str, shape: Shape) -> None:
        if not (stored := base.shapes[place]):
            self._add("undecided", NO_SHAPE, module)
            return
        wanted = (self._rows.get(place, stored[0]), *stored[1:])
        if shape == wanted:
            return
        if base.is_table(stored) and not LAYER.search(place) and shape[1:] == wanted[1:]:
            self._add("resized", OTHER_VOCABULARY, module, rows=shape[0], wanted=wanted[0])
        else:  # a convolution in groups has fewer inputs than its LoRA
            kind: Kind = "undecided" if len(shape) > 2 else "misshapen"
            self._add(kind, MISFIT, module, shape=list(shape), wanted=list(wanted))

    def _match_copies(self, base: BaseModel) -> None:
        """peft needs each of `modules_to_save` that the model has. Another task's model has other modules."""
        if self.config.get("task_type") not in (None, "CAUSAL_LM") or self.config.get("ensure_weight_tying"):
            return
        for module in listed(self.config, "modules_to_save"):
            is_in_base = any(f".{module}." in f".{name}" for name in base.shapes)
            if is_in_base and not any(f"{module}." in name for name in self._keys.saved):
                self._add("misshapen", MISSING, f"{module} (modules_to_save)")

    def _match_once(self) -> None:
        """Two towers of a user's class, say, cannot both go into one base."""
        counts = Counter(place for place in self.layers.values() if isinstance(place, str))
        twice = [place for place, count in counts.items() if count > 1]
        if twice and not self.config.get("layer_replication"):
            self._add("undecided", TWICE, twice[0])

    def _match_depth(self, base: BaseModel) -> None:
        """ChatGLM2, ChatGLM3 and GLM-4 share their layers' shapes, but not their number."""
        if self.config.get("layer_replication") or not isinstance(self.config.get("target_modules"), list):
            return
        numbers = {
            (layer.module, place): int(number[0])
            for layer, place in self.layers.items()
            if isinstance(place, str) and (number := LAYER.search(place))
        }
        following = max(numbers.values(), default=0) + 1
        # Some checkpoints hold one more layer than the model has, to predict further tokens.
        layers = size_of(base.config, ALL_SIZES.layers)
        if isinstance(layers, int) and following >= layers:
            return
        for names in numbers:
            module, place = (LAYER.sub(str(following), name, count=1) for name in names)
            # Not by the end of a name alone: `1.mlp` is not `11.mlp`.
            is_named = any(f".{module}".endswith(f".{target}") for target in self.config["target_modules"])
            if place in base.shapes and is_named and is_targeted(self.config, module):
                self._add("other base", FEWER_LAYERS, module)
                return


def other_generation(config: Mapping[str, Any], base: BaseModel) -> list[Fault]:
    """The fault of an adapter, of any kind, that records a model of another generation whose layers happen to fit."""
    recorded = str(config.get("base_model_name_or_path") or "")
    names = (base.folder, base.folder.resolve(), base.config.get("_name_or_path"))
    wanted, given = _generation(recorded), {_generation(str(name)) for name in names} - {""}
    if not wanted or not given or wanted in given:
        return []
    return [Fault("other base", OTHER_GENERATION.format(recorded=recorded, base=base.name, generation=min(given)))]


def _generation(name: str) -> str:
    """By the model's own folder. Those above it are often named after a cloned repository."""
    own = re.split(r"[/\\]", re.sub(r"[/\\]snapshots[/\\].*", "", name).rstrip("/\\"))[-1]
    found = re.search(LINEAGE, own, re.I)
    return found[0].lower().replace("-", "") if found else ""


def unmatched_targets(config: Mapping[str, Any], base: BaseModel) -> list[str]:
    """The config's targets, if the base has none of them."""
    targets = [str(target) for target in listed(config, "target_modules")]
    leaves = {name.rpartition(".")[0].rpartition(".")[2] for name in base.shapes}
    if config.get("target_parameters") or not is_plain_decoder(base.config):
        return []
    is_found = any(target.rpartition(".")[2] in leaves or _is_new(target) for target in targets)
    return [] if is_found else targets


def is_task_head(name: str) -> bool:
    return name.partition(".")[0] in TASK_HEADS


def _is_new(module: str) -> bool:
    """Whether it is, or lies in, a module that a task adds to the base."""
    return any(part in NEW_MODULES for part in module.split("."))
