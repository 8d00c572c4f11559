"""Failures of a model folder's files."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from glm_doctor_fixes import WITHOUT_PAIRS, write_merges_as_text
from glm_doctor_quant.common.text import Text, verbatim

from ...facts.environment import Environment
from ...facts.live import LiveModel
from ...facts.target import Target
from .. import needs
from ..signature import Clue, Sighting, clues, file_faults, signature_list, some

SIGNATURES, define = signature_list()

REFRESH = "refresh-repairs"  # every plan writes the blocks and helpers anew, so this is not in the registry
CODE_FILE = re.compile(r"(_chatglm|_baichuan|quantization|quantizer)\.py$")
CODE_MODULE = re.compile(r"\.((modeling|tokenization|configuration|generation)_\w+|quantization|quantizer|visual)$")

TOKENIZER_OF_ANOTHER_MODEL = define(
    "tokenizer-of-another-model",
    Text("A tokenizer file belongs to another model", "有分词器文件属于另一个模型"),
    Text(
        "Models of different generations use the same file names, so their files get mixed. The tokenizer then fails to load, or gives ids that mean other words to these weights.",
        "不同代的模型使用相同的文件名，因此文件容易混用。分词器会无法加载，或者给出的 id 对这份权重来说是别的词。",
    ),
    Text(
        "Copy the tokenizer's files again, all from the model that these weights come from: its code, tokenizer_config.json and the vocabulary file. If they are from that model already, then config.json or the modeling file is not.",
        "从这份权重所属的模型重新复制全部分词器文件：分词器代码、tokenizer_config.json 和词表文件。如果它们本来就来自该模型，那么不属于它的是 config.json 或 modeling 文件。",
    ),
    Text(
        "Renaming the class, editing `auto_map`, resizing the embeddings, or clearing the cache.",
        "给类改名、修改 `auto_map`、调整词嵌入的大小，或清空缓存。",
    ),
    area="model",
    leads_to=("dynamic-module-cache-race", "tokenizer-model-file-corrupt", "token-id-out-of-range"),
    in_target=lambda environment, target: file_faults(target.foreign_tokenizer),
    target_needs=(needs.MODEL, needs.VOCABULARY, needs.COMPARED_VOCABULARY, needs.ALL_CODE),
)

define(
    "auto-map-class-missing",
    Text("config.json names a class that its file does not have", "config.json 指定的类在对应文件中不存在"),
    Text(
        "The file is another model's, or older than config.json. Models of different generations use the same file names.",
        "该文件属于另一个模型，或者比 config.json 更旧。不同代的模型使用相同的文件名。",
    ),
    Text(
        "Copy config.json and the .py files again, all from the model that these weights come from.",
        "从这份权重所属的模型重新复制 config.json 和全部 .py 文件。",
    ),
    Text("Renaming the class, or clearing the cache.", "给类改名，或清空缓存。"),
    area="model",
    leads_to=("dynamic-module-cache-race",),
    in_code="error",
    code_needs=(needs.MODEL, needs.OWN_CODE, needs.ALL_CODE),
)

define(
    "tokenizer-model-file-corrupt",
    Text("The tokenizer's vocabulary file is missing or damaged", "分词器的词表文件缺失或已损坏"),
    Text(
        "It was not copied with the model, or the repository was cloned without Git LFS.",
        "它没有随模型一起复制，或者克隆仓库时没有启用 Git LFS。",
    ),
    Text(
        "Copy it from the base model; in a git clone, run `git lfs pull`.",
        "从基座模型复制该文件；如果是 git 克隆的目录，运行 `git lfs pull`。",
    ),
    Text("Changing sentencepiece, protobuf or transformers.", "更换 sentencepiece、protobuf 或 transformers。"),
    area="model",
    log=(
        *clues("model_proto->ParseFromArray", "could not parse ModelProto from", "Internal: unk is not defined"),
        Clue("Error parsing message", also=("ParseFromString", "sentencepiece")),
        Clue("TypeError: not a string", also=("LoadFromFile",)),
        Clue("stat: path should be string", also=("tokenization_chatglm", "tokenization_baichuan")),
    ),
    in_target=lambda environment, target: file_faults(target.vocabulary_faults),
    target_needs=(needs.MODEL, needs.VOCABULARY),
)

define(
    "file-not-utf8",
    Text("A model file is not plain UTF-8", "模型文件不是不带 BOM 的 UTF-8"),
    Text(
        "An editor saved it with a byte-order mark or in another encoding, which transformers cannot read.",
        "编辑器保存时加了 BOM 或用了其他编码，transformers 无法读取。",
    ),
    Text("Save the file as UTF-8 without a byte-order mark.", "把该文件另存为不带 BOM 的 UTF-8。"),
    log=clues(
        "invalid non-printable character U+FEFF",
        "Unexpected UTF-8 BOM",
        also=("transformers_modules", "in from_pretrained"),
    ),
    in_code="error",
    code_needs=(needs.MODEL, needs.ALL_CODE),
    affects={"code-with-bom": ">=4.51", "other": ""},
    repairs=("save-as-utf8",),
)


define(
    "remote-code-file-missing-or-broken",
    Text("A file of the model's code is missing or is not Python", "模型代码文件缺失，或不是有效的 Python"),
    Text(
        "The model was saved without its code, or a web page was downloaded in the file's place.",
        "保存模型时没有带上代码，或者下载到的是网页而不是源文件。",
    ),
    Text(
        "Copy the .py files from the base model into the folder, then run `glm-doctor check` on it.",
        "把基座模型的 .py 文件复制到该目录，再对它运行 `glm-doctor check`。",
    ),
    Text("Training again, or `pip install` of the file's name.", "重新训练，或用 `pip install` 安装同名的包。"),
    log=(
        *clues(
            "does not appear to have a file named {file}.py",
            "Could not locate the {file}.py inside",
            when=lambda values: bool(re.fullmatch(r"(?!glm_doctor_)[\w./-]+", values["file"])),
            detail=Text("The file is {file}.py.", "缺少的文件是 {file}.py。"),
        ),
        *clues(
            "SyntaxError: invalid",
            "SyntaxError: leading zeros",
            also=("_chatglm.py, line 1", "_baichuan.py, line 1", "<!DOCTYPE html>", "quantization.py, line 1"),
            unless=("U+FEFF",),
        ),
        Clue(
            "No such file or directory: '{file}'",
            when=lambda values: bool(CODE_FILE.search(values["file"])) and "transformers_modules" not in values["file"],
        ),
    ),
    in_code="error",
    in_target=lambda environment, target: file_faults(target.unreadable),
    target_needs=(needs.OWN_CODE, needs.ALL_CODE),
    code_needs=(needs.OWN_CODE, needs.ALL_CODE),
    repairs=("own-quantization",),
)


def _code_elsewhere(environment: Environment, target: Target) -> Iterator[Sighting]:
    for repository in target.code_elsewhere:
        words = Text("the code of {id} is not in the folder, and was not examined", "{id} 的代码不在目录中，未做检查")
        yield Sighting("warning", words.format(id=repository))


define(
    "auto-map-points-at-hub",
    Text("The folder loads its code from the Hub", "该目录从 Hub 加载代码"),
    Text(
        "Its `auto_map` names a repository, so the code in the folder, repaired or not, is ignored.",
        "`auto_map` 指向一个仓库，因此目录中的代码无论是否修复都不会被使用。",
    ),
    Text(
        "Copy that repository's .py files into the folder and run `glm-doctor check` on it again.",
        "把该仓库的 .py 文件复制到目录中，再对它运行 `glm-doctor check`。",
    ),
    in_code="warning",
    in_target=_code_elsewhere,
    target_needs=(needs.MODEL, needs.OWN_CODE),
    code_needs=(needs.MODEL, needs.OWN_CODE),
    repairs=("use-local-code",),
)


def _names_a_file(values: Mapping[str, str]) -> bool:
    return bool(CODE_MODULE.search(values["name"]))


def _names_a_folder(values: Mapping[str, str]) -> bool:
    return values["name"].startswith(".") and not _names_a_file(values)


def _dotted_name(environment: Environment, target: Target) -> Iterator[Sighting]:
    name = Path(target.directory).name
    if target.kind == "model" and target.code_files and "." in name and environment.has("transformers", "<4.57"):
        yield Sighting("error", verbatim(f"{name}; {environment.stated('transformers')}"))


define(
    "dynamic-module-bad-path",
    Text("The folder's name cannot be a module's name", "目录名不能用作模块名"),
    Text(
        "transformers imports the model's code under the folder's name, and before 4.57 a dot splits it.",
        "transformers 用目录名作为模型代码的模块名，4.57 之前名字会在点号处被截断。",
    ),
    Text(
        "Rename the folder without dots, or call `glm_doctor.preflight()` before loading.",
        "把目录改成不含点号的名字，或在加载前调用 `glm_doctor.preflight()`。",
    ),
    Text("`pip install transformers_modules`.", "`pip install transformers_modules`。"),
    area="model",
    log=(
        Clue("No module named 'transformers_modules{name}'", when=_names_a_folder),
        # Elsewhere the bare name is a worker that unpickles the model's classes without the cache on its path.
        Clue("No module named 'transformers_modules'", also=("in get_class_in_module",)),
    ),
    in_target=_dotted_name,
    target_needs=(needs.MODEL, needs.OWN_CODE, needs.ALL_CODE, needs.TRANSFORMERS),
)


def _racy_cache(environment: Environment, target: Target) -> Iterator[Sighting]:
    if target.kind == "model" and target.code_files and environment.has("transformers", "<4.28"):
        yield Sighting("warning", verbatim(environment.stated("transformers")))


define(
    "dynamic-module-cache-race",
    Text("Processes trip over each other in the cache of the model's code", "多个进程同时读写模型代码的缓存而互相干扰"),
    Text(
        "Each rank copies the code to `transformers_modules` while another imports it, worst before transformers 4.28. If it fails every time, a cached file is empty or half written, or the folder has another model's file.",
        "每个进程都会把代码复制到 `transformers_modules`，而其他进程正在导入它，transformers 4.28 之前尤其严重。如果每次都失败，说明某个缓存文件是空的或只写了一半，或者目录中混入了其他模型的文件。",
    ),
    Text(
        "Delete that model's folder under `transformers_modules`, and load the model once in a single process before the job. Or give each rank its own HF_MODULES_CACHE. If a single process fails too, run `glm-doctor check FOLDER`.",
        "删除 `transformers_modules` 下该模型的目录，并在任务开始前用单个进程加载一次模型；或者给每个进程设置各自的 HF_MODULES_CACHE。如果单个进程也会失败，请运行 `glm-doctor check 目录`。",
    ),
    Text("Retrying in a loop, or deleting the whole Hugging Face cache.", "循环重试，或删除整个 Hugging Face 缓存。"),
    log=(
        Clue("No module named 'transformers_modules{name}'", when=_names_a_file),
        Clue("module 'transformers_modules.{name}' has no attribute"),
        Clue(
            "No such file or directory: '{file}'",
            when=lambda values: "transformers_modules" in values["file"] and values["file"].endswith(".py"),
        ),
    ),
    in_target=_racy_cache,
    target_needs=(needs.MODEL, needs.OWN_CODE, needs.ALL_CODE, needs.TRANSFORMERS),
)


def _no_tokenizer(environment: Environment, target: Target) -> Iterator[Sighting]:
    if target.kind == "model" and target.code_files and not target.has_tokenizer_settings:
        yield Sighting("warning", Text("there is no tokenizer_config.json", "没有 tokenizer_config.json"))


define(
    "auto-map-entry-missing",
    Text("The folder does not say which class to load", "目录中没有声明要加载哪个类"),
    Text(
        "Early ChatGLM configs map `AutoModel` and not `AutoModelForCausalLM`. For a tokenizer, tokenizer_config.json is absent or has no `auto_map`.",
        "早期 ChatGLM 的配置只映射了 `AutoModel`，没有 `AutoModelForCausalLM`。对分词器而言，则是 tokenizer_config.json 缺失或其中没有 `auto_map`。",
    ),
    Text(
        "Copy the base model's tokenizer files into the folder if they are absent, and load the model with a class that `auto_map` in config.json lists. Baichuan loads with `AutoModelForCausalLM` alone.",
        "如果目录中没有分词器文件，请从基座模型复制，并用 config.json 的 `auto_map` 中列出的类加载模型。Baichuan 只能用 `AutoModelForCausalLM` 加载。",
    ),
    Text("Changing transformers.", "更换 transformers。"),
    area="model",
    log=(
        # A built-in config has no `auto_map`: the script chose the wrong auto class.
        *clues(
            "to build an AutoTokenizer",
            "for this kind of AutoModel",
            unless=("Unrecognized configuration class <class 'transformers.models.",),
        ),
        Clue("Tokenizer does not exist or is not currently imported", also=("ChatGLM", "Baichuan")),
    ),
    in_code="warning",
    in_target=_no_tokenizer,
    target_needs=(needs.MODEL, needs.OWN_CODE, needs.ALL_CODE),
    code_needs=(needs.MODEL, *needs.MODEL_CODE),
    repairs=("complete-auto-map",),
)


def _unreadable_merges(environment: Environment, target: Target) -> Iterator[Sighting]:
    if target.has_paired_merges and environment.has("tokenizers", WITHOUT_PAIRS):
        version = environment.packages["tokenizers"]
        repair = write_merges_as_text.name if target.can_rewrite_merges else None
        yield Sighting("error", verbatim(f"tokenizer.json: merges; tokenizers {version}"), repair=repair)


define(
    "tokenizer-json-too-new",
    Text("tokenizer.json is too new for the installed tokenizers", "tokenizer.json 对当前的 tokenizers 来说太新了"),
    Text(
        "tokenizers 0.20, which comes with transformers 4.45, saves merges as pairs, and earlier releases cannot read them.",
        "随 transformers 4.45 安装的 tokenizers 0.20 把 merges 保存为二元组，更早的版本无法读取。",
    ),
    Text(
        "Upgrade transformers and tokenizers together.",
        "同时升级 transformers 和 tokenizers。",
    ),
    Text("Upgrading tokenizers alone, which transformers then refuses.", "只升级 tokenizers：transformers 会拒绝它。"),
    area="model",
    log=(
        Clue(
            "data did not match any variant of untagged enum",
            also=(
                "ModelWrapper",
                "TokenizerTypeWrapper",
                "NormalizerTypeWrapper",
                "NormalizerWrapper",
                "DecoderWrapper",
                "PostProcessorWrapper",
                "tokenizer",
            ),
        ),
    ),
    in_code="error",
    in_target=_unreadable_merges,
    target_needs=(needs.TOKENIZER_JSON, needs.installed("tokenizers")),
    code_needs=(needs.TOKENIZER_JSON, needs.installed("tokenizers")),
    repairs=("write-merges-as-text",),
)

define(
    "model-code-unrecognised",
    Text("Some model code was not recognised, and is left alone", "部分模型代码无法识别，保持原样"),
    Text(
        "It has a shape that no repair knows, such as a subclass of a built-in model, so it was neither checked nor repaired.",
        "它的结构不属于任何已知的修复（例如继承自内置模型），因此既未检查也未修复。",
    ),
    Text("Use the transformers release that it was written for.", "请使用编写该代码时对应的 transformers 版本。"),
    in_target=lambda environment, target: [Sighting("warning", verbatim(name)) for name in target.unrecognised],
    target_needs=(needs.OWN_CODE, needs.ALL_CODE),
)


def _stale_repairs(environment: Environment, target: Target) -> Iterator[Sighting]:
    if target.absent_helpers:
        words = Text("absent: {names}", "不存在：{names}").format(names=some(target.absent_helpers))
        yield Sighting("error", words, repair=REFRESH if target.stale else None)
    elif target.stale:
        yield Sighting("warning", some(target.stale), repair=REFRESH)


define(
    "repairs-outdated",
    Text("The folder's repairs are incomplete or from another release", "目录中的修复不完整，或来自其他版本"),
    Text(
        "A file that glm-doctor added is missing, was edited, or was written by another release.",
        "glm-doctor 添加的文件缺失、被修改过，或由其他版本写入。",
    ),
    Text(
        "Copy the glm_doctor_*.py files from the folder that this one was saved from. `glm-doctor check FOLDER` tells whether they can be written anew.",
        "从保存出该目录的原目录复制 glm_doctor_*.py 文件。运行 `glm-doctor check 目录` 可以知道能否重新生成它们。",
    ),
    log=(Clue("does not appear to have a file named glm_doctor_"),),
    in_target=_stale_repairs,
    target_needs=(needs.OWN_CODE, needs.ALL_CODE),
)


def _loaded_unrepaired(model: LiveModel) -> Iterator[Sighting]:
    if model.unrepaired_code:
        yield Sighting("warning", some(model.unrepaired_code, shown=4))


define(
    "model-loaded-unrepaired",
    Text("The model was loaded from unrepaired code", "模型是从未修复的代码加载的"),
    Text("Code can be repaired only before it is imported.", "代码只能在被导入之前修复。"),
    Text(
        "Call `glm_doctor.preflight()` before loading the model. `glm-doctor check FOLDER` shows the defects and their repairs.",
        "在加载模型之前调用 `glm_doctor.preflight()`。运行 `glm-doctor check 目录` 可查看各项缺陷及其修复。",
    ),
    area="run",
    in_live_model=_loaded_unrepaired,
)

define(
    "remote-code-not-saved",
    Text("A saved copy may lack the model's code", "保存出的副本可能缺少模型代码"),
    Text(
        "Some releases of transformers 4 leave the .py files behind, or point the copy at the Hub.",
        "部分 transformers 4 版本不保存 .py 文件，或让副本指向 Hub。",
    ),
    in_code="warning",
    affects="<4.53",
    repairs=("save-code",),
)
