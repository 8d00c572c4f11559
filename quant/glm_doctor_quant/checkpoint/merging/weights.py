"""Put an adapter's tensors into a model's weights. Each one is used, or the merge is refused."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from ...common.text import DoctorError, Text
from ..adapter.base_model import BaseModel, Stack
from ..adapter.keys import factor_names
from ..adapter.matching import NO_PLACE, is_task_head
from ..adapter.reader import Adapter, Layer
from ..adapter.settings import listed
from ..files.reader import Checkpoint
from ..files.weight import Weight, are_equal, small
from . import changes
from .experts import merged_experts
from .tables import find_tie, with_new_vocabulary, with_settings, with_task_head

UNTIED = Text(
    "The adapter changes the embeddings and the head differently, so they are no longer tied.",
    "适配器对词嵌入和输出层的修改不同，因此二者不再共享权重。",
)


class Merge:
    """`result` is the merged model in floats where it changed; `adapted` has each LoRA weight before and after."""

    def __init__(self, base: Checkpoint, adapter: Adapter) -> None:
        shapes = {name: weight.shape for name, weight in base.weights.items()}
        packed = (name for name, weight in base.weights.items() if weight.bits)
        outline = BaseModel(str(base.folder), base.folder, base.config, shapes, packed)
        self.base = base
        self.adapter = adapter
        self.match = adapter.match(outline)
        self.tie = find_tie(base, outline, adapter)
        self.conv1d = outline.transposed
        self.original = {self.tie.head: base.weights[self.tie.embedding], **base.weights} if self.tie else base.weights
        self.weights = dict(self.original)
        self.adapted: dict[str, tuple[Weight, Weight]] = {}
        self.notes: list[Text] = []
        self._take_saved_tensors()
        config = with_task_head(with_new_vocabulary(base.config, self.original, self.weights, adapter), adapter)
        self._add_layers()
        self._require_an_effect()
        if self._end_tie():
            config = with_settings(config, tie_word_embeddings=False) | {"tie_word_embeddings": False}
        self.changed = {name for name, weight in self.weights.items() if weight is not self.original.get(name)}
        self.prefix = self._missing_prefix(outline.has_body)
        weights = {self.full_name(name): weight for name, weight in self.weights.items()}
        self.result = replace(base, config=config, weights=weights).noting(*self.notes)

    def full_name(self, name: str) -> str:
        """A weight's name in `result`."""
        return self.prefix + name if name in self.base.weights else name

    def _take_saved_tensors(self) -> None:
        # Copies come last: they win over what a tie passes on.
        for key in sorted(self.adapter.saved, key=lambda key: self.adapter.trains_a_copy_of(key.rpartition(".")[0])):
            saved = self.adapter.saved[key]
            name = self.match.saved.get(key)
            if is_task_head(key):
                dtype = next(weight.dtype for weight in self.original.values() if weight.is_float)
                self.weights[name or key] = replace(saved, dtype=dtype)
                continue
            if name not in self.original:
                raise self._wrong_base(key)
            old = self.original[name]
            if saved.is_float != old.is_float:
                raise self._not_in_floats(name)
            is_shared = not self.adapter.trains_a_copy_of(key.rpartition(".")[0])
            is_shared = is_shared or bool(self.adapter.config.get("ensure_weight_tying"))
            self._set(name, replace(saved, dtype=old.dtype), is_shared)

    def _set(self, name: str, weight: Weight, through_the_tie: bool) -> None:
        self.weights[name] = weight
        if self.tie and through_the_tie and name in (self.tie.embedding, self.tie.head):
            self.weights[self.tie.embedding] = self.weights[self.tie.head] = weight

    def _add_layers(self) -> None:
        stacks = []
        for layer in self.adapter.layers:
            place = self.match.layers[layer.id]
            if isinstance(place, Stack):
                stacks.append((layer, place))
            elif place not in self.weights:
                raise self._wrong_base(layer.module)
            elif layer.parts.keys() == {"trainable_tokens_delta"}:
                self._replace_tokens(layer, place)
            else:
                self._adapt(place, self._with_lora(layer, place))
        for name, weight in merged_experts(stacks, self.adapter, self.weights):
            self._adapt(name, weight)

    def _adapt(self, name: str, weight: Weight) -> None:
        if not self.weights[name].is_float:
            raise self._not_in_floats(name)
        self.adapted[name] = (self.weights[name], weight)
        self.weights[name] = weight

    def _with_lora(self, layer: Layer, name: str) -> Weight:
        parts = layer.parts
        scale = self.adapter.scale(layer.module)
        down, up = (parts[part] for part in factor_names(parts))
        enabled = [bool(part) for part in listed(self.adapter.config, "enable_lora")]
        if any(enabled) and len(up.shape) == 3:
            up = changes.spread_over_parts(up, enabled)
        is_transposed = "lora_embedding_A" in parts or name in self.conv1d

        def factors() -> tuple[Tensor, Tensor]:
            left, right = small(up).flatten(1), small(down).flatten(1)
            return (right.T, left.T) if is_transposed else (left, right)

        if bias := parts.get("lora_B.bias"):
            own = name.removesuffix("weight") + "bias"
            if own not in self.weights or self.weights[own].shape != bias.shape:
                raise self._wrong_base(own)
            self.weights[own] = changes.plus_vector(self.weights[own], bias, scale)
        merged = changes.plus_product(self.weights[name], factors, scale)
        if magnitudes := parts.get("lora_magnitude_vector"):
            return changes.with_magnitudes(merged, magnitudes, by_column=is_transposed)
        return merged

    def _replace_tokens(self, layer: Layer, name: str) -> None:
        indices = self.adapter.config.get("trainable_token_indices")
        base = self.weights[name]
        rows = layer.parts["trainable_tokens_delta"]
        if isinstance(indices, dict):
            own = (value for module, value in indices.items() if layer.module.endswith(module))
            indices = next(own, next(iter(indices.values()), None))  # a tied head goes by the embeddings' entry
        fits = isinstance(indices, list) and all(type(index) is int and 0 <= index < base.rows for index in indices)
        if not indices or not fits or rows.shape != (len(indices), *base.shape[1:]):
            raise self.adapter.refusal(
                f"its trainable_token_indices do not fit {name}. Merge it into the resized base model",
                f"其 trainable_token_indices 与 {name} 不符。请合并到已调整词表的基座模型",
            )
        self._set(name, changes.with_rows(base, indices, rows), through_the_tie=True)

    def _require_an_effect(self) -> None:
        fault = self.match.lack_of_effect(lambda key: not small(self.adapter.weights[key]).any())
        if fault and fault.kind == "untrained":
            raise self.adapter.refusal(fault.text.en, fault.text.zh)
        if fault:
            self.notes.append(Text("Warning: {cause}.", "警告：{cause}。").format(cause=fault.text))

    def _end_tie(self) -> bool:
        """In training, peft adapts each end by itself, so a model that does the same has two tables."""
        if self.tie is None:
            return False
        if are_equal(self.weights[self.tie.embedding], self.weights[self.tie.head]):
            if self.tie.head not in self.base.weights:
                del self.weights[self.tie.head]
            return False
        if not self.tie.can_end:
            raise self.adapter.refusal(
                f"it changes one end of the tied {self.tie.embedding}, which this kind of model cannot untie",
                f"它只修改了共享权重 {self.tie.embedding} 的一端，而这类模型无法解除共享",
            )
        self.notes.append(UNTIED)
        return True

    def _missing_prefix(self, has_body: bool) -> str:
        """transformers 4 cannot load a head beside a body whose names lack the body's prefix, as GPT-2's do."""
        if has_body or not self.weights.keys() - self.base.weights.keys():
            return ""
        places = {f"{layer.module}.weight": place for layer, place in self.match.layers.items()} | self.match.saved
        prefixes = {
            key.removesuffix(name) for key, name in places.items() if isinstance(name, str) and key.endswith(name)
        }
        return max(prefixes, default="")

    def _wrong_base(self, name: str) -> DoctorError:
        reason = NO_PLACE.format(name=name, base=self.base.folder)
        return self.adapter.refusal(reason.en, reason.zh)

    def _not_in_floats(self, name: str) -> DoctorError:
        return self.adapter.refusal(f"{name} is not in floats", f"{name} 不是浮点权重")
