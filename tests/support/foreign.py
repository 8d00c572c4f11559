"""Checkpoints as other tools store them. The packing follows their source, one value at a time."""

import json

import numpy as np
import torch
from safetensors.torch import load_file

from glm_doctor_quant.checkpoint.files.headers import write_safetensors
from glm_doctor_quant.checkpoint.files.tensors import TensorInfo

from .checkpoints import edit_json


def state_of(folder):
    [path] = [*folder.glob("*.safetensors"), *folder.glob("*.bin")]
    state = load_file(path) if path.suffix == ".safetensors" else torch.load(path)
    return {name: tensor.clone() for name, tensor in state.items()}


def save_state(folder, state):
    """A pair of a dtype's name and bytes stands for a tensor that old torch cannot make."""
    tensors = {}
    for name, value in state.items():
        dtype, tensor = value if isinstance(value, tuple) else (str(value.dtype).removeprefix("torch."), value)
        data = tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        tensors[name] = TensorInfo(dtype, tuple(tensor.shape), len(data), None), data
    for path in [*folder.glob("*.safetensors"), *folder.glob("*.bin")]:
        path.unlink()
    with (folder / "model.safetensors").open("wb") as file:
        write_safetensors(file, tensors)


def quantize_with(folder, form, change=None):
    """Store the blocks' matrices in a form, which is settings and a packer. Gives the floats that they stand for."""
    settings, packer = form
    torch.manual_seed(2)
    floats, stored = state_of(folder), {}
    for name, weight in floats.items():
        if weight.dim() == 2 and "layers." in name and not name.endswith(".gate.weight"):
            parts, floats[name] = packer(weight.float())
            stored |= {name.removesuffix("weight") + part: value for part, value in parts.items()}
        else:
            stored[name] = weight
    save_state(folder, change(stored) if change else stored)
    edit_json(folder / "config.json", quantization_config=settings)
    return floats


def words(codes, bits):
    """Each row as one long number, with its first code at the bottom, in int32."""
    size = -(-codes.shape[1] * bits // 32) * 4
    numbers = (sum(code << bits * place for place, code in enumerate(row)) for row in codes.long().tolist())
    data = b"".join(number.to_bytes(size, "little") for number in numbers)
    return torch.from_numpy(np.frombuffer(data, "<i4").copy()).view(len(codes), -1)


def rounded(weight, bits, size, symmetric, shuffled=False):
    """Codes, scales and zero points, none of them negative; each column's group; and the floats."""
    columns, top = weight.shape[1], 2**bits - 1
    groups = (torch.randperm(columns) if shuffled else torch.arange(columns)) // size
    parts = [weight[:, groups == group] for group in range(groups.max() + 1)]
    low, high = (torch.stack([end(part, dim=1) for part in parts], dim=1) for end in (torch.amin, torch.amax))
    scales = ((2 * torch.maximum(high, -low) if symmetric else high - low) / top).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(1, top)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    return codes, scales, zeros, groups.int(), (codes - zeros[:, groups]) * scales[:, groups]


def gptq(bits=4, size=32, sym=True, desc_act=False, checkpoint_format="gptq"):
    def packer(weight):
        codes, scales, zeros, groups, floats = rounded(weight, bits, size if size > 0 else 1 << 20, sym, desc_act)
        stored_zeros = zeros - 1 if checkpoint_format == "gptq" else zeros
        parts = {"qweight": words(codes, bits).T, "qzeros": words(stored_zeros.T, bits), "scales": scales.T}
        return parts | {"g_idx": groups}, floats

    settings = {"bits": bits, "group_size": size, "sym": sym, "desc_act": desc_act}
    return settings | {"quant_method": "gptq", "checkpoint_format": checkpoint_format}, packer


def awq(version="gemm"):
    def across(codes):
        return words(codes.T.reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].view(codes.shape[1], -1), 4)

    def packer(weight):
        codes, scales, zeros, _, floats = rounded(weight, 4, 32, symmetric=False)
        if version == "gemm":
            return {"qweight": across(codes), "qzeros": across(zeros), "scales": scales.T}, floats
        scales, zeros = (torch.nn.functional.pad(each, (0, -each.shape[1] % 32)) for each in (scales, zeros))
        return {"qweight": words(codes, 4), "qzeros": words(zeros, 4), "scales": scales}, floats

    return {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": version}, packer


def compressed(bits=4, symmetric=True, actorder=None):
    def packer(weight):
        codes, scales, zeros, groups, floats = rounded(weight, bits, 32, symmetric, shuffled=bool(actorder))
        parts = {"weight_packed": words(codes, bits), "weight_scale": scales, "weight_shape": torch.tensor(codes.shape)}
        if not symmetric:
            parts["weight_zero_point"] = words(zeros.T, bits).T
        if actorder:
            parts["weight_g_idx"] = groups
        return parts, floats

    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric, "strategy": "group", "group_size": 32}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights | {"actorder": actorder}}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}, packer


def fp8(block=(16, 24), method="fp8", scale="weight_scale_inv"):
    """`block` may also be "row" or "tensor"."""
    sizes = [(code % 8 + 8 * (code > 7)) * 2.0 ** (max(code // 8, 1) - 10) for code in range(127)]
    table = torch.tensor(sizes)

    def packer(weight):
        down, across = {"row": (1, weight.shape[1]), "tensor": weight.shape}.get(block, block)
        scales = torch.tensor(
            [[part.abs().max() / 448 for part in rows.split(across, 1)] for rows in weight.split(down)]
        )
        spread = torch.kron(scales, torch.ones(down, across))[: len(weight), : weight.shape[1]]
        codes = torch.bucketize(weight.abs() / spread, (table[1:] + table[:-1]) / 2)
        data = (codes + 128 * (weight < 0)).to(torch.uint8)
        parts = {"weight": ("float8_e4m3fn", data), scale: scales.view(()) if block == "tensor" else scales}
        return parts | {"input_scale": torch.tensor(0.5)}, table[codes] * weight.sign() * spread

    return {"quant_method": method, "weight_block_size": block if isinstance(block, tuple) else None}, packer


def config_of(folder):
    return json.loads((folder / "config.json").read_bytes())
