"""What was examined: one line of facts for each area."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from glm_doctor_quant.common.text import Text, verbatim

from ..facts.environment import FIRST_WITH, Environment
from ..facts.target import Target
from ..findings import Report
from ..knowledge.libraries import LIBRARIES
from ..signatures.signature import gibibytes, some

LABELS = {
    "python": verbatim("Python"),
    "libraries": Text("Libraries", "库"),
    "gpu": verbatim("GPU"),
    "memory": Text("Memory", "内存"),
    "kernels": Text("Kernels", "内核"),
    "model": Text("Target", "目标"),
    "weights": Text("Weights", "权重"),
    "code": Text("Code", "代码"),
}
OF_ENVIRONMENT = ("libraries", "gpu", "memory", "kernels")
ENVIRONMENT = Text("Environment", "环境")
KINDS = {
    "model": Text("model", "模型"),
    "adapter": Text("adapter", "适配器"),
    "code": Text("model code", "模型代码"),
    "scripts": Text("scripts", "脚本目录"),
    "run": Text("training output", "训练输出"),
    "gguf": verbatim("GGUF"),
    "script": Text("script", "脚本"),
}
NAMES_NOT_READ = Text("not examined: {names}", "未检查：{names}")
VALUES_NOT_READ = Text(
    "{words}; their values were not read: `glm-doctor verify` does that",
    "{words}；未读取其中的数值，可用 `glm-doctor verify` 检查",
)
NONE = Text("none", "无")
NOT_KNOWN = Text("unknown", "未知")


@dataclass(frozen=True)
class AreaLine:
    area: str
    words: Text
    status: Literal["ok", "unknown", "absent"] = "ok"  # absent: there is nothing to examine
    target: str | None = None


def target_lines(report: Report) -> Iterator[AreaLine]:
    if facts := report.facts:
        for target in facts.targets:
            yield from _target_lines(target)
        if facts.unread:
            yield AreaLine("model", NONE, "unknown")


def environment_lines(report: Report) -> list[AreaLine]:
    return [*_environment_lines(report.facts.environment)] if report.facts else []


def is_caused_by_environment(report: Report) -> bool:
    return any(found.area in OF_ENVIRONMENT and not found.repair for found in report.errors)


def _environment_lines(environment: Environment) -> Iterator[AreaLine]:
    yield AreaLine("python", verbatim(f"{environment.python.version}, {environment.python.executable}"))
    versions = {**environment.packages, **({"torch": environment.torch.version} if environment.torch else {})}
    installed = ", ".join(f"{name} {versions[name]}" for name in LIBRARIES if name in versions)
    has_core = environment.has("torch") and environment.has("transformers")
    yield AreaLine("libraries", verbatim(installed) if installed else NONE, "ok" if has_core else "unknown")
    has_rocm = bool(environment.torch and environment.torch.hip and environment.amd_gpus)
    if environment.can_use_cuda or environment.can_use_mps or has_rocm:
        yield AreaLine("gpu", _gpus(environment))
    else:
        has_none = environment.is_cpu_only and not (environment.nvidia.gpus or environment.amd_gpus)
        yield AreaLine("gpu", _gpus(environment), "absent" if has_none else "unknown")
    if memory := environment.memory:
        free, total = gibibytes(memory.available_bytes), gibibytes(memory.total_bytes)
        yield AreaLine("memory", Text(f"{free} free of {total}", f"可用 {free}，共 {total}"))
    else:
        yield AreaLine("memory", NOT_KNOWN, "unknown")
    has_kernels = environment.has("cpm_kernels") or environment.kernels.bitsandbytes_binaries
    yield AreaLine("kernels", _kernels(environment), "ok" if has_kernels and environment.can_use_cuda else "absent")


def _gpus(environment: Environment) -> Text:
    nvidia, torch = environment.nvidia, environment.torch
    if environment.can_use_mps:
        return Text("Apple GPU (MPS)", "Apple GPU（MPS）")
    if torch and torch.hip:
        amd = NOT_KNOWN if environment.amd_gpus is None else ", ".join(environment.amd_gpus) or NONE
        return verbatim("ROCm {hip}: {amd}").format(hip=torch.hip, amd=amd)
    if nvidia.error:
        return verbatim("{unknown} ({error})").format(unknown=NOT_KNOWN, error=nvidia.error)
    if not nvidia.gpus:
        unused = Text("; AMD {amd}, which needs a ROCm build of torch", "；AMD {amd}，需要 ROCm 版的 torch")
        amd = unused.format(amd=", ".join(environment.amd_gpus)) if environment.amd_gpus else ""
        return Text("no NVIDIA GPU{amd}", "没有 NVIDIA GPU{amd}").format(amd=amd)
    cards = ", ".join(
        f"{gpu.name} ({gibibytes(gpu.total_bytes)})" if gpu.total_bytes else gpu.name for gpu in nvidia.gpus
    )
    visible = "" if nvidia.visible is None else f"; CUDA_VISIBLE_DEVICES={nvidia.visible}"
    return Text("{cards}; driver {driver}{visible}{support}", "{cards}；驱动 {driver}{visible}{support}").format(
        cards=cards, driver=nvidia.driver, visible=visible, support=_support(environment)
    )


def _support(environment: Environment) -> Text:
    if not environment.capabilities or (
        environment.torch and any(map(environment.torch.lacks_code_for, environment.capabilities))
    ):
        return verbatim("")
    if lacking := [name for name, first in FIRST_WITH.items() if min(environment.capabilities) < first]:
        return Text("; too old for {names}", "；不支持 {names}").format(names=", ".join(lacking))
    return Text("; fit for {names}", "；支持 {names}").format(names=", ".join(FIRST_WITH))


def _kernels(environment: Environment) -> Text:
    binaries = environment.kernels.bitsandbytes_binaries or ()
    cuda = sorted(int(name[4:]) for name in binaries if name.startswith("cuda") and name[4:].isdigit())
    covered = f"CUDA {cuda[0] / 10}-{cuda[-1] / 10}" if cuda else ", ".join(binaries)
    return Text(
        "cpm_kernels: {cpm}; bitsandbytes binaries: {bnb}", "cpm_kernels：{cpm}；bitsandbytes 二进制库：{bnb}"
    ).format(cpm=environment.packages.get("cpm_kernels", NONE), bnb=covered or NONE)


def _target_lines(target: Target) -> Iterator[AreaLine]:
    bits = "bitsandbytes" if target.is_bitsandbytes else None
    if target.quantization_bit:
        bits = f"int{target.quantization_bit}"
    details = "".join(f", {detail}" for detail in (target.model_type, target.dtype, bits, target.base_model) if detail)
    words = verbatim("{name} ({kind}{details})").format(name=target.name, kind=KINDS[target.kind], details=details)
    yield AreaLine("model", words, target=target.name)
    unread_weights = [item.name for item in target.unread if item.is_weights]
    if (weights := target.weights) and weights.tensors:
        size = gibibytes(sum(weights.bytes_by_dtype.values()))
        noun = "tensor" if weights.tensors == 1 else "tensors"
        words = Text("{tensors} {noun}, {size} ({dtypes})", "{tensors} 个张量，{size}（{dtypes}）")
        words = words.format(tensors=weights.tensors, noun=noun, size=size, dtypes=", ".join(weights.bytes_by_dtype))
        if target.kind == "model":
            words = VALUES_NOT_READ.format(words=words)
        yield _line("weights", words, unread_weights, target)
    elif weights or unread_weights:
        yield _line("weights", None, unread_weights, target)
    unread_code = [item.name for item in target.unread if item.is_code]
    files = [*target.code_files, *(defect.file for defect in target.defects)]
    if target.script:
        files.append(target.script)
    elif target.kind == "scripts":
        files += target.scripts
    examined = [file for file in dict.fromkeys(files) if file not in unread_code]
    yield _line("code", some(examined, shown=4) if examined else None, unread_code, target)


def _line(area: str, examined: Text | None, unread: list[str], target: Target) -> AreaLine:
    if not unread:
        return AreaLine(area, examined or NONE, "ok" if examined else "absent", target.name)
    words = NAMES_NOT_READ.format(names=some(unread))
    if examined:
        words = Text("{examined}; {words}", "{examined}；{words}").format(examined=examined, words=words)
    return AreaLine(area, words, "unknown", target.name)
