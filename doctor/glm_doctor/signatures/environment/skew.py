"""Libraries whose releases do not go together."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from glm_doctor_quant.common.text import Text, verbatim

from ...facts.environment import Environment
from ...facts.target import Target
from ...knowledge.rules import broken_rules
from .. import needs
from ..signature import Clue, Sighting, clues, signature_list
from .evidence import by_rules, rule_evidence
from .packages import MASKS

SIGNATURES, define = signature_list(area="libraries", leads_to=MASKS, has_package_plan=True)

IN_A_LIBRARY = ("packages/transformers/", "packages/peft/", "packages/accelerate/")


def _install(requirement: str) -> Text:
    return Text(f'Install "{requirement}".', f'请安装 "{requirement}"。')


def _the_range_asked_for(values: Mapping[str, str]) -> Text | None:
    words = Text("What is installed is {found}.", "当前安装的是 {found}。")
    return words.format(found=values["found"].rstrip(".")) if re.fullmatch(r"[\w.+=-]+", values["found"]) else None


define(
    "dependency-pin-violated",
    Text("A library is outside the range that another requires", "某个库的版本不在另一个库要求的范围内"),
    Text(
        "A later install moved it. transformers tests its own requirements at import, and it imports some optional packages whenever they are installed.",
        "后来的某次安装改变了它的版本。transformers 在导入时会检查自己的依赖，有些可选的包只要装了也会被导入。",
    ),
    Text("Install the required range, in quotes.", "安装所要求范围内的版本（记得加引号）。"),
    Text(
        "`pip install transformers -U`, as the message says: it jumps to a release that old model code cannot run on.",
        "照报错提示运行 `pip install transformers -U`：这会升级到旧模型代码无法运行的版本。",
    ),
    log=(Clue("is required for a normal functioning of this module, but found {found}", detail=_the_range_asked_for),),
    in_environment=by_rules("dependency-pin-violated"),
)

define(
    "torch-too-old",
    Text("torch is too old for the other libraries", "torch 的版本对其他库来说太旧"),
    Text(
        "They use parts of torch that this release lacks. From 4.52, transformers acts as if an old torch were not installed.",
        "它们用到了这个 torch 版本还没有的功能。从 4.52 起，transformers 会把过旧的 torch 当作没有安装。",
    ),
    Text("Go back to releases of torch's time, or upgrade torch.", "退回到与 torch 同时期的版本，或升级 torch。"),
    Text("Reinstalling the same torch.", "重装同一个版本的 torch。"),
    log=(
        Clue("module 'torch.utils._pytree' has no attribute 'register_pytree_node'"),
        Clue(
            "Disabling PyTorch because PyTorch >= {floor} is required",
            detail=Text(
                "This transformers needs torch {floor} or later.", "这个 transformers 需要 torch {floor} 或更新的版本。"
            ),
        ),
        *clues(
            "module 'torch' has no attribute 'compiler'",
            "module 'torch' has no attribute 'get_default_device'",
            "module 'torch' has no attribute 'float8_e4m3fn'",
            "module 'torch' has no attribute 'uint64'",
            "module 'torch.library' has no attribute 'register_fake'",
            "module 'torch.library' has no attribute 'impl_abstract'",
            "module 'torch.library' has no attribute 'custom_op'",
            "module 'torch.compiler' has no attribute 'is_compiling'",
            "cannot import name 'DTensor' from 'torch.distributed.tensor'",
            "cannot import name 'GradScaler' from 'torch.amp'",
            unless=("torchvision/_meta_registrations", "packages/torchao/"),
        ),
    ),
    leads_to=(*MASKS, "library-missing"),
    in_environment=by_rules("torch-too-old"),
    environment_needs=(needs.TORCH, needs.TRANSFORMERS),
)

define(
    "numpy2-abi",
    Text("A library built for NumPy 1 runs under NumPy 2", "为 NumPy 1 编译的库运行在 NumPy 2 上"),
    Text(
        "torch before 2.3, like old pandas and pyarrow, cannot exchange arrays with NumPy 2. The import only warns; the first conversion fails.",
        "2.3 之前的 torch（以及旧版 pandas、pyarrow）无法与 NumPy 2 交换数组。导入时只有警告，第一次转换时才会报错。",
    ),
    Text('Install "numpy<2", or upgrade the library.', '安装 "numpy<2"，或升级这个库。'),
    Text("Upgrading numpy.", "升级 numpy。"),
    log=(
        *clues("Numpy is not available", "numpy.dtype size changed, may indicate binary incompatibility"),
        Clue("Could not infer dtype of numpy"),
        *clues(
            "multiarray failed to import",
            "AttributeError: _ARRAY_API not found",
            "ImportError: A module that was compiled using NumPy 1.x",
            wrapper=True,
        ),
        *clues("compiled using NumPy 1.x cannot be run in", "_ARRAY_API not found", fatal=False),
    ),
    in_environment=by_rules("numpy2-abi"),
    environment_needs=(needs.TORCH, needs.installed("numpy")),
)

define(
    "accelerate-skew",
    Text(
        "accelerate or huggingface_hub is out of step with its neighbours",
        "accelerate 或 huggingface_hub 与其他库的版本不匹配",
    ),
    Text(
        "One library was pinned and another was not. Their declared requirements allow the pair, so `pip check` passes.",
        "一个库固定了版本，另一个没有。它们声明的依赖允许这种组合，所以 `pip check` 查不出问题。",
    ),
    Text(
        "Move the one package that is out of step, and keep transformers.",
        "只调整不匹配的那个包，保持 transformers 不变。",
    ),
    Text("Upgrading everything, or editing trainer.py.", "把所有库都升级，或修改 trainer.py。"),
    log=(
        Clue(
            "got an unexpected keyword argument 'dispatch_batches'",
            unless=("TrainingArguments.__init__",),
            detail=_install("accelerate>=0.28,<1"),
        ),
        Clue("got an unexpected keyword argument 'use_seedable_sampler'", detail=_install("accelerate>=0.28,<1")),
        Clue("got an unexpected keyword argument 'keep_torch_compile'", detail=_install("accelerate>=1.3")),
        Clue("unwrap_model() got an unexpected keyword argument 'keep_fp32_wrapper'"),
        Clue("'AdamW' object has no attribute 'train'", detail=_install("accelerate>=0.34")),
        Clue("cannot import name 'split_torch_state_dict_into_shards'", detail=_install("huggingface_hub>=0.23,<1")),
        Clue("Accelerator.__init__() got an unexpected keyword argument", also=("create_accelerator_and_postprocess",)),
        Clue("'AcceleratorState' object has no attribute 'parallelism_config'"),
        Clue("Using the `Trainer` with `PyTorch` requires `accelerate"),
        *(
            Clue(f"cannot import name '{name}' from 'accelerate")
            for name in ("clear_device_cache", "is_npu_available", "is_mlu_available")
        ),
        *clues(
            "cannot import name '{name}' from 'accelerate",
            "cannot import name '{name}' from 'huggingface_hub",
            "No module named 'accelerate.utils",
            "No module named 'huggingface_hub.errors'",
            also=IN_A_LIBRARY[:2],
        ),
    ),
    in_environment=by_rules("accelerate-skew"),
    environment_needs=(needs.ACCELERATE, needs.TRANSFORMERS),
)


def _adapter_needs_newer_peft(environment: Environment, target: Target) -> Iterator[Sighting]:
    for rule in broken_rules(environment, "peft-transformers-skew"):
        if target.kind == "adapter" and rule.severity is None:  # PeftModel.from_pretrained still works
            yield Sighting("info", rule_evidence(environment, rule))


define(
    "peft-transformers-skew",
    Text("peft and transformers are out of step", "peft 与 transformers 的版本不匹配"),
    Text(
        "peft sets no bound on transformers, yet imports names that only some releases have; and transformers' own adapter loading wants a recent peft.",
        "peft 没有限定 transformers 的版本，却导入了只有部分版本才有的名称；而 transformers 自带的适配器加载又要求较新的 peft。",
    ),
    Text(
        "Move peft: 0.13.2 or earlier for transformers before 4.43, and 0.18.1 or later for transformers 5.",
        "调整 peft：transformers 4.43 之前用 0.13.2 或更早的版本，transformers 5 用 0.18.1 或更新的版本。",
    ),
    Text(
        "Upgrading transformers under model code that was not repaired.", "在模型代码未修复的情况下升级 transformers。"
    ),
    log=(
        Clue("cannot import name 'EncoderDecoderCache' from 'transformers'", detail=_install("peft<0.14")),
        Clue("cannot import name 'HybridCache' from 'transformers'"),
        Clue("No module named 'transformers.modeling_layers'"),
        Clue("The version of PEFT you are using is not compatible"),
        *(
            Clue(f"cannot import name '{name}' from 'transformers'", unless=("transformers_modules",))
            for name in ("Cache", "DynamicCache")
        ),
        Clue("cannot import name 'PeftMixedModel' from 'peft'"),
    ),
    leads_to=("lazy-import-masked",),
    in_environment=by_rules("peft-transformers-skew"),
    in_target=_adapter_needs_newer_peft,
    environment_needs=(needs.PEFT, needs.TRANSFORMERS),
    target_needs=(needs.ADAPTER, needs.PEFT, needs.TRANSFORMERS),
)

define(
    "peft-bnb-skew",
    Text("peft uses something that this bitsandbytes lacks", "peft 用到了当前 bitsandbytes 没有的功能"),
    Text(
        "peft before 0.14 reads `memory_efficient_backward` of 8-bit layers, which bitsandbytes 0.45 removed. In 2023 the same words meant a bitsandbytes too old.",
        "0.14 之前的 peft 会读取 8 位层的 `memory_efficient_backward`，而 bitsandbytes 0.45 删除了它。在 2023 年，同样的报错则意味着 bitsandbytes 太旧。",
    ),
    Text(
        'Use peft 0.14 or later, "bitsandbytes>=0.39,<0.45", or 4 bits.',
        '使用 peft 0.14 及以上版本，或 "bitsandbytes>=0.39,<0.45"，或改用 4 位量化。',
    ),
    Text("Upgrading bitsandbytes to the latest.", "把 bitsandbytes 升级到最新版。"),
    leads_to=(),
    log=clues(
        "object has no attribute 'memory_efficient_backward'", "module 'bitsandbytes.nn' has no attribute 'Linear4bit'"
    ),
    in_environment=by_rules("peft-bnb-skew"),
    environment_needs=(needs.PEFT, needs.BITSANDBYTES),
)

define(
    "torchao-skew",
    Text("An installed torchao does not fit peft or torch", "已安装的 torchao 与 peft 或 torch 不匹配"),
    Text(
        "peft and transformers import torchao whenever it is installed, so plain LoRA fails although nothing uses it.",
        "只要装了 torchao，peft 和 transformers 就会导入它，所以即使没有用到它，普通 LoRA 也会失败。",
    ),
    Text(
        "Uninstall torchao if you do not use it, or move it to a release that fits.",
        "用不到 torchao 就卸载它，否则换成匹配的版本。",
    ),
    Text("Upgrading to the latest torchao.", "把 torchao 升级到最新版。"),
    log=(
        Clue("ImportError: Found an incompatible version of torchao"),
        Clue("Found an incompatible version of torchao", fatal=False),
        Clue("module 'torch' has no attribute 'int1'"),
        Clue("cannot import name '{name}' from 'torchao", also=IN_A_LIBRARY, alone=True),
        Clue("No module named 'torchao.", also=IN_A_LIBRARY),
        Clue("cannot import name '{name}' from 'torch.", also=("packages/torchao/",)),
    ),
    in_environment=by_rules("torchao-skew"),
    environment_needs=(needs.installed("torchao"), needs.TORCH),
)


def torchvision_is_of_another_build(environment: Environment) -> bool:
    """A CUDA torchvision needs torch's CUDA libraries, of the same major version."""
    build = re.search(r"\+cu(\d\d)", environment.kernels.torchvision_build or "")
    return bool(build and environment.torch and not (environment.torch.cuda or "").startswith(build[1]))


