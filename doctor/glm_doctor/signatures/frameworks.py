"""Jobs that LLaMA-Factory or ms-swift refuses to start."""

from __future__ import annotations

from glm_doctor_quant.common.text import Text

from . import needs
from .signature import Clue, signature_list

SIGNATURES, define = signature_list(code_needs=(needs.PROJECT,))

define(
    "framework-refuses-library",
    Text("LLaMA-Factory refuses the installed libraries", "LLaMA-Factory 不接受当前安装的库"),
    Text(
        "It tests the releases of its libraries as it starts, and a later install moved one out of its range.",
        "它在启动时会检查各个库的版本，而后来的某次安装使其中一个超出了范围。",
    ),
    Text(
        "Install the range that it asks for, or give LLaMA-Factory an environment of its own.",
        "安装它要求范围内的版本，或者为 LLaMA-Factory 单独建一个环境。",
    ),
    Text(
        "`DISABLE_VERSION_CHECK=1`: the job then runs on libraries that its code was not written for.",
        "设置 `DISABLE_VERSION_CHECK=1`：任务会在它的代码并不支持的库上运行。",
    ),
    in_code="error",
)

define(
    "framework-argument-unknown",
    Text("The framework does not know an argument", "框架不认识某个参数"),
    Text(
        "LLaMA-Factory and ms-swift stop at an argument that they do not declare. It is misspelt, or belongs to another release.",
        "LLaMA-Factory 和 ms-swift 遇到未声明的参数就会停止。它要么拼写有误，要么属于其他版本。",
    ),
    Text(
        "Correct or remove it. The examples of the installed release show its names.",
        "请改正或删除它。当前版本自带的示例中有正确的名称。",
    ),
    Text(
        "`ALLOW_EXTRA_ARGS=1` or `--ignore_args_error`: the setting is then dropped in silence.",
        "设置 `ALLOW_EXTRA_ARGS=1` 或 `--ignore_args_error`：这项设置会被悄悄丢弃。",
    ),
    log=(Clue("ValueError: remaining_argv: {flags}"),),
    in_code="error",
)
