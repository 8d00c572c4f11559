"""`verify`: run a model's real weights, and judge them by their numbers. See docs/verify.md."""

from __future__ import annotations

import re
from pathlib import Path

from glm_doctor_quant.checkpoint.reading import FLOAT_DTYPES, read_settings
from glm_doctor_quant.common.text import DoctorError, Language, Text

from ..checkpoints import PathOrId, StageProgress, folder_of, needing_libraries, silent
from ..diagnose import diagnose
from ..facts import Facts
from ..findings import Finding
from ..language import default_language
from ..probes.environment.interpreter import probe_interpreter
from ..probes.environment.probe import probe_environment
from ..probes.target import original
from ..probes.target.gguf import gguf_models, is_gguf, probe_gguf
from ..probes.target.probe import probe_targets
from ..shell import user_path
from ..signatures.signature import file_faults, listed, some
from .data_file import read_data
from .gguf.failures import CORRUPT
from .verdicts import Verdicts, Verification

# What `check` finds in these areas bears on a model's numbers, except what only keeps some library from loading it.
AREAS = ("weights", "model")
ONLY_LOADING = (
    *("torch-load-cve-gate", "half-on-cpu", "dynamic-module-bad-path", "auto-map-entry-missing"),
    "weights-linked-to-original",
)
STOPPED = Text("The model was not run: {why}", "没有运行模型：{why}")


def verify(
    model: PathOrId,
    *,
    against: PathOrId | None = None,
    adapter: PathOrId | None = None,
    data: PathOrId | None = None,
    dtype: str | None = None,
    length: int | None = None,
    trust_remote_code: bool = False,
    language: Language | None = None,
    progress: StageProgress = silent,
) -> Verification:
    """Run `model` and report what is wrong with it. With `against`, the `adapter` is one that it should hold."""
    language = language or default_language()
    if dtype not in (None, *FLOAT_DTYPES):
        choices = ", ".join(FLOAT_DTYPES)
        raise DoctorError(f"dtype must be one of {choices}, not {dtype!r}", f"dtype 只能是 {choices}，不能是 {dtype!r}")
    if length is not None and (data is None or length < 2):
        raise DoctorError(
            "--length needs --data, and must be 2 or more", "--length 需要与 --data 一起使用，且不能小于 2"
        )
    if against is not None and _gguf_file(against):
        raise DoctorError(
            f"{against} is a GGUF file; --against takes the model's folder that it was made from",
            f"{against} 是 GGUF 文件；--against 需要的是生成它所用的模型目录",
        )
    if path := _gguf_file(model):
        _refuse_options_for_running(against, adapter, data, dtype)
        return _verify_gguf(str(model), path, against, adapter, trust_remote_code, progress).report(language)
    folder = _model_folder(model, trust_remote_code)
    original_folder = None if against is None else _model_folder(against, trust_remote_code)
    adapter_folder = None if adapter is None else folder_of(adapter)
    records = [] if data is None else read_data(user_path(data))
    verdicts = Verdicts(str(model), _checked(model, against, adapter, language))
    try:
        with needing_libraries():
            from .examination import Examination, Request

            request = Request(folder, original_folder, adapter_folder, records, dtype, length, trust_remote_code)
            Examination(request, verdicts, progress).carry_out()
    except DoctorError as refusal:
        if not any(found.severity == "error" for found in verdicts.checked):
            raise
        verdicts.lines.append(STOPPED.format(why=refusal.text))
    return verdicts.report(language)


def _gguf_file(name: PathOrId) -> Path | None:
    """The file itself, or the one model in a folder of GGUF files. Ollama's files have no suffix."""
    path = user_path(name)
    if path.is_file():
        with path.open("rb") as file:
            return path if is_gguf(path) or file.read(4) == b"GGUF" else None
    if path.suffix.lower() == ".gguf" and not path.exists():
        raise DoctorError(f"{name} does not exist", f"{name} 不存在")
    models = gguf_models(path) if str(name) else []
    if len(models) > 1:
        names = some([model.name for model in models])
        raise DoctorError(
            f"{name} holds several GGUF models ({names.en}); name one",
            f"{name} 中有多个 GGUF 模型（{names.zh}），请指定一个",
        )
    return next(iter(models), None)


def _refuse_options_for_running(against: object, adapter: object, data: object, dtype: object) -> None:
    for option, value in (("--data", data), ("--dtype", dtype)):
        if value is not None:
            raise DoctorError(
                f"{option} needs a model that verify runs, and a GGUF file is only read; use it on the original folder",
                f"{option} 需要 verify 运行模型，而 GGUF 文件只会被读取；请对原模型目录使用该选项",
            )
    if adapter is not None and against is None:
        raise DoctorError(
            "with a GGUF file, --adapter tells whether the file holds that adapter, and needs --against BASE",
            "对于 GGUF 文件，--adapter 用于判断文件中是否含有该适配器，需要同时给出 --against 基座",
        )


def _verify_gguf(
    name: str,
    path: Path,
    against: PathOrId | None,
    adapter: PathOrId | None,
    trust_remote_code: bool,
    progress: StageProgress,
) -> Verdicts:
    original_folder, adapter_folder = (None if one is None else folder_of(one) for one in (against, adapter))
    verdicts = Verdicts(name, [])
    weights = probe_gguf(name, path).weights  # before torch is imported, for a quick answer
    assert weights
    verdicts.judge(CORRUPT, [*file_faults(weights.damaged), *listed("error", weights.absent, "absent", "不存在")])
    if verdicts.has_errors:
        return verdicts
    try:
        with needing_libraries():
            from .examination import Request
            from .gguf.examination import examine_gguf

            examine_gguf(
                Request(path, original_folder, adapter_folder, [], None, None, trust_remote_code), verdicts, progress
            )
    except DoctorError as refusal:
        if not verdicts.has_errors:  # what was not compared must not look like a pass
            raise
        verdicts.lines.append(refusal.text)
    return verdicts


def _model_folder(name: PathOrId, trust_remote_code: bool) -> Path:
    folder = folder_of(name)
    if not (folder / "config.json").is_file():
        raise DoctorError(
            f"{name} has no config.json, so it is not a model. "
            "For an adapter, run `glm-doctor verify BASE --adapter DIR`",
            f"{name} 中没有 config.json，不是模型目录。如果是适配器，请运行 `glm-doctor verify 基座 --adapter 目录`",
        )
    config = read_settings(folder / "config.json")
    if re.search("Classification|MaskedLM|QuestionAnswering", str(config.get("architectures"))):
        raise DoctorError(f"{name} is not a model that writes text", f"{name} 不是生成文本的模型")
    if "auto_map" in config | read_settings(folder / "tokenizer_config.json") and not trust_remote_code:
        raise DoctorError(
            f"{name} has its own code, and verify runs it; add --trust-remote-code if you trust it",
            f"{name} 带有自己的代码，verify 会运行这些代码；如果信任它，请加上 --trust-remote-code",
        )
    return folder


def _checked(model: PathOrId, against: PathOrId | None, adapter: PathOrId | None, language: Language) -> list[Finding]:
    interpreter = probe_interpreter(None)
    first, *others = probe_targets([str(name) for name in (model, adapter) if name], interpreter.path)
    targets = (first if against is None else original.against(first, str(against)), *others)
    findings = diagnose(Facts(probe_environment(interpreter, targets), targets), language).findings
    found = (one for one in findings if one.area in AREAS or one.id == "non-finite-loss-or-logits")
    return [one for one in found if one.target and one.severity != "info" and one.id not in ONLY_LOADING]
