"""Failures of a script that was written for other libraries, or for another model."""

from __future__ import annotations

from collections.abc import Mapping

from glm_doctor_quant.common.text import Text, verbatim

from . import needs
from .signature import Clue, Sighting, clues, file_faults, signature_list

SIGNATURES, define = signature_list()

GLM_CLASSES = (
    "ChatGLMForConditionalGeneration",
    "ChatGLMModel",
    "GlmForCausalLM",
    "GlmModel",
    "Glm4ForCausalLM",
    "Glm4Model",
    "Glm4MoeForCausalLM",
    "BaichuanForCausalLM",
    "BaichuanModel",
)
MARKERS = ("130000", "130001", "130004", "150000", "150001", "150004", "151336", "151337", "64790", "64792", "64796")
NO_CONFIG = Text("absent, or it names no model", "不存在，或其中没有指明模型")


define(
    "model-path-or-hub-unreachable",
    Text("The model is not at that path, or the Hub cannot be reached", "该路径下没有模型，或无法连接 Hub"),
    Text(
        "A path that does not exist is taken for a Hub id. Or the Hub is blocked, and the model is not in the cache.",
        "不存在的路径会被当作 Hub id；或者 Hub 无法访问，而缓存中也没有该模型。",
    ),
    Text(
        "Give the absolute path of the folder that has config.json (in Python on Windows, as `r'D:\\...'`). Without the Hub, download from ModelScope or a mirror that you trust.",
        "请给出含有 config.json 的目录的绝对路径（Windows 上在 Python 中写成 `r'D:\\...'`）。无法访问 Hub 时，可从 ModelScope 或你信任的镜像下载。",
    ),
    Text("Passing `repo_type`, as the message suggests.", "按报错提示传入 `repo_type`。"),
    area="model",
    log=(
        *clues(
            "'namespace/repo_name': '{path}'",
            "Incorrect path_or_model_id: '{path}'",
            "Can't load the configuration of '{path}'",
            "Can't load tokenizer for '{path}'",
            detail=Text("It looked for {path}.", "查找的位置是 {path}。"),
        ),
        *clues(
            "Repo id must be in the form",
            "Repo id must use alphanumeric chars",
            "We couldn't connect to 'http",
            "does not appear to have a file named config.json",
            "is not a local folder and is not a valid model identifier",
            "Can't load config for",
            "LocalEntryNotFoundError",
        ),
        *clues(
            "HTTPSConnectionPool(host='huggingface.co'",
            "ConnectionPool(host='cdn-lfs",
            "RepositoryNotFoundError",
            wrapper=True,
        ),
    ),
    in_target=lambda environment, target: file_faults(
        {"config.json": NO_CONFIG} if target.kind == "code" and target.weights else {}
    ),
)

define(
    "remote-code-not-trusted",
    Text("The model's own code was not allowed to run", "没有允许运行模型自带的代码"),
    Text(
        "ChatGLM and Baichuan are not built into transformers. On Windows, the question that it would ask fails on `SIGALRM`.",
        "transformers 没有内置 ChatGLM 和 Baichuan。在 Windows 上，它本应弹出的询问会因 `SIGALRM` 而失败。",
    ),
    Text(
        "If you trust the folder, pass `trust_remote_code=True` for the model, the tokenizer and the config. `glm-doctor convert` writes a copy that needs no code.",
        "如果你信任该目录，加载模型、分词器和配置时都传入 `trust_remote_code=True`。`glm-doctor convert` 可以生成不需要自带代码的副本。",
    ),
    log=clues(
        "contains custom code which must be executed to correctly load the model. You can inspect the repository content at {where} Please pass the argument",
        "requires you to execute the configuration file in that repo",
        "requires you to execute the tokenizer file in that repo",
        "requires you to execute the modeling file in that repo",
        unless=("Trying to load config.json instead", "hf-to-gguf:Failed to load model config"),  # llama.cpp goes on
    ),
    repairs=("trust-the-models-code",),
)

