"""Packages that are hidden, doubled, damaged or absent."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from glm_doctor_fixes.libraries import Installed
from glm_doctor_quant.common.text import Text, verbatim

from ...facts.environment import Environment
from ...facts.target import Target
from ...knowledge.libraries import COMPANIONS, LIBRARIES, MAIN, TOKENIZER_LIBRARIES
from .. import needs
from ..signature import Clue, Sighting, clues, signature_list
from .absent import absent_packages
from .evidence import by_rules, if_used, not_installed
from .gpu import install_torch

SIGNATURES, define = signature_list(area="libraries")

# The only modules that a model's code can make a plan install, and what they are installed as.
DISTRIBUTIONS = {
    **{name: name for name in (*LIBRARIES, *TOKENIZER_LIBRARIES, "safetensors", "scipy", "einops", "regex", "numpy")},
    "PIL": "pillow",
}
MASKS = ("lazy-import-masked", "remote-code-import-masked")
MASKING_WORDS = (
    "This modeling file requires",
    "Needs import model weight init func",
    "HackLinearNF4",
    "Build 4bit layer",
)
HIDES = Text("{file} hides {hidden}", "{file} 遮蔽了 {hidden}")
FAULTS = {
    "absent": Text("{package}: {file} is gone", "{package}：{file} 已丢失"),
    "cut": Text("{package}: {file} is cut short", "{package}：{file} 不完整"),
    "foreign": Text("{package}: {file} is not for Python {python}", "{package}：{file} 不适用于 Python {python}"),
}


def _shadows(environment: Environment) -> Iterator[Sighting]:
    for shadow in environment.installation.shadows:
        severity = (
            "warning"
            if shadow.is_copy or not shadow.is_fatal or shadow.module == "icetk"
            else if_used(environment, shadow.module)
        )
        yield Sighting(severity, HIDES.format(file=shadow.file, hidden=shadow.hidden))


def _is_a_local_file(values: Mapping[str, str]) -> bool:
    """A library is a folder, so `peft.py` is somebody's own file; the standard modules have a home of their own."""
    name = _local_module(values)
    return name in MAIN or (name != "test" and Installed((str(Path(os.__file__).parent),)).source(name) is not None)


def _local_module(values: Mapping[str, str]) -> str:
    match = re.search(r"(\w+)'?[^()]{0,60}(?:\([^()]*\) )?\((.*[/\\])?\1\.py\)?", values["rest"])
    is_installed = match and re.search(
        r"(?:[/\\]lib(64)?[/\\](python[\d.]*[/\\])?|-packages[/\\].*)$", match[2] or "", re.I
    )
    return match[1] if match and not is_installed else ""


def _is_imported_by_a_package(values: Mapping[str, str]) -> bool:
    last_frame = f"-packages/{values['frame']}".rpartition('File "')[2]
    return bool(_local_module(values)) and "-packages" in last_frame


def _names_a_library(values: Mapping[str, str]) -> bool:
    return values["name"].partition(".")[0] in MAIN


define(
    "package-shadowed",
    Text("A local file hides an installed package", "本地文件遮蔽了已安装的包"),
    Text(
        "Python looks in the script's folder and in PYTHONPATH first, and takes a file of that name for the library.",
        "Python 会先查找脚本所在目录和 PYTHONPATH，把同名文件当成了这个库。",
    ),
    Text(
        "Rename the local file or folder, or take its folder off PYTHONPATH.",
        "重命名这个本地文件或目录，或把它所在的目录从 PYTHONPATH 中去掉。",
    ),
    Text("Reinstalling the package: it is intact.", "重装这个包：它本身没有问题。"),
    log=(
        Clue("cannot import name '{name}' from {rest}", when=_is_a_local_file),
        # No installed package imports a file of the user's on purpose.
        Clue("packages/{frame} ImportError: cannot import name '{name}' from {rest}", when=_is_imported_by_a_package),
        Clue("No module named '{name}' is not a package", when=_names_a_library),
        Clue(
            "partially initialized module '{name}'",
            unless=("site-packages", "dist-packages", "__init__.py"),
            when=_names_a_library,
        ),
        Clue("since it has the same name as the standard library module"),
        Clue("if it has the same name as a library you intended to import", also=MAIN),
    ),
    leads_to=(*MASKS, "removed-import", "accelerate-skew", "peft-transformers-skew"),
    in_environment=_shadows,
)


