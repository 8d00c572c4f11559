"""Repairs of a model's or an adapter's weights. A probe sees the need, and `apply` makes the change."""

from glm_doctor_quant.common.text import Text

from ..repair import Repair

RENAME_KEYS = Repair(
    "rename-adapter-keys",
    Text(
        "write a copy whose tensors have the names that peft looks for", "生成一份副本，其中的张量使用 peft 查找的名称"
    ),
)
COPY_WEIGHTS = Repair(
    "copy-linked-weights",
    Text("replace the links to another folder's weights with copies", "把指向其他目录权重的链接替换为副本"),
)

REPAIRS = (RENAME_KEYS, COPY_WEIGHTS)
