"""Find which of llama.cpp's architectures a model has, and give its config in transformers' own names."""

from __future__ import annotations

import ast
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...common.families import (
    ALIBI_BLOCKS,
    ARCHITECTURES,
    PLAIN_ARCHITECTURE,
    PREFIX_ENCODER,
    ROTARY_BLOCKS,
    TOWER_CONFIGS,
    Architecture,
    Family,
    families_by_code,
    family_of,
)
from ...common.text import DoctorError, Text
from ..converting.model import modeling_code, native_config, refusal, require_a_native_twin
from ..files.reader import Checkpoint

PADDED = Text(
    "llama.cpp uses ALiBi only in a model of {wanted} blocks, so {added} blocks that change nothing were added.",
    "llama.cpp 只对 {wanted} 层的模型使用 ALiBi，因此补上了 {added} 个不改变结果的层。",
)


@dataclass
class Design:
    folder: Path
    family: Family
    architecture: Architecture
    config: dict[str, Any]
    has_alibi: bool = False
    has_unit_head: bool = False  # each row of the output layer is scaled to length 1 before use
    notes: list[Text] = field(default_factory=list)

    def count(self, name: str, default: int | None = None, least: int = 1) -> int:
        value = default if self.config.get(name) is None else self.config[name]
        if type(value) is not int or not least <= value < 1 << 31:
            raise self.cannot(name)
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = default if self.config.get(name) is None else self.config[name]
        if not isinstance(value, (int, float)) or not 0 < value < math.inf:
            raise self.cannot(name)
        return float(value)

    def cannot(self, name: str) -> DoctorError:
        if self.config.get(name) is None:
            return refusal(self.folder, f"config.json lacks {name}", f"config.json 中缺少 {name}")
        setting = f"{name}={self.config[name]!r}"
        return unservable(self.folder, f"llama.cpp cannot run it with {setting}", f"llama.cpp 不支持 {setting}")


def unservable(folder: Path, en: str, zh: str) -> DoctorError:
    return refusal(
        folder,
        f"{en}. Serve it with transformers; `glm-doctor quantize` makes it smaller",
        f"{zh}。请改用 transformers 部署；`glm-doctor quantize` 可以缩小模型",
    )


def read_design(model: Checkpoint) -> Design:
    _require_a_text_model(model)
    family, config = family_of(model.config), model.config
    if any(row.native_type for row in families_by_code(config)):
        config = native_config(model)
    kind = str(config.get("model_type"))
    if kind not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise refusal(
            model.folder,
            f"its type is {kind}, and --to gguf knows ChatGLM2, ChatGLM3, GLM-4 and {known}. Try llama.cpp's "
            "convert_hf_to_gguf.py, and check its result with `glm-doctor verify`",
            f"它的类型是 {kind}，而 --to gguf 只支持 ChatGLM2、ChatGLM3、GLM-4 和 {known}。"
            "可以尝试 llama.cpp 的 convert_hf_to_gguf.py，再用 `glm-doctor verify` 检查结果",
        )
    architecture = ARCHITECTURES[kind]
    design = Design(model.folder, family, architecture, {**architecture.defaults, **config})
    design.config |= _rope(design)
    if family.prompt.role_ids:
        _read_code(model, design)
    return design


def _require_a_text_model(model: Checkpoint) -> None:
    folder = model.folder
    if model.config.get("pre_seq_len") or any(PREFIX_ENCODER in name for name in model.weights):
        raise refusal(
            folder,
            "GGUF has no place for a P-tuning prefix. Serve it with transformers, or train a LoRA adapter on the same "
            "data and merge that",
            "GGUF 无法保存 P-tuning 前缀。请改用 transformers 部署，或用同样的数据训练 LoRA 适配器后合并",
        )
    if any(model.config.get(name) for name in TOWER_CONFIGS):
        raise refusal(
            folder,
            "it has a vision tower, and --to gguf writes text models only. llama.cpp's convert_hf_to_gguf.py --mmproj "
            "knows some towers; or serve it with transformers or vLLM",
            "它带有视觉模块，而 --to gguf 只支持纯文本模型。llama.cpp 的 convert_hf_to_gguf.py --mmproj "
            "支持部分视觉模块；也可以改用 transformers 或 vLLM 部署",
        )
    try:
        require_a_native_twin(folder, model.config, model.weights)
    except DoctorError as error:
        raise DoctorError(
            f"{error.text.en}. llama.cpp cannot run it either, so serve it with transformers; `glm-doctor quantize` "
            "makes it smaller",
            f"{error.text.zh}。llama.cpp 同样无法运行它，请用 transformers 部署；`glm-doctor quantize` 可以缩小模型",
        ) from None


def _rope(design: Design) -> dict[str, Any]:
    """transformers 4 and 5 keep these in different places."""
    name = "rope_scaling" if design.config.get("rope_scaling") else "rope_parameters"
    rope = design.config.get(name) or {}
    if not isinstance(rope, dict):
        raise design.cannot(name)
    return rope | {"rope_type": rope.get("rope_type") or rope.get("type") or "default"}


def _read_code(model: Checkpoint, design: Design) -> None:
    """Baichuan's four kinds share one model type. Only their code tells how they count positions and use the head."""
    try:
        nodes = [node for source in modeling_code(model, design.family) for node in ast.walk(ast.parse(source))]
    except (SyntaxError, ValueError):
        nodes = []
    called = {ast.unparse(node.func).lower() for node in nodes if isinstance(node, ast.Call)}
    design.has_alibi = any("alibi" in name for name in called)
    design.has_unit_head = "normhead" in called
    if design.has_alibi == any("rotary" in name for name in called):
        raise refusal(
            model.folder,
            "only its modeling file can say whether it uses rotary positions or ALiBi, and that file is missing or "
            "does not tell; copy the original model's .py files into the folder",
            "只有 modeling 文件能说明它使用旋转位置编码还是 ALiBi，但该文件不存在或无法判断；"
            "请把原模型的 .py 文件复制到该目录",
        )
    design.config.setdefault("max_position_embeddings", design.config.get("model_max_length"))
    blocks = design.count("num_hidden_layers")
    if not design.has_alibi:
        if blocks != ROTARY_BLOCKS:
            design.architecture = PLAIN_ARCHITECTURE
    elif blocks > ALIBI_BLOCKS:
        raise design.cannot("num_hidden_layers")
    elif blocks < ALIBI_BLOCKS:
        design.notes.append(PADDED.format(wanted=ALIBI_BLOCKS, added=ALIBI_BLOCKS - blocks))
