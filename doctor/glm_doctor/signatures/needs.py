"""What each test must have had before it counts as passed. A test that finds nothing without it is skipped."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from glm_doctor_quant.common.families import WITH_CODE
from glm_doctor_quant.common.text import Text

from ..facts.environment import Environment
from ..facts.target import Target

NO_TARGET = Target("", "script", "")  # for the tests of the environment alone
NOT_BUILT_IN = {family.model_type for family in WITH_CODE}


@dataclass(frozen=True)
class Need:
    is_met: Callable[[Environment, Target], object]
    why_not: Text
    # False where the test has no subject, such as weights in a script. Another target can then earn the pass.
    leaves_a_gap: bool = True


def _subject(is_met: Callable[[Target], object], en: str, zh: str) -> Need:
    return Need(lambda environment, target: is_met(target), Text(en, zh), leaves_a_gap=False)


def _fact(is_met: Callable[[Target], object], en: str, zh: str) -> Need:
    return Need(lambda environment, target: is_met(target), Text(en, zh))


def _present(is_met: Callable[[Environment], object], en: str, zh: str) -> Need:
    return Need(lambda environment, target: is_met(environment), Text(en, zh), leaves_a_gap=False)


def installed(name: str) -> Need:
    return _present(lambda environment: environment.has(name), f"{name} is not installed", f"未安装 {name}")


TORCH = installed("torch")
TRANSFORMERS = installed("transformers")
PEFT = installed("peft")
BITSANDBYTES = installed("bitsandbytes")
ACCELERATE = installed("accelerate")
CUDA = _present(
    lambda environment: environment.can_use_cuda, "torch has no NVIDIA GPU here", "这里的 torch 没有可用的 NVIDIA GPU"
)
CAPABILITY = Need(
    lambda environment, target: environment.capabilities,
    Text("the GPU's generation is unknown", "无法确定 GPU 的架构"),
)
ANY_GPU = _present(
    lambda environment: environment.nvidia.gpus or environment.amd_gpus or environment.can_use_mps,
    "no GPU was found",
    "没有找到 GPU",
)
MPS = _present(
    lambda environment: environment.can_use_mps, "torch has no Apple GPU here", "这里的 torch 没有可用的 Apple GPU"
)
DEVICE = Need(
    lambda environment, target: environment.is_cpu_only or environment.can_use_cuda,
    Text("it is unknown which device torch would use", "无法确定 torch 会使用哪个设备"),
)
TOOLKIT = Need(
    lambda environment, target: environment.kernels.toolkit and environment.torch and environment.torch.cuda,
    Text("the CUDA version of the toolkit or of torch is unknown", "无法确定 Toolkit 或 torch 的 CUDA 版本"),
)
FLASH_ATTN_BUILD = Need(
    lambda environment, target: environment.kernels.flash_attn_torch,
    Text("flash-attn does not say which torch it was built for", "flash-attn 没有注明它是为哪个 torch 构建的"),
)

MODEL = _subject(lambda target: target.kind == "model", "no target is a model", "目标中没有模型")
ADAPTER = _subject(lambda target: target.kind == "adapter", "no target is an adapter", "目标中没有适配器")
CHECKPOINT = _subject(
    lambda target: target.kind in ("model", "adapter") or target.weights,
    "no target is a model or an adapter",
    "目标中没有模型或适配器",
)
PROJECT = _subject(lambda target: target.kind == "scripts", "no target is a folder of scripts", "目标中没有脚本目录")
REQUIREMENTS = _subject(
    lambda target: any(required.releases for required in target.required),
    "no target has a requirements file that names a release",
    "目标中没有指定版本的依赖清单",
)
SCRIPTS = _subject(lambda target: target.scripts or target.passed_over, "no target has a script", "目标中没有脚本")
OWN_CODE = _subject(lambda target: target.has_own_code, "no target has model code", "目标中没有模型代码")
PYTHON = _subject(
    lambda target: target.has_own_code or target.scripts, "no target has Python code", "目标中没有 Python 代码"
)
BUILT_IN = _subject(
    lambda target: (
        target.kind != "gguf"
        and target.model_type
        and not target.has_own_code
        and target.model_type not in NOT_BUILT_IN
    ),
    "no target relies on model code inside transformers",
    "没有目标依赖 transformers 内置的模型代码",
)
QUANTIZED = _subject(
    lambda target: target.quantization_bit, "no target has `quantization_bit`", "没有目标声明 `quantization_bit`"
)
USES_BITSANDBYTES = _subject(
    lambda target: target.bitsandbytes_bits, "no target uses bitsandbytes", "没有目标使用 bitsandbytes"
)
PREFIX = _subject(
    lambda target: target.weights and target.weights.prefix,
    "no target has a P-tuning prefix",
    "目标中没有 P-tuning 前缀",
)
TUNED = _subject(
    lambda target: target.adapter or (target.weights and target.weights.prefix),
    "no target has an adapter's tensors; `glm-doctor verify` reads a model's own",
    "目标中没有适配器的张量；模型自身的张量请用 `glm-doctor verify` 读取",
)

WEIGHTS = _fact(
    lambda target: target.weights and target.weights.tensors and not (target.weights.absent or target.weights.damaged),
    "the weights are absent, or were not all read",
    "权重不存在，或未能全部读取",
)
COMPARED_WEIGHTS = _fact(
    lambda target: target.is_compared_with_config,
    "the weights could not be compared with the config",
    "无法把权重与配置进行比较",
)
LORA = _fact(lambda target: target.adapter, "the adapter's tensors were not read as LoRA", "适配器的张量未按 LoRA 读取")
DTYPE = _fact(lambda target: target.dtype, "config.json states no dtype", "config.json 没有声明 dtype")
VOCABULARY = _fact(lambda target: target.vocabulary_files, "there is no vocabulary file", "没有词表文件")
COMPARED_VOCABULARY = _fact(
    lambda target: target.is_vocabulary_compared,
    "the size of the vocabulary could not be compared with the config",
    "无法把词表的大小与配置进行比较",
)
TOKENIZER_JSON = _subject(
    lambda target: "tokenizer.json" in target.vocabulary_files, "there is no tokenizer.json", "没有 tokenizer.json"
)
TOKENIZER_SETTINGS = _fact(
    lambda target: target.has_tokenizer_settings, "there is no tokenizer_config.json", "没有 tokenizer_config.json"
)
ALL_CODE = _fact(
    lambda target: not any(unread.is_model_code for unread in target.unread),
    "some of the model's code was not examined",
    "部分模型代码未做检查",
)
ALL_SCRIPTS = _fact(
    lambda target: not any(unread.is_script for unread in target.unread),
    "some scripts were not examined",
    "部分脚本未做检查",
)
SCRIPTS_MODEL = _fact(
    lambda target: any(model.layers and not model.is_guessed for model in target.context.all_models),
    "the script's model was not found; name it as another target",
    "找不到脚本所用的模型；请把它作为另一个目标传入",
)
MODELING = _fact(lambda target: target.has_modeling_code, "there is no modeling file", "没有 modeling 文件")
TOKENIZING = _fact(
    lambda target: target.has_tokenizer_code,
    "the model's own tokenizer code is not in the folder",
    "没有该模型的分词器代码",
)

MODEL_CODE = (OWN_CODE, ALL_CODE, MODELING)
TOKENIZER_CODE = (OWN_CODE, ALL_CODE, TOKENIZING)
SCRIPT_CODE = (SCRIPTS, ALL_SCRIPTS)
CPM_KERNELS = (installed("cpm_kernels"), QUANTIZED, *MODEL_CODE)