define(
    "model-chat-method-missing",
    Text("The model has no `chat` or `stream_chat`", "模型没有 `chat` 或 `stream_chat` 方法"),
    Text(
        "GLM-4's code dropped them in July 2024, and native GLM never had them. The earliest ChatGLM-6B code lacks `stream_chat`.",
        "GLM-4 的代码在 2024 年 7 月删除了它们，原生 GLM 从来就没有。最早的 ChatGLM-6B 代码则没有 `stream_chat`。",
    ),
    Text(
        "For GLM-4, call `tokenizer.apply_chat_template` and `model.generate`, with a `TextIteratorStreamer` to stream. For ChatGLM-6B, take the current .py files.",
        "GLM-4 请改用 `tokenizer.apply_chat_template` 和 `model.generate`，流式输出用 `TextIteratorStreamer`。ChatGLM-6B 请换用最新的 .py 文件。",
    ),
    Text(
        "Changing transformers, or pasting in the old method, which brings stream-generate-private-api.",
        "更换 transformers，或把旧方法粘贴回去：随之而来的是 stream-generate-private-api。",
    ),
    log=tuple(
        Clue(f"{model}' object has no attribute '{method}'")
        for model in GLM_CLASSES
        for method in ("stream_chat", "chat", "stream_generate")
    ),
)

define(
    "script-model-generation-mismatch",
    Text("The script was written for another generation of the model", "脚本是为另一代模型编写的"),
    Text(
        "Each generation has the same class names and other members: `lm_head` is ChatGLM-6B's (later `output_layer`), `build_prompt` ChatGLM2's, `build_chat_input` ChatGLM3's.",
        "各代模型的类名相同，成员却不同：`lm_head` 属于 ChatGLM-6B（之后叫 `output_layer`），`build_prompt` 属于 ChatGLM2，`build_chat_input` 属于 ChatGLM3。",
    ),
    Text(
        "Use the script of the model's own generation. If it is that one, the tokenizer's file is an early one: take the current one.",
        "请使用与模型同一代的脚本。如果脚本没有用错，说明分词器文件是早期版本：请换用最新的。",
    ),
    Text("Downgrading transformers.", "降级 transformers。"),
    log=(
        *(
            Clue(f"Tokenizer{gap} has no attribute '{name}'")
            for gap in ("' object", "")
            for name in (
                "build_prompt",
                "build_chat_input",
                "build_single_message",
                "build_inputs_for_generation",
                "get_command",
            )
        ),
        Clue("ChatGLMForConditionalGeneration' object has no attribute 'lm_head'"),
        *(
            Clue(f"ChatGLMModel' object has no attribute '{name}'")
            for name in ("layers", "encoder", "word_embeddings", "output_layer", "embedding", "lm_head")
        ),
    ),
)


def _which_marker(values: Mapping[str, str]) -> Text:
    if values["id"].startswith("15000"):
        return Text(
            "{id} is an id from before ChatGLM-6B cut its vocabulary in April 2023, so the files are of two revisions.",
            "{id} 是 ChatGLM-6B 在 2023 年 4 月缩减词表之前的 id，说明文件来自两个不同的版本。",
        ).format(**values)
    return Text(
        "An input lacks the marker {id}: truncation or the collator has dropped it.",
        "某条输入缺少标记 {id}：它被截断或被 collator 丢掉了。",
    ).format(**values)


define(
    "special-token-not-in-list",
    Text("The input lacks a marker that the code searches for", "输入中缺少代码要查找的标记"),
    Text(
        "Code, config and tokenizer are of different revisions or generations; or truncation dropped `[gMASK]`, `<sop>` or the assistant's marker.",
        "代码、配置和分词器来自不同的版本或不同的代；或者截断时丢掉了 `[gMASK]`、`<sop>` 或 assistant 标记。",
    ),
    Text(
        "Take every file from one revision. Truncate the text first, then add the markers with the tokenizer's `build_inputs_with_special_tokens` or chat template.",
        "所有文件都取自同一个版本。先截断文本，再用分词器的 `build_inputs_with_special_tokens` 或对话模板加上标记。",
    ),
    Text("Editing the number in the source until the error moves.", "反复修改源码中的数字，直到报错换了位置。"),
    area="model",
    log=(
        Clue("ValueError: {id} is not in list", when=lambda values: values["id"] in MARKERS, detail=_which_marker),
        *(Clue(f"{id} is not in list") for id in MARKERS),
        Clue("None is not in list", also=("bos_token_id", "chatglm", "ptuning")),
        Clue("You have to add either [MASK] or [gMASK] in your input"),
    ),
    in_target=lambda environment, target: [Sighting("error", fault) for fault in target.foreign_ids],
    target_needs=(needs.MODEL, *needs.MODEL_CODE),
)

