"""A serving engine that is older than the model."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

from glm_doctor_quant.common.text import Text

from ...facts.engines import Engine
from ...facts.environment import Environment
from ...facts.target import Target
from .. import needs
from ..signature import Clue, Sighting, clues, signature_list

SIGNATURES, define = signature_list()

ENGINES = VLLM, SGLANG, MLX, LLAMA_CPP, OLLAMA = "vLLM", "SGLang", "mlx-lm", "llama.cpp", "Ollama"


class Support(NamedTuple):
    names: tuple[str, ...]  # the architecture, the model type, and any other spelling in GGUF
    since: tuple[str, str, str, str, str]  # for each of ENGINES, a release from which it is listed; "" for none known
    parser: str | None = None


SUPPORT = (
    Support(("ChatGLMModel", "chatglm"), ("0.4.2", "0.4.6", "", "b3337", "0.2.0")),
    Support(("GlmForCausalLM", "glm"), ("0.6.5", "", "0.28.0", "", "")),
    Support(("Glm4ForCausalLM", "glm4"), ("0.8.4", "0.4.9.post4", "0.23.0", "b5649", "0.6.6")),
    Support(("Glm4vForConditionalGeneration", "glm4v"), ("0.9.2", "0.5.1", "", "", "")),
    Support(
        ("Glm4MoeForCausalLM", "glm4_moe", "glm4moe"), ("0.10.0", "0.4.9.post5", "0.27.1", "b6085", "0.11.5"), "glm45"
    ),
    Support(("Glm4vMoeForConditionalGeneration", "glm4v_moe"), ("0.10.1", "0.5.1", "", "", ""), "glm45"),
    Support(
        ("Glm4MoeLiteForCausalLM", "glm4_moe_lite", "glm4moelite"), ("0.15.0", "0.5.8", "0.30.4", "", "0.14.3"), "glm47"
    ),
    Support(("GlmAsrForConditionalGeneration", "glmasr"), ("0.14.0", "0.5.7", "", "", "")),
    Support(("GlmOcrForConditionalGeneration", "glm_ocr", "glmocr"), ("0.16.0", "0.5.9", "", "", "0.15.5")),
    Support(("GlmMoeDsaForCausalLM", "glm_moe_dsa"), ("0.16.0", "0.5.9", "0.30.7", "", "")),
    Support(("glm45",), ("0.10.1", "0.4.9.post5", "", "", "")),
    Support(("glm47",), ("0.14.0", "0.5.7", "", "", "")),
)
GENERATES = ("ForCausalLM", "ForConditionalGeneration")

HAS_IT = Text("{name} is in {releases}, and in later releases.", "{releases} 及更新的版本支持 {name}。")
NONE_KNOWN = Text(
    "glm-doctor knows of no release that has {name}. If the newest one lacks it too, use another engine.",
    "glm-doctor 不知道哪个版本支持 {name}。如果最新版也不支持，请换用其他引擎。",
)
LACKS = Text("{engine} does not list {name}", "{engine} 的支持列表中没有 {name}")
FALLS_BACK = Text(
    "{engine} does not list {name}, and can only try transformers' code for it",
    "{engine} 的支持列表中没有 {name}，只能尝试改用 transformers 的实现",
)
LACKS_PARSER = Text(
    "{engine} has no {name} parser for this model's tool calls and reasoning",
    "{engine} 没有 {name} 解析器，无法解析该模型的工具调用和思考内容",
)


def _support(name: str | None) -> Support | None:
    return next((row for row in SUPPORT if name in row.names), None)


def _releases_with(name: str, engines: tuple[str, ...]) -> list[str]:
    row = _support(name)
    since = dict(zip(ENGINES, row.since)) if row else {}
    return [f"{engine} {since[engine]}" for engine in engines if since.get(engine)]


def _advice(engines: tuple[str, ...], values: Mapping[str, str]) -> Text:
    name = re.split(r"[^\w.-]", values["name"])[0]
    releases = _releases_with(name, engines)
    return HAS_IT.format(name=name, releases=", ".join(releases)) if releases else NONE_KNOWN.format(name=name)


def _model_clues(engines: tuple[str, ...], *texts: str) -> tuple[Clue, ...]:
    return clues(*texts, when=_is_a_name, detail=partial(_advice, engines))


def _common_clues(engines: tuple[str, ...], text: str, marks: tuple[str, ...]) -> tuple[Clue, ...]:
    """Words that any program could print. They need a mark of the engine, or a GLM's name and no other's frames."""
    advice = partial(_advice, engines)
    return (
        Clue(text, also=marks, when=_is_a_name, detail=advice),
        Clue(text, also=marks, alone=True, when=lambda values: "glm" in values["name"].lower(), detail=advice),
    )


def _is_a_name(values: Mapping[str, str]) -> bool:
    return bool(re.fullmatch(r"[\w.-]+(?:', '\w+)*", values["name"]))


def _is_a_later_parser(values: Mapping[str, str]) -> bool:
    """Not a typing mistake, and not an old name that the engine has dropped for a later one."""
    offered = re.findall(r"\bglm\d\d\b", values.get("offered", ""))
    return bool(re.fullmatch(r"glm\d\d", values["name"])) and all(name < values["name"] for name in offered)


def _too_old(environment: Environment, target: Target) -> Iterator[Sighting]:
    for engine in environment.installation.engines:
        yield from _lacks(engine, environment, target)


def _lacks(engine: Engine, environment: Environment, target: Target) -> Iterator[Sighting]:
    goes_by_architecture = engine.name in (VLLM, SGLANG)
    name = next(iter(target.architectures), None) if goes_by_architecture else target.model_type
    if not name:
        return
    row = _support(name)

    def sighting(words: Text, lacking: str, is_needed: bool = True) -> Sighting:
        evidence = words.format(engine=f"{engine.name} {engine.version or ''}".strip(), name=lacking)
        return Sighting("warning" if is_needed else "info", evidence, _advice((engine.name,), {"name": lacking}))

    if {name, *target.architectures} & {*engine.models}:
        if goes_by_architecture and row and row.parser and row.parser not in engine.parsers:
            yield sighting(LACKS_PARSER, row.parser)
        return
    # A model that came after the table may be newer than the engine. GGUF's name for it is unknown.
    is_new = not row and target.model_type not in needs.NOT_BUILT_IN and engine.name not in (LLAMA_CPP, OLLAMA)
    if _releases_with(name, (engine.name,)) or (is_new and any(it.endswith(GENERATES) for it in target.architectures)):
        falls_back = engine.can_fall_back and environment.installation.model_types.get(target.model_type or "")
        yield sighting(FALLS_BACK if falls_back else LACKS, name, is_needed=not falls_back)


define(
    "engine-too-old",
    Text("The serving engine does not know this model", "推理引擎不认识这个模型"),
    Text(
        "An engine has its own code and parsers for each model. They come in a release after the model's.",
        "推理引擎要为每种模型单独实现代码和解析器，它们在模型发布之后的版本中才有。",
    ),
    Text(
        "To serve the model with this engine, upgrade it, or the application that carries it. Give vLLM or SGLang an environment of its own, because each pins torch.",
        "要用这个引擎部署该模型，请升级它（或内置它的应用）。vLLM 和 SGLang 会固定 torch 的版本，请装在单独的环境中。",
    ),
    Text(
        "Editing `architectures` or `model_type` in config.json.",
        "修改 config.json 中的 `architectures` 或 `model_type`。",
    ),
    area="model",
    log=(
        *_model_clues(
            (VLLM, SGLANG),
            "Model architectures ['{name}'] are not supported for now",
            "Error: {name} has no vLLM implementation and the Transformers implementation is not compatible",
            "Error: {name} has no SGLang implementation and the Transformers implementation is not compatible",
            "The Transformers implementation of '{name}' is not compatible with vLLM",
            "Cannot find model module. '{name}' is not a registered model",
        ),
        *_common_clues((MLX,), "Model type {name} not supported", ("mlx_lm",)),
        *_common_clues(
            (LLAMA_CPP, OLLAMA),
            "unknown model architecture: '{name}'",
            ("error loading model", "llama_model_load", "ollama", "gguf"),
        ),
        *_model_clues((LLAMA_CPP,), "hf-to-gguf:Model {name} is not supported"),
        *_common_clues((LLAMA_CPP,), "NotImplementedError: Architecture '{name}' not supported", ("gguf",)),
        Clue("unknown pre-tokenizer type: '{name}'"),
        Clue("requires a newer version of Ollama"),
        Clue("this model is not supported by your version of Ollama"),
        Clue(
            'Error: unsupported architecture "{name}"',
            when=lambda values: values["name"].endswith((*GENERATES, "Model")),
            detail=Text(
                "Ollama imports few architectures from safetensors. Convert the model to GGUF with "
                "`glm-doctor convert FOLDER --out MODEL.gguf`, and import the Modelfile that it writes.",
                "Ollama 只能从 safetensors 导入少数几种架构。请先用 `glm-doctor convert FOLDER --out MODEL.gguf` "
                "把模型转换为 GGUF，再导入它生成的 Modelfile。",
            ),
        ),
        *clues(
            "-parser: invalid choice: '{name}' (choose from {offered}",
            "invalid tool call parser: {name} (chose from {offered}",
            "Reasoning parser '{name}' not found. Available parsers: {offered}",
            "tool helper: '{name}' not found in tool_parsers",
            "Unsupported tool_call_parser: {name}",
            when=_is_a_later_parser,
            detail=partial(_advice, (VLLM, SGLANG)),
        ),
    ),
    in_target=_too_old,
    target_needs=(
        needs.MODEL,
        needs.Need(
            lambda environment, target: environment.installation.engines,
            Text("no serving engine was found", "没有找到推理引擎"),
            leaves_a_gap=False,
        ),
    ),
)

define(
    "gguf-converter-failed",
    Text("llama.cpp's converter cannot read this folder", "llama.cpp 的转换脚本无法读取这个目录"),
    Text(
        "It knows each model only as it was published. It fails on int4 weights, on an adapter that is not merged, and on a tokenizer or config.json in another form.",
        "它只认识各模型发布时的形式，遇到 int4 权重、未合并的适配器，或者形式不同的分词器和 config.json 就会失败。",
    ),
    Text(
        "For a GLM, Baichuan, Llama or Qwen text model, run `glm-doctor convert FOLDER --out MODEL.gguf`. With an adapter, run `glm-doctor merge BASE ADAPTER --out MODEL.gguf`. For other models, try the newest llama.cpp.",
        "GLM、Baichuan、Llama 或 Qwen 的文本模型，请运行 `glm-doctor convert FOLDER --out MODEL.gguf`；带适配器时请运行 `glm-doctor merge BASE ADAPTER --out MODEL.gguf`。其他模型请尝试最新的 llama.cpp。",
    ),
    Text(
        "Editing the converter so that it skips the tensor or takes another pre-tokenizer. The file then loads, and answers wrongly.",
        "修改转换脚本，让它跳过该张量或改用别的预分词器：文件能加载，但回答是错的。",
    ),
    area="model",
    log=(
        *clues("ValueError: Can not map tensor '", "NotImplementedError: BPE pre-tokenizer was not recognized"),
        Clue("KeyError: 'vocab_size'", also=("in set_vocab",)),
    ),
)
