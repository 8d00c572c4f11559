"""Write a GGUF file. The makers' package writes the header, and we fill in the tensors, a tile at a time."""

from __future__ import annotations

import math
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from ...common.families import BYTE_LEVEL_KIND, SENTENCEPIECE_KIND
from ...common.text import Text
from ..files.weight import Weight, require_finite
from ..files.writer import Progress, in_parallel
from .blocks import in_blocks
from .description import Description
from .vocabulary import Vocabulary

TYPES = {4: Type.Q4_0, 8: Type.Q8_0, "float32": Type.F32, "float16": Type.F16, "bfloat16": Type.BF16}
# llama.cpp has no list of stops. It ends a reply at the token in each of these places, of which infilling alone
# has another use for the last three.
STOP_KEYS = ("eos", "eot", "eom", "fim_rep", "fim_sep", "fim_pad")
SPECIAL_KEYS = {"bos": "bos", "unk": "unknown", "pad": "padding"}
SAMPLING_KEYS = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "repetition_penalty": "penalty_repeat"}
SCALES_ROUNDED = Text(
    "GGUF holds scales in float16, so those of {count} tensors were rounded, by at most {share:.2%} of the largest. "
    "The codes are unchanged.",
    "GGUF 以 float16 保存缩放系数，因此 {count} 个张量的缩放系数被舍入，误差不超过最大值的 {share:.2%}。"
    "量化编码没有改变。",
)
MANY_STOPS = Text(
    "llama.cpp takes {count} stop tokens from a file. Name the others in each request: {tokens}",
    "llama.cpp 最多从文件中读取 {count} 个结束 token，其余的请在请求中指定：{tokens}",
)


def file_bytes(description: Description) -> int:
    """A little more than the file will take."""
    vocabulary = description.vocabulary
    header = 32 * (len(vocabulary.tokens) + len(vocabulary.merges)) + 128 * len(description.tensors)
    return header + sum(map(_bytes, description.tensors.values()))


def write_gguf(description: Description, path: Path, name: str, progress: Progress) -> list[Text]:
    """Returns what the user should know."""
    header = _header(description, path, name)
    end = len(header)
    rounding: dict[str, float] = {}
    jobs = []
    for tensor, weight in description.tensors.items():
        jobs.append(partial(_write_tensor, path, _aligned(end), tensor, weight, rounding))
        end = _aligned(end) + _bytes(weight)
    path.write_bytes(b"")
    in_parallel(jobs, sum(map(_bytes, description.tensors.values())), progress, [path])
    with path.open("r+b") as file:
        file.write(header)  # last, so that no unfinished file can be loaded
        file.truncate(_aligned(end))
    notes = [SCALES_ROUNDED.format(count=len(rounding), share=max(rounding.values()))] if rounding else []
    if others := description.vocabulary.stops[len(STOP_KEYS) :]:
        tokens = " ".join(description.vocabulary.tokens[id] for id in others)
        notes.append(MANY_STOPS.format(count=len(STOP_KEYS), tokens=tokens))
    return notes


def _aligned(offset: int) -> int:
    return gguf.GGUFWriter.ggml_pad(offset, gguf.GGUF_DEFAULT_ALIGNMENT)


def _type(weight: Weight) -> Type:
    return TYPES[weight.bits or weight.dtype]


def _bytes(weight: Weight) -> int:
    return math.prod(gguf.quant_shape_to_byte_shape(weight.shape, _type(weight)))


def _header(description: Description, path: Path, name: str) -> bytes:
    """The package can only write it to a file, so it is read back from there."""
    writer = gguf.GGUFWriter(path, description.architecture)
    for key, value in _metadata(description, name).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        if key == "general.sampling.top_k":
            kind = gguf.GGUFValueType.INT32
        if value not in ("", []):
            writer.add_key_value(key, value, kind)
    for tensor, weight in description.tensors.items():
        writer.add_tensor_info(tensor, weight.shape, np.dtype("float32"), _bytes(weight), raw_dtype=_type(weight))
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    return path.read_bytes()


def _metadata(description: Description, name: str) -> dict[str, Any]:
    usual = _type(description.usual_matrix)
    sampling = description.vocabulary.sampling
    return {
        "general.type": "model",
        "general.name": name,
        "general.file_type": int(gguf.LlamaFileType["ALL_F32" if usual == Type.F32 else f"MOSTLY_{usual.name}"]),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        **{f"general.sampling.{SAMPLING_KEYS[key]}": value for key, value in sampling.items()},
        **{f"{description.architecture}.{key}": value for key, value in description.settings.items()},
        **{f"tokenizer.ggml.{key}": value for key, value in tokenizer_settings(description.vocabulary).items()},
        "tokenizer.chat_template": description.vocabulary.template,
    }


def tokenizer_settings(vocabulary: Vocabulary) -> dict[str, Any]:
    return {
        "model": SENTENCEPIECE_KIND if vocabulary.scores else BYTE_LEVEL_KIND,
        "pre": vocabulary.splitter,
        "tokens": vocabulary.tokens,
        "token_type": vocabulary.types,
        "scores": vocabulary.scores,
        "merges": vocabulary.merges,
        "add_space_prefix": vocabulary.adds_blank,
        "add_bos_token": vocabulary.adds_bos,
        "add_eos_token": False,
        **{f"{SPECIAL_KEYS[role]}_token_id": id for role, id in vocabulary.special.items()},
        **{f"{key}_token_id": id for key, id in zip(STOP_KEYS, vocabulary.stops)},
        "eos_token_ids": vocabulary.stops,  # Ollama's own engine reads this
    }


def _write_tensor(path: Path, offset: int, name: str, weight: Weight, rounding: dict[str, float], stop: Event) -> int:
    """Puts into `rounding` how far its scales moved, as a share of the largest."""
    error = largest = 0.0
    with path.open("r+b") as file:
        file.seek(offset)
        for rows in weight.tiles():
            if stop.is_set():
                break
            if not weight.read_packed:
                values = weight.read(rows).to(weight.torch_dtype).contiguous()
                require_finite(name, values)
                file.write(values.view(-1).view(torch.uint8).numpy().data)
                continue
            codes, scales = weight.read_packed(rows)
            halves = scales.half().contiguous()
            require_finite(name, halves)
            if scales.dtype != halves.dtype:
                error = max(error, float((halves.float() - scales).abs().max()))
                largest = max(largest, float(scales.abs().max()))
            file.write(in_blocks(codes, halves, weight.bits).view(np.uint8).data)
    if error:
        rounding[name] = error / largest
    return _bytes(weight)