def _damage(environment: Environment, *faults: str) -> Iterator[Sighting]:
    for damage in environment.installation.damaged:
        if damage.fault in faults:
            package = f"{damage.distribution} {damage.version}"
            words = FAULTS[damage.fault].format(package=package, file=damage.file, python=environment.python.version)
            yield Sighting(if_used(environment, damage.distribution) if damage.essential else "warning", words)


define(
    "package-files-damaged",
    Text("An installed package has lost files, or parts of them", "已安装的包缺少文件，或文件不完整"),
    Text(
        "A full disk, an interrupted install or a clean-up did it. pip still lists the package, and a cut-off library kills Python with a bus error.",
        "磁盘写满、安装中断或清理操作造成了损坏。pip 仍会列出这个包，而不完整的库文件会让 Python 因总线错误直接退出。",
    ),
    Text(
        "Check the free disk space, then reinstall that one package with `--force-reinstall --no-deps`.",
        "先确认磁盘空间充足，再用 `--force-reinstall --no-deps` 只重装这一个包。",
    ),
    Text("A plain `pip install`, which finds the requirement satisfied.", "直接 `pip install`：它会认为依赖已经满足。"),
    log=(
        *clues(
            ".so{version}: file too short",
            ".so{version}: invalid ELF header",
            ".so{version}: cannot read file data",
            also=("packages/",),
        ),
        *(
            Clue(
                f"lib{name}.so{{version}}: cannot open shared object file",
                also=("torch/__init__.py",),
                unless=("bitsandbytes", "flash_attn", "cpm_kernels"),
            )
            for name in ("cudnn", "cublas", "cusparseLt", "cupti", "nccl", "torch_global_deps", "torch_cpu")
        ),
        Clue("libcublas.so.*[0-9] not found in the system path"),
        Clue("libcudnn.so.*[0-9] not found in the system path"),
        Clue("Fatal Python error: Bus error", also=("importlib._bootstrap",)),
    ),
    leads_to=MASKS,
    in_environment=lambda environment: (
        *_damage(environment, "absent", "cut"),
        *by_rules("package-files-damaged")(environment),
    ),
    has_package_plan=True,
)

define(
    "package-built-for-another-python",
    Text("A package was built for another version of Python", "某个包是为另一个 Python 版本构建的"),
    Text(
        "PYTHONPATH points into another environment, or the environment was copied or its Python was replaced.",
        "PYTHONPATH 指向了另一个环境，或者环境是复制来的，或者其中的 Python 被更换过。",
    ),
    Text(
        "Take the other environment off PYTHONPATH, or reinstall the package with this Python.",
        "把另一个环境从 PYTHONPATH 中去掉，或用当前的 Python 重装这个包。",
    ),
    Text("Renaming the compiled file.", "给编译好的文件改名。"),
    leads_to=MASKS,
    in_environment=lambda environment: _damage(environment, "foreign"),
    has_package_plan=True,
)


def _duplicates(environment: Environment) -> Iterator[Sighting]:
    for twice in environment.installation.duplicates:
        if twice.side_by_side:
            yield Sighting("warning", verbatim(", ".join(twice.folders)))
        else:
            yield Sighting("info", HIDES.format(file=twice.folders[0], hidden=twice.folders[-1]))


define(
    "package-duplicated",
    Text("A package is installed twice, at different versions", "同一个包安装了两个不同的版本"),
    Text(
        "In one folder, pip and conda or an interrupted upgrade left both, and version tests may read the wrong one. In two folders, PYTHONPATH or `pip install --user` hides the environment's own.",
        "若在同一目录，是 pip 与 conda 混用或升级中断留下的，版本检查可能读到错误的那个；若在两个目录，则是 PYTHONPATH 或 `pip install --user` 遮蔽了环境自己的版本。",
    ),
    Text(
        "Repeat `pip uninstall` until it finds none, then install the one you want. For a copy in PYTHONPATH, unset that.",
        "反复运行 `pip uninstall` 直到找不到这个包，再安装需要的版本。如果副本在 PYTHONPATH 中，请取消该变量。",
    ),
    Text("Installing over them once more.", "再覆盖安装一次。"),
    log=(Clue("Unable to compare versions for {requirement}: need={need} found=None"),),
    leads_to=("dependency-pin-violated",),
    in_environment=_duplicates,
)

