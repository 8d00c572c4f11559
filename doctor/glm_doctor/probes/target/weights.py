"""Sum up a folder's weights from their headers, and hold them against its config."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from glm_doctor_quant.checkpoint.reading import (
    ITEM_BYTES,
    PEFT_PREFIX,
    DamagedError,
    TensorInfo,
    has_scaled_positions,
    is_plain_decoder,
    read_bytes,
    read_header,
    weight_files,
)
from glm_doctor_quant.common.families import (
    ALL_SIZES,
    DRAFT_LAYERS,
    FAMILIES,
    PREFIX_ENCODER,
    TOWERS,
    UNKNOWN,
    WITH_CODE,
    Sizes,
    family_of,
    of_all,
)
from glm_doctor_quant.common.text import Text

from ...facts.weights import Prefix, Size, Weights
from .size import probe_size

NUMBER = re.compile(r"\.\d+(?=\.)")
TABLES = tuple(f"{name}.weight" for name in of_all(lambda family: family.layers.embeddings, FAMILIES))
# Their input is as wide as the model, so the width of a packed one tells its bits.
ATTENTION = tuple(f"{name}.weight" for name in of_all(lambda family: family.layers.attention[:1], WITH_CODE))
BLOCK_LISTS = of_all(lambda family: [f".{family.layers.blocks}"])
NOT_TEXT = re.compile("|".join((*TOWERS, "audio")))
SAMPLED_BYTES = 4 << 20  # of a tensor: training spreads a NaN through all of it
# For the top byte of a float: whether its exponent is all ones, or for 32 and bf16, at most one short of that.
OVERFLOW_MASKS = {"float32": 0x7F, "bfloat16": 0x7F, "float16": 0x7C}
NO_SIZE = Text(
    "config.json has {setting}={value}, which is no size", "config.json 中 {setting}={value}，这不是有效的大小"
)
NO_INDEX = Text("a shard whose index file is absent", "这是分片，但对应的索引文件不存在")
DIFFERS = Text(
    "{name} is {shape}, but config.json has {setting}={value}",
    "{name} 的形状是 {shape}，而 config.json 中 {setting}={value}",
)
TOO_FEW = Text(
    "the weights have {count} layers, but config.json has {value}",
    "权重中有 {count} 层，而 config.json 声明了 {value} 层",
)
NOT_PACKED = Text(
    "{name} is {dtype}, but config.json has quantization_bit={bits}",
    "{name} 是 {dtype}，而 config.json 中 quantization_bit={bits}",
)


class WeightHeaders:
    """The headers of a folder's weights."""

    def __init__(self, directory: Path, config: dict[str, Any]) -> None:
        self.directory, self.config = directory, config
        self.files = weight_files(directory)
        self.absent = tuple(name for name in self.files if not (directory / name).is_file())
        self.headers: dict[str, dict[str, TensorInfo]] = {}
        self.damaged: dict[str, Text] = {}
        for name in self.files:
            if name in self.absent:
                continue
            try:
                self.headers[name] = read_header(directory / name)
            except DamagedError as error:
                self.damaged[name] = error.text
        if not self.files and config:
            self.files = tuple(sorted(path.name for path in directory.glob("*model-0*1-of-0*")))
            self.damaged = dict.fromkeys(self.files, NO_INDEX)
        self.tensors = {name: info for header in self.headers.values() for name, info in header.items()}
        self.is_whole = bool(self.tensors) and not self.absent and not self.damaged

    @cached_property
    def patterns(self) -> list[str]:
        """Each tensor's name with its numbers as 0, which takes thousands of names down to a few."""
        return NUMBER.sub(".0", "\0".join(self.tensors)).split("\0") if self.tensors else []

    @cached_property
    def samples(self) -> dict[str, tuple[str, TensorInfo]]:
        return dict(zip(self.patterns, self.tensors.items()))

    @cached_property
    def layers(self) -> tuple[str, ...]:
        """The modules that have a matrix."""
        return tuple(
            dict.fromkeys(
                pattern.rpartition(".")[0] for pattern, (_, info) in self.samples.items() if len(info.shape) > 1
            )
        )

    @cached_property
    def embeddings(self) -> tuple[str, TensorInfo] | None:
        found = [
            sample for pattern, sample in self.samples.items() if pattern.endswith(TABLES) and ".0." not in pattern
        ]
        return found[0] if len(found) == 1 and len(found[0][1].shape) == 2 else None

    @cached_property
    def layer_count(self) -> int:
        """Of the language model, with its draft layers."""
        counts = Counter(self.patterns)
        in_blocks = (pattern for pattern in counts if f".{pattern}".partition(".0.")[0].endswith(BLOCK_LISTS))
        of_text = (pattern for pattern in in_blocks if not NOT_TEXT.search(pattern))
        return max((counts[pattern] for pattern in of_text if pattern.count(".0.") == 1), default=0)

    @property
    def layers_without_draft(self) -> int:
        """Their number, if the config announces a draft layer after them and the folder has none. Else 0."""
        inner = self.config.get("text_config")
        config = inner if isinstance(inner, dict) else self.config
        if not (self.is_whole and config.get(DRAFT_LAYERS)):
            return 0
        names = (*self.samples, *(path.name for path in self.directory.iterdir()))
        is_elsewhere = any(re.search(r"(^|[._-])(mtp|nextn)", name) for name in names)
        is_lacking = not is_elsewhere and self.layer_count == config.get(Sizes().layers[0])
        return self.layer_count if is_lacking else 0

    @property
    def has_scales(self) -> bool:
        return any(pattern.endswith("_scale") for pattern in self.samples)

    @property
    def is_comparable(self) -> bool:
        """With the config. Other formats of quantization pack in their own ways."""
        is_plain = is_plain_decoder(self.config) and "quantization_config" not in self.config
        return bool(self.is_whole and is_plain and self.embeddings)

    @cached_property
    def packed_bits(self) -> int:
        """4 or 8 if the weights are in ChatGLM's packed format."""
        if not self.has_scales:
            return 0
        _, hidden = self.setting(*ALL_SIZES.hidden)
        for name, info in self.tensors.items():
            if info.dtype == "int8" and name.endswith(ATTENTION) and f"{name}_scale" in self.tensors:
                width = hidden or (self.embeddings[1].shape[1] if self.embeddings else 0)
                return {width: 8, width // 2: 4}.get(info.shape[-1], 0)
        return 0

    @cached_property
    def packed_group_size(self) -> int:
        """The size that gives each packed layer the groups that it has, or 0 for one scale a row."""
        sizes = []
        for name, codes in self.samples.values() if self.packed_bits else ():
            scales = self.tensors.get(f"{name}_scale")
            if scales and len(scales.shape) == len(codes.shape) == 2 and scales.shape[1]:
                sizes.append(codes.shape[1] * 8 // self.packed_bits // scales.shape[1])
        return math.lcm(*sizes) if sizes else 0

    @property
    def code_bits(self) -> int:
        """The bits of each code in the int8 tensors, or 0 if that is not known."""
        settings = self.config.get("quantization_config")
        settings = settings if isinstance(settings, dict) else {}
        stated = 8 if settings.get("load_in_8bit") else settings.get("bits", self.config.get("quantization_bit"))
        return self.packed_bits or (int(stated) if stated in (4, 8) else 0)

    def setting(self, *names: str) -> tuple[str, int]:
        """The first of these that the config has as a number."""
        return next(((name, self.config[name]) for name in names if _is_size(self.config.get(name))), ("", 0))

    def sample_of(self, name: str) -> bytes:
        """The tensor's first elements, in whatever order they are stored."""
        file = next(file for file, header in self.headers.items() if name in header)
        info = self.tensors[name]
        if info.offset is None or (info.strides and 0 in info.strides):
            return b""
        return read_bytes(self.directory / file, info._replace(bytes=min(info.bytes, SAMPLED_BYTES), strides=None))

    def is_finite(self, name: str) -> bool:
        dtype = self.tensors[name].dtype
        if dtype not in OVERFLOW_MASKS:
            return True
        mask, step = OVERFLOW_MASKS[dtype], ITEM_BYTES[dtype]
        top_bytes = self.sample_of(name)[step - 1 :: step]
        return not any(byte in top_bytes for byte in range(mask, 256) if byte & mask == mask)


def _is_size(value: object) -> bool:
    return type(value) is int and 0 < value < 2**40


def probe_weights(checkpoint: WeightHeaders) -> Weights | None:
    if not checkpoint.files:
        return None
    sizes: Counter[str] = Counter()
    for tensor in checkpoint.tensors.values():
        sizes[tensor.dtype] += tensor.bytes
    prefix = _prefix(checkpoint)
    has_peft_names = any(pattern.startswith(PEFT_PREFIX) or ".lora_" in pattern for pattern in checkpoint.samples)
    is_model = checkpoint.is_whole and not has_peft_names and not (prefix and prefix.is_alone)
    return Weights(
        checkpoint.files,
        len(checkpoint.tensors),
        dict(sizes.most_common()),
        checkpoint.absent,
        checkpoint.damaged,
        tuple(_mismatches(checkpoint)) if is_model and checkpoint.is_comparable else (),
        has_peft_names,
        _size(checkpoint) if is_model else None,
        prefix,
        has_scaled_positions(checkpoint.config),
    )


def _mismatches(checkpoint: WeightHeaders) -> Iterator[Text]:
    assert checkpoint.embeddings
    config = checkpoint.config
    family = family_of(config)
    sizes = family.sizes
    name, table = checkpoint.embeddings
    shape = "x".join(map(str, table.shape))
    if family.has_plain_vocabulary:
        for size in (*sizes.hidden, *sizes.layers, *sizes.heads, *sizes.key_heads):
            value = config.get(size, 1)
            may_be_null = size in UNKNOWN.sizes.key_heads  # transformers then takes the number of heads
            if not _is_size(value) and not (may_be_null and value is None):
                yield NO_SIZE.format(setting=size, value=json.dumps(value)[:40])
    key, rows = checkpoint.setting(*sizes.vocabulary)
    if table.shape[0] < rows or (family.has_plain_vocabulary and 0 < rows < table.shape[0]):
        yield DIFFERS.format(name=name, shape=shape, setting=key, value=rows)
    if family.has_plain_vocabulary:
        key, hidden = checkpoint.setting(*sizes.hidden)
        if hidden and table.shape[1] != hidden and table.dtype != "int8":
            yield DIFFERS.format(name=name, shape=shape, setting=key, value=hidden)
        _, wanted = checkpoint.setting(*sizes.layers)
        if 0 < (count := checkpoint.layer_count) < wanted:  # more is no fault: GLM-4.5 keeps a draft layer
            yield TOO_FEW.format(count=count, value=wanted)
    _, bits = checkpoint.setting("quantization_bit")
    if bits and not checkpoint.has_scales and not config.get("float_layers"):
        for pattern, (name, info) in checkpoint.samples.items():
            if pattern.endswith(ATTENTION):
                yield NOT_PACKED.format(name=name, dtype=info.dtype, bits=bits)


def _size(checkpoint: WeightHeaders) -> Size | None:
    if checkpoint.embeddings is None:
        return None
    tensors = zip(checkpoint.tensors, checkpoint.patterns, checkpoint.tensors.values())
    _, table = checkpoint.embeddings
    layers = checkpoint.layer_count
    return probe_size(checkpoint.directory, checkpoint.config, tensors, table, layers, checkpoint.code_bits)


def _prefix(checkpoint: WeightHeaders) -> Prefix | None:
    table_name = f"{PREFIX_ENCODER}.embedding.weight"
    tables = [sample for key, sample in checkpoint.samples.items() if key.endswith(table_name)]
    if not tables or not tables[0][1].shape:
        return None
    name, table = tables[0]
    length = table.shape[0]
    has_projection = any(f"{PREFIX_ENCODER}.trans." in pattern for pattern in checkpoint.samples)
    stated = checkpoint.config.get("pre_seq_len"), bool(checkpoint.config.get("prefix_projection"))
    return Prefix(
        length,
        has_projection,
        is_alone=all(f"{PREFIX_ENCODER}." in pattern for pattern in checkpoint.samples),
        contradicts_config=bool(checkpoint.config) and stated != (length, has_projection),
        is_finite=checkpoint.is_finite(name),
    )