def _torchvision(environment: Environment) -> Iterator[Sighting]:
    if environment.torch and torchvision_is_of_another_build(environment):
        is_imported = environment.has("transformers", ">=4.46") and environment.has("torchvision", ">=0.17")
        words = f"torchvision {environment.kernels.torchvision_build}, torch {environment.torch.version}"
        yield Sighting("error" if is_imported and environment.features_used is None else "warning", verbatim(words))
    yield from by_rules("torchvision-mismatch")(environment)


define(
    "torchvision-mismatch",
    Text("torchvision was built for another torch", "torchvision 是为另一个 torch 构建的"),
    Text(
        "Its compiled part then fails to load, and transformers imports it even for text models.",
        "它的编译部分因此无法加载，而 transformers 即使处理文本模型也会导入它。",
    ),
    Text(
        "Install torch and torchvision together from one index, or uninstall torchvision.",
        "从同一个源一起安装 torch 和 torchvision，或卸载 torchvision。",
    ),
    Text("Reinstalling transformers.", "重装 transformers。"),
    log=clues(
        "operator torchvision::{name} does not exist",
        "Could not find the operator torchvision::",
        "No such operator torchvision::",
        "Could not run 'torchvision::nms' with arguments from the 'CUDA' backend",
        "partially initialized module 'torchvision' has no attribute 'extension'",
        "PyTorch and torchvision were compiled with different CUDA",
        "Couldn't load custom C++ ops. This can happen if your PyTorch and torchvision",
    ),
    in_environment=_torchvision,
    environment_needs=(needs.installed("torchvision"), needs.TORCH),
)

