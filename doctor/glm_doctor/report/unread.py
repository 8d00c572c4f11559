"""The part of a verdict that says what was not examined."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from glm_doctor_quant.common.text import Language, Text

from ..facts.unread import Kind, Unread
from ..signatures.signature import some
from .markup import code

REASONS: dict[Kind, Text] = {
    "no-target": Text(
        "no model, adapter or training script was found there; name one as the target",
        "其中没有找到模型、适配器或训练脚本；请指定目标",
    ),
    "too-large": Text(
        "it is too large for one project; name a folder inside it", "它作为单个项目过大；请指定其中的某个目录"
    ),
    "unknown-code": Text("code that glm-doctor does not know", "glm-doctor 不认识的代码"),
    "hub-code": Text("the code is on the Hub", "代码在 Hub 上"),
    "broken-code": Text("model code that is absent or cannot be read", "模型代码缺失或无法读取"),
    "unparsable": Text("cannot be parsed", "无法解析"),
    "subfolder": Text("name these folders as targets to have them read", "如需读取这些目录，请把它们作为目标传入"),
    "data": Text("taken for data: no code among 5,000 entries", "5000 个条目中没有代码，按数据目录处理"),
    "closed": Text("cannot be opened", "无法打开"),
    "large-file": Text("files of more than 64 MiB are not read", "超过 64 MiB 的文件不会被读取"),
    "no-model": Text(
        "the project names these models, and they are not on this machine; name yours as another target",
        "项目用到这些模型，但本机上没有；请把你的模型作为另一个目标传入",
    ),
    "more-models": Text(
        "only 8 of a project's models are examined; name these as targets",
        "每个项目最多检查 8 个模型；请把这些作为目标传入",
    ),
    "imported": Text("the script imports these; name them as targets", "脚本导入了这些文件；请把它们作为目标传入"),
    "several-models": Text(
        "it loads several models, and was checked against none of them", "它加载了多个模型，未与其中任何一个比对"
    ),
    "no-base": Text(
        "not compared with its base model; name that as another target",
        "未与基座模型比对；请把基座模型作为另一个目标传入",
    ),
    "no-library": Text(
        "without it, scripts' calls are checked only in part, and not rewritten; install it, and run this again",
        "缺少它时只能检查脚本的一部分，也不会改写其中的调用；请安装后重新运行",
    ),
    "notebook": Text(
        "notebooks in a model's folder; name them as targets", "模型目录中的 notebook；请把它们作为目标传入"
    ),
    "shell-script": Text(
        "PowerShell is not read, nor are shell scripts in a model's folder",
        "PowerShell 脚本和模型目录中的 shell 脚本不会被读取",
    ),
    "large-arguments": Text("argument files of more than 64 KiB are not read", "超过 64 KiB 的参数文件不会被读取"),
    "arguments-beside-model": Text(
        "arguments in a model's folder; name them as targets", "模型目录中的参数文件；请把它们作为目标传入"
    ),
    "weights-format": Text("weights under a name or in a form that is not read", "这种名称或格式的权重不会被读取"),
    "weights-absent": Text("these weights are absent", "这些权重不存在"),
    "weights-damaged": Text("these weights cannot be read", "这些权重无法读取"),
    "real-weights": Text("its real weights; the twin has random ones", "它的真实权重；微型副本使用随机权重"),
}
NOT_EXAMINED = Text("Not examined: {parts}.", "未检查：{parts}。")
PART = Text("{names} ({reason})", "{names}（{reason}）")
BETWEEN_PARTS = Text("; ", "；")
THIS_FOLDER = Text("the current folder", "当前目录")


def not_examined(unread: Sequence[Unread], language: Language, with_targets: bool = False) -> str:
    """One sentence. The names are in backticks, so that it reads the same as text and as Markdown."""
    parts = []
    for kind, reason in REASONS.items():
        if names := [_name(item, language, with_targets) for item in unread if item.kind == kind]:
            parts.append(PART.format(names=some(names, shown=3), reason=reason)(language))
    return NOT_EXAMINED.format(parts=BETWEEN_PARTS(language).join(parts))(language)


def unread_as_data(unread: Sequence[Unread], language: Language) -> list[dict[str, Any]]:
    return [
        {"target": item.target, "name": item.name, "kind": item.kind, "reason": REASONS[item.kind](language)}
        for item in unread
    ]


def _name(item: Unread, language: Language, with_target: bool) -> str:
    if item.kind in ("no-target", "too-large"):
        return THIS_FOLDER(language)
    return code(f"{item.target}: {item.name}" if with_target and item.target != item.name else item.name)