define(
    "pkg-resources-missing",
    Text("An old library imports `pkg_resources`, which is gone", "旧版本的库需要 `pkg_resources`，但它已不存在"),
    Text(
        "setuptools 82 dropped it, and new environments may have no setuptools. accelerate before 0.21 and cpm_kernels import it.",
        "setuptools 82 删除了它，而新建的环境里也可能没有 setuptools。0.21 之前的 accelerate 和 cpm_kernels 都会导入它。",
    ),
    Text(
        'Upgrade accelerate, or install "setuptools<81". A repaired model needs no cpm_kernels.',
        '升级 accelerate，或安装 "setuptools<81"。修复后的模型不再需要 cpm_kernels。',
    ),
    Text("Upgrading setuptools, or looking for a package of that name.", "升级 setuptools，或去找同名的包。"),
    log=(Clue("No module named 'pkg_resources'"),),
    leads_to=(*MASKS, "cpm-kernels-not-loaded"),
    in_environment=by_rules("pkg-resources-missing"),
    has_package_plan=True,
)


def _core_libraries(environment: Environment) -> Iterator[Sighting]:
    for name in ("torch", "transformers"):
        if not environment.has(name):
            remedy = install_torch(environment) if name == "torch" else None
            yield Sighting("warning", not_installed(environment, name), remedy)
    yield from by_rules("library-missing")(environment)


def absent_imports(environment: Environment, target: Target) -> list[str]:
    """A script may import its own neighbours, so only libraries that we know count there."""
    if not environment.has("transformers"):
        return []
    unlisted = [name for name in (*TOKENIZER_LIBRARIES, *LIBRARIES) if not environment.has(name)]
    damaged = {damage.distribution for damage in environment.installation.damaged}
    absent = {*unlisted, *environment.installation.absent_modules} - damaged
    if target.kind in ("script", "scripts"):
        absent &= {*DISTRIBUTIONS, *COMPANIONS}
    else:
        siblings = {file.removesuffix(".py") for file in (*target.code_files, *target.scripts, *target.unrecognised)}
        absent -= {*siblings, "cpm_kernels"}
    return [name for name in target.imports if name in absent]


def _imported_libraries(environment: Environment, target: Target) -> Iterator[Sighting]:
    yield from absent_packages(environment, target, absent_imports(environment, target), DISTRIBUTIONS)


define(
    "library-missing",
    Text("A library that is needed is not installed", "缺少所需的库"),
    Text("It is absent from the Python that was examined.", "被检查的 Python 环境中没有这个库。"),
    Text(
        "Install it with `python -m pip install`. If you work in another environment, activate it or pass `--python PATH`.",
        "用 `python -m pip install` 安装它。如果你使用的是另一个环境，请先激活它，或传入 `--python PATH`。",
    ),
    Text(
        "A bare `pip install`, where that pip belongs to another Python.",
        "直接运行 `pip install`，而这个 pip 属于另一个 Python。",
    ),
    log=(
        Clue(
            "No module named '{name}'",
            unless=(*MASKING_WORDS, "is not a package"),
            wrapper=True,
            when=lambda values: values["name"] in (*LIBRARIES, *TOKENIZER_LIBRARIES),
        ),
        *clues(
            "No package metadata was found for The '{name}' distribution was not found",
            "PackageNotFoundError: No package metadata was found for {name}",
            unless=MASKING_WORDS,
            wrapper=True,
            when=lambda values: values["name"].startswith((*LIBRARIES, *COMPANIONS)),
        ),
        *clues("DeepSpeed is not available => install it", "DeepSpeed is not installed => run"),
        Clue("No module named 'scipy'", also=("bitsandbytes",), unless=MASKING_WORDS),
        *clues(
            "requires the SentencePiece library but it was not found",
            "requires the protobuf library but it was not found",
            "or a `device_map` requires Accelerate",
            "`torch.set_default_device(device)` requires `accelerate`",
        ),
        Clue("requires the PyTorch library but it was not found", wrapper=True),
    ),
    in_environment=_core_libraries,
    in_target=_imported_libraries,
    environment_needs=(),
    target_needs=(needs.PYTHON, needs.TRANSFORMERS),
)
