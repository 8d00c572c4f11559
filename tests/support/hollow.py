"""Checkpoints of real size that take no disk: true headers, and holes for the data."""

import ctypes
import json
import math

import pytest

from glm_doctor_quant.checkpoint.files.headers import safetensors_header
from glm_doctor_quant.checkpoint.files.tensors import ITEM_BYTES

from .systems import WINDOWS

FSCTL_SET_SPARSE = 0x900C4
CHATGLM2_BLOCK = {
    "self_attention.query_key_value": (4608, 4096),
    "self_attention.dense": (4096, 4096),
    "mlp.dense_h_to_4h": (27392, 4096),
    "mlp.dense_4h_to_h": (4096, 13696),
}


def write_hollow(path, tensors):
    header, _ = safetensors_header(tensors)
    with path.open("wb") as file:
        allow_holes(file)
        file.write(header)
        # On Windows, `truncate` would write every zero.
        file.seek(len(header) + sum(ITEM_BYTES[dtype] * math.prod(shape) for dtype, shape in tensors.values()) - 1)
        file.write(b"\0")


def allow_holes(file):
    if WINDOWS:
        import msvcrt

        handle, returned = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno())), ctypes.c_ulong()
        if not ctypes.windll.kernel32.DeviceIoControl(
            handle, FSCTL_SET_SPARSE, None, 0, None, 0, ctypes.byref(returned), None
        ):
            pytest.skip("this disk has no sparse files")


def hollow_chatglm2(folder, bits, more_tensors=(), **settings):
    tensors = {
        f"transformer.{name}.weight": ("float16", (65024, 4096))
        for name in ("embedding.word_embeddings", "output_layer")
    }
    for layer in range(28):
        for name, (rows, columns) in CHATGLM2_BLOCK.items():
            name = f"transformer.encoder.layers.{layer}.{name}.weight"
            packed = {name: ("int8", (rows, columns * bits // 8)), f"{name}_scale": ("float16", (rows,))}
            tensors |= {name: ("float16", (rows, columns))} if bits == 16 else packed
    write_hollow(folder / "model.safetensors", tensors | dict(more_tensors))
    config = {
        "model_type": "chatglm",
        "hidden_size": 4096,
        "num_layers": 28,
        "num_attention_heads": 32,
        "multi_query_group_num": 2,
        "padded_vocab_size": 65024,
        **settings,
    }
    (folder / "config.json").write_text(json.dumps(config | {"quantization_bit": bits % 16}))
    return folder


def hollow_flash(folder):
    """GLM-4.7-Flash's tables and experts, with its draft layer."""
    shapes = {"model.embed_tokens": (154880, 2048), "lm_head": (154880, 2048)}
    expert = {"gate_proj": (1536, 2048), "up_proj": (1536, 2048), "down_proj": (2048, 1536)}
    for layer in range(48):
        shapes[f"model.layers.{layer}.self_attn.o_proj"] = (2048, 5120)
        for number in range(64 if layer else 0):
            shapes |= {f"model.layers.{layer}.mlp.experts.{number}.{name}": shape for name, shape in expert.items()}
    write_hollow(
        folder / "model.safetensors", {f"{name}.weight": ("bfloat16", shape) for name, shape in shapes.items()}
    )
    config = {"model_type": "glm4_moe_lite", "hidden_size": 2048, "num_hidden_layers": 47, "vocab_size": 154880}
    (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    return folder