define(
    "bnb-triton-ops",
    Text("bitsandbytes imports a module that Triton removed", "bitsandbytes 导入了 Triton 已删除的模块"),
    Text(
        "Up to 0.45.0 it imports `triton.ops`, which is gone from Triton 3.2, the one that comes with torch 2.6.",
        "0.45.0 及更早的版本会导入 `triton.ops`，而 torch 2.6 自带的 Triton 3.2 已删除该模块。",
    ),
    Text('Install "bitsandbytes>=0.45.1".', '安装 "bitsandbytes>=0.45.1"。'),
    Text("Downgrading Triton under torch.", "把 torch 依赖的 Triton 降级。"),
    log=(
        Clue("No module named 'triton.ops'"),
        Clue("from triton.ops.matmul_perf_model import", also=("packages/bitsandbytes/",)),
    ),
    in_environment=by_rules("bnb-triton-ops"),
    environment_needs=(needs.BITSANDBYTES, needs.installed("triton")),
)


def _old_descriptors(environment: Environment, target: Target) -> Iterator[Sighting]:
    if "icetk" in target.imports and not environment.installation.pure_python_protobuf:
        for rule in broken_rules(environment, "protobuf-descriptors"):
            yield Sighting("error", rule_evidence(environment, rule))


define(
    "protobuf-descriptors",
    Text(
        "Old generated protobuf code runs on protobuf 4 or later",
        "旧的 protobuf 生成代码运行在 protobuf 4 及以上版本上",
    ),
    Text(
        "icetk, and transformers before 4.31 when it converts a tokenizer, hold a `_pb2.py` file that newer protobuf refuses.",
        "icetk，以及 4.31 之前的 transformers（转换分词器时），带有新版 protobuf 不再接受的 `_pb2.py` 文件。",
    ),
    Text(
        "Install protobuf 3.20.3, or upgrade the package that owns that file. PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION=python is a slow stopgap.",
        "安装 protobuf 3.20.3，或升级该文件所属的包。设置 PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION=python 可以应急，但速度较慢。",
    ),
    Text("Upgrading protobuf.", "升级 protobuf。"),
    log=clues("Descriptors cannot not be created directly", "Descriptors cannot be created directly"),
    in_target=_old_descriptors,
    target_needs=(needs.PYTHON, needs.installed("icetk"), needs.installed("protobuf")),
)

define(
    "library-skew",
    Text("A library imports a name that its neighbour lacks", "某个库导入了另一个库中不存在的名称"),
    Text(
        "Their releases lie too far apart, although their declared requirements allow it.",
        "两者的版本相差太远，尽管它们声明的依赖允许这样组合。",
    ),
    Text("Move one of them to a release of the other's time.", "把其中一个换成与另一个同时期的版本。"),
    Text("Deleting the import from the installed source.", "从已安装的源码中删掉这条导入语句。"),
    in_environment=by_rules("library-skew"),
)
