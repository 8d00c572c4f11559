"""Repairs of a model's or an adapter's weights."""

from glm_doctor_quant.common.text import Text

from ..repair import WeightsRepair

RENAME_KEYS = WeightsRepair(
    "rename-adapter-keys",
    Text(
        "write a copy whose tensors have the names that peft looks for", "生成一份副本，其中的张量使用 peft 查找的名称"
    ),
)
COPY_WEIGHTS = WeightsRepair(
    "copy-linked-weights",
    Text("replace the links to another folder's weights with copies", "把指向其他目录权重的链接替换为副本"),
)

REPAIRS = (RENAME_KEYS, COPY_WEIGHTS)
