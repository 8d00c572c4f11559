"""Imports that fail behind a misleading message, and what `check --deep` sees when no other id fits."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from glm_doctor_quant.common.text import Text

from ...facts.environment import Environment
from ...facts.target import Target
from .. import needs
from ..signature import Clue, Sighting, clues, signature_list

SIGNATURES, define = signature_list(area="libraries")

DEEP = Text(
    "Run `glm-doctor check --deep`, which imports each library by itself and shows the real error.",
    "运行 `glm-doctor check --deep`，它会逐个导入各个库并显示真正的错误。",
)
OWN_FILE = re.compile(r"(?:configuration|modeling|tokenization)_\w+|quantization|quantizer|generation_utils")
IS_A_FILE = Text(
    "{name} is one of the model's own files, so never install a package of that name. Import it as `from .{name} import ...`.",
    "{name} 是模型自己的文件，千万不要安装同名的包。应写成 `from .{name} import ...`。",
)

define(
    "lazy-import-masked",
    Text("transformers hides the import that really failed", "transformers 掩盖了真正失败的导入"),
    Text(
        "It imports models late and reports only the outer name. Below it, usually an optional package failed: torchvision, flash-attn, torchao or TensorFlow.",
        "它延迟导入模型，报错时只给出最外层的名称。真正出错的通常是某个可选的包：torchvision、flash-attn、torchao 或 TensorFlow。",
    ),
    DEEP,
    Text(
        "Reinstalling transformers or peft, or looking at the model that the message names.",
        "重装 transformers 或 peft，或去排查报错中提到的那个模型。",
    ),
    log=clues(
        "Are this object's requirements defined correctly",
        "Failed to import transformers.{module} because of the following error",
        "cannot import name 'PreTrainedModel' from 'transformers'",
        "cannot import name 'BloomPreTrainedModel' from 'transformers'",
        wrapper=True,
    ),
)


def _a_file_or_a_package(values: Mapping[str, str]) -> Text | None:
    match = OWN_FILE.search(values["names"])
    return IS_A_FILE.format(name=match[0]) if match else None


def _siblings_as_packages(environment: Environment, target: Target) -> Iterator[Sighting]:
    """It works only from inside the model's folder."""
    if target.kind != "model":
        return
    for name in target.imports:
        if f"{name}.py" in target.code_files and name in environment.installation.absent_modules:
            words = Text(
                "the model's code imports {name} as if it were a package", "模型代码把 {name} 当作已安装的包来导入"
            )
            yield Sighting("warning", words.format(name=name), IS_A_FILE.format(name=name))


define(
    "remote-code-import-masked",
    Text(
        "An import in the model's code failed, and its error was replaced",
        "模型代码中的某个导入失败了，真正的错误被掩盖",
    ),
    Text(
        "The package that the message names is often installed and fails for a reason of its own: bitsandbytes without scipy, or icetk on a new protobuf.",
        "报错中提到的包往往已经安装，只是因为自身的原因导入失败：例如 bitsandbytes 缺少 scipy，或 icetk 遇到了新版 protobuf。",
    ),
    Text(
        "Run `glm-doctor check --deep` on the model, which tells an absent package from one that fails.",
        "对模型运行 `glm-doctor check --deep`，它能区分包是没有安装，还是导入失败。",
    ),
    Text(
        "Reinstalling the named package, or installing one named after a file of the model.",
        "重装报错中提到的包，或安装与模型文件同名的包。",
    ),
    log=(
        Clue(
            "This modeling file requires the following packages that were not found in your environment: {names}",
            wrapper=True,
            detail=_a_file_or_a_package,
        ),
        *clues(
            "Needs import model weight init func to run quantize",
            "name 'HackLinearNF4' is not defined",
            "Build 4bit layer failed",
            wrapper=True,
        ),
    ),
    in_target=_siblings_as_packages,
    target_needs=(needs.MODEL, needs.OWN_CODE, needs.ALL_CODE),
)

define(
    "import-fails",
    Text("A library is installed, but importing it fails", "某个库已经安装，但导入时报错"),
    Text(
        "The evidence has its innermost exception, and the file that raised it.",
        "依据中给出了最内层的异常和抛出它的文件。",
    ),
    Text(
        "Repair or reinstall the package that owns that file, with `--force-reinstall --no-deps` and the same version.",
        "修复该文件所属的包，或用 `--force-reinstall --no-deps` 重装同一个版本。",
    ),
    Text("A plain `pip install`, as if it were absent.", "当作没有安装而直接 `pip install`。"),
)

define(
    "import-crashes",
    Text("A library kills or hangs Python", "某个库导致 Python 崩溃或卡住"),
    Text(
        "Its compiled code is damaged, was built for another processor or system, or waits for a driver or a disk that does not answer.",
        "它的编译代码已损坏、是为其他处理器或系统构建的，或者在等待没有响应的驱动或磁盘。",
    ),
    Text(
        "Reinstall the package that owns the file in the evidence. For a hang, see whether `nvidia-smi` answers; on a slow disk, raise `--timeout`.",
        "重装依据中那个文件所属的包。如果是卡住，请确认 `nvidia-smi` 是否有响应；磁盘较慢时请调大 `--timeout`。",
    ),
    Text("`try` around the import: there is no exception to catch.", "用 `try` 包住导入语句：这里没有异常可以捕获。"),
)

define(
    "kernel-fails",
    Text(
        "A library imports, but its first computation fails or is wrong", "某个库可以导入，但第一次计算就失败或结果错误"
    ),
    Text(
        "Its build does not suit this device or driver, or the device is busy or faulty.",
        "它的构建不适合当前的设备或驱动，或者设备被占用、有故障。",
    ),
    Text(
        "Check the device with `nvidia-smi`, then install a build that is made for it.",
        "先用 `nvidia-smi` 检查设备，再安装适合该设备的构建。",
    ),
    Text(
        "Trusting `torch.cuda.is_available()`, which runs no kernel.",
        "只看 `torch.cuda.is_available()`：它不会运行任何内核。",
    ),
    area="kernels",
)