define(
    "prefix-encoder-missing",
    Text("The model has no P-tuning prefix", "模型没有 P-tuning 前缀"),
    Text(
        "It was built from a config without `pre_seq_len`, or its code has no `PrefixEncoder`: the first ChatGLM-6B and ChatGLM2 revisions, and GLM-4.",
        "构建模型所用的配置没有 `pre_seq_len`，或者它的代码没有 `PrefixEncoder`（最早的 ChatGLM-6B、ChatGLM2，以及 GLM-4）。",
    ),
    Text(
        "Set `config.pre_seq_len` and pass that config to `from_pretrained`. For early code, take the current .py files; the weights can stay.",
        "设置 `config.pre_seq_len`，并把该配置传给 `from_pretrained`。代码过旧时请换用最新的 .py 文件，权重不必更换。",
    ),
    Text("Changing transformers, or downloading the weights again.", "更换 transformers，或重新下载权重。"),
    log=(Clue("object has no attribute 'prefix_encoder'"),),
)

define(
    "script-needs-gpu",
    Text("The script moves the model to a GPU, and none can be used", "脚本要把模型移到 GPU，但没有可用的 GPU"),
    Text(
        "It calls `.cuda()`, or names a CUDA device, without asking whether there is one.",
        "它没有先判断是否有 GPU，就调用了 `.cuda()` 或指定了 CUDA 设备。",
    ),
    Text(
        'To run on this machine\'s CPU, take the call out, or write `"cpu"` for the device; a repaired model runs and quantizes there.',
        '要在本机 CPU 上运行，请去掉该调用，或把设备改为 `"cpu"`；修复后的模型可以在 CPU 上运行和量化。',
    ),
    Text(
        "Installing a CUDA build of torch on a machine with no NVIDIA card.",
        "在没有 NVIDIA 显卡的机器上安装 CUDA 版 torch。",
    ),
    in_target=lambda environment, target: [
        Sighting("warning", verbatim(place)) for place in target.cuda_calls if environment.is_cpu_only
    ],
    target_needs=(*needs.SCRIPT_CODE, needs.DEVICE),
)


define(
    "project-carries-model-code",
    Text("The project has its own, unrepaired copy of a model's code", "项目自带一份未修复的模型代码"),
    Text(
        "Scripts import such a copy, or write it over a model that they save, which undoes that model's repairs.",
        "脚本会导入这份副本，或用它覆盖保存出的模型，使该模型的修复失效。",
    ),
    Text("Repair the copy too: see the findings for its files.", "请同时修复这份副本：见针对其中文件的各项结果。"),
    in_target=lambda environment, target: [Sighting("warning", verbatim(folder)) for folder in target.carried_code],
    target_needs=(needs.PROJECT, needs.ALL_SCRIPTS),
)

define(
    "script-unreadable",
    Text("A script or its arguments could not be examined", "有脚本或参数文件无法检查"),
    Text(
        "It cannot be parsed or compiled, so any fault in it is neither found nor repaired.",
        "该文件无法解析或编译，因此其中的问题既不会被发现，也不会被修复。",
    ),
    Text(
        "Correct what the evidence names. If the syntax is that of a later Python, install glm-doctor in that Python.",
        "请按依据中的说明修改。如果它使用了更新版本 Python 的语法，请把 glm-doctor 安装到那个 Python 中。",
    ),
    in_target=lambda environment, target: [
        Sighting("warning", verbatim(f"{name}: {cause}")) for name, cause in target.passed_over.items()
    ],
    target_needs=needs.SCRIPT_CODE,
)
