"""Failures of quantized checkpoints and of quantizing."""

from __future__ import annotations

from collections.abc import Iterator

from glm_doctor_quant.common.text import Text, verbatim

from ...facts.environment import Environment
from ...facts.target import Target
from ...findings import Severity
from ...knowledge.rules import broken_rules
from .. import needs
from ..environment.cpm import cpm_kernels_cannot_load
from ..environment.evidence import by_rules
from ..signature import Clue, Sighting, clues, listed, signature_list

SIGNATURES, define = signature_list()

CHATGLM_FRAMES = ("quantization.py", "chatglm")


def _gradients_switched_on(environment: Environment, target: Target) -> Severity:
    return "error" if target.quantization_bit and broken_rules(environment, "integer-tensor-requires-grad") else "info"


define(
    "integer-tensor-requires-grad",
    Text("A quantized checkpoint does not load with a `device_map`", "量化权重无法用 `device_map` 加载"),
    Text(
        "accelerate before 0.27 rebuilds the int8 weights with gradients on. So does transformers 4.43 to 4.49 on torch 2.1, even with no map.",
        "accelerate 0.27 之前会在重建 int8 权重时打开梯度；torch 2.1 上的 transformers 4.43 至 4.49 即使不传 device_map 也会如此。",
    ),
    Text(
        "Upgrade accelerate to 0.27 or later; on torch 2.1, upgrade torch too. If your own code sets `requires_grad`, leave out the integer weights.",
        "把 accelerate 升级到 0.27 及以上；如果是 torch 2.1，也请升级 torch。如果是你自己的代码设置了 `requires_grad`，请跳过整数权重。",
    ),
    wrong_remedy=Text(
        "Casting the packed weights to float: it runs, and the loss is 0.",
        "把打包的权重转成浮点：能运行，但 loss 为 0。",
    ),
    log=(
        Clue(
            "Only Tensors of floating point and complex dtype can require gradients",
            also=(
                *CHATGLM_FRAMES,
                "register_empty_parameter",
                "peft",
                "bitsandbytes",
                "from_pretrained",
                "requires_grad = True",
                "quantiz",
            ),
            alone=True,
        ),
        Clue(
            "only Tensors of floating point dtype can require gradients",
            also=("peft", "lora", "bitsandbytes", "quantiz", "transformers", "fsdp", "chatglm"),
            unless=("_fsdp_param.py",),
            alone=True,
            detail=Text(
                "Here a packed weight is made trainable: keep a head that you train out of the quantization, and freeze the rest.",
                "这里是把打包的权重设成了可训练：要训练的输出层不应被量化，其余部分应保持冻结。",
            ),
        ),
    ),
    in_code=_gradients_switched_on,
    repairs=("own-quantization",),
)


def _needs_cpm_kernels(environment: Environment, target: Target) -> Severity:
    if (
        environment.has("cpm_kernels")
        and environment.kernels.has_pkg_resources
        and environment.nvidia.state != "absent"
    ):
        return "info"
    return "error" if target.quantization_bit == 4 and environment.can_use_cuda else "warning"


define(
    "cpm-kernels-not-loaded",
    Text("The model's int4 GPU kernels do not load", "模型的 int4 GPU 内核无法加载"),
    Text(
        "They need cpm_kernels, an NVIDIA driver and `pkg_resources`. The model only warns, and fails at its first int4 layer on a GPU.",
        "它们需要 cpm_kernels、NVIDIA 驱动和 `pkg_resources`。模型只给出警告，直到在 GPU 上执行第一个 int4 层时才报错。",
    ),
    Text(
        "Install `cpm_kernels` and a `setuptools` that still has `pkg_resources`, on a machine with an NVIDIA driver; or load the float model.",
        "在装有 NVIDIA 驱动的机器上安装 `cpm_kernels` 和仍带有 `pkg_resources` 的 `setuptools`；或改为加载浮点模型。",
    ),
    area="kernels",
    wrong_remedy=Text("Defining `round_up` by hand.", "自己定义 `round_up`。"),
    log=(
        Clue("name 'round_up' is not defined"),
        Clue("from cpm_kernels.kernels.base import", also=("--- Logging error ---",), fatal=False),
        Clue("CUDA driver version is insufficient for CUDA runtime version", also=("cpm_kernels",)),
        Clue("WeightExtractionHalf'", also=("'NoneType' object has no attribute",)),
        Clue(
            "Failed to load cpm_kernels:{reason}",
            fatal=False,
            detail=Text("The reason given is: {reason}.", "给出的原因是：{reason}。"),
        ),
        *clues(
            "name 'CPUKernel' is not defined",
            "name 'kernels' is not defined",
            "No module named 'cpm_kernels'",
            also=("chatglm", "quantization.py", "cpm_kernels"),
            unless=("Failed to load cpm_kernels",),
        ),
        Clue("not all arguments converted during string formatting", also=("Failed to load cpm_kernels",), fatal=False),
    ),
    in_code=_needs_cpm_kernels,
    in_environment=cpm_kernels_cannot_load,
    in_live_model=lambda model: listed(
        "error", model.packing.without_cpm_kernels, "no kernel is loaded for", "没有可用的内核"
    ),
    environment_needs=(needs.installed("cpm_kernels"),),
    repairs=("own-quantization",),
)


def _needs_cuda(environment: Environment, target: Target) -> Severity:
    has_cpu_kernel = any(defect.id == "cpu-kernel-build-failed" for defect in target.defects)
    return "error" if target.quantization_bit and environment.is_cpu_only and not has_cpu_kernel else "warning"


define(
    "quantize-weights-not-on-cuda",
    Text("`quantize()` works only on one CUDA device", "`quantize()` 只能在单个 CUDA 设备上工作"),
    Text(
        "It moves each weight to the current GPU, or asserts that it is on one, instead of quantizing it where it is.",
        "它把每个权重都移到当前 GPU，或断言权重已在 GPU 上，而不是就地量化。",
    ),
    Text(
        "Quantize the files instead, with `glm-doctor quantize MODEL --bits 4 --out DIR`, which needs no GPU. Then load DIR without calling `quantize()`.",
        "改用 `glm-doctor quantize MODEL --bits 4 --out DIR` 直接量化文件，它不需要 GPU；之后加载 DIR，不再调用 `quantize()`。",
    ),
    wrong_remedy=Text(
        "Calling `.cuda()` first, which needs the whole float model on the card.",
        "先调用 `.cuda()`：这需要显存放得下整个浮点模型。",
    ),
    log=(
        Clue("The weights that need to be quantified should be on the CUDA device"),
        # torch-cannot-use-gpu ranks above this, which is the way out on a machine with no GPU.
        Clue(
            "quantization.py {line} in quantize {code} in current_device {more} in _lazy_init",
            unless=("Cannot re-initialize CUDA",),
        ),
    ),
    in_code=_needs_cuda,
    repairs=("own-quantization",),
)


def _needs_gcc(environment: Environment, target: Target) -> Severity:
    return (
        "error" if target.quantization_bit and environment.is_cpu_only and not environment.kernels.has_gcc else "info"
    )


define(
    "cpu-kernel-build-failed",
    Text("The model compiles its CPU kernel as it loads", "模型在加载时才编译 CPU 内核"),
    Text(
        "It needs a 64-bit gcc with OpenMP, and without one fails at its first quantized layer.",
        "这需要带 OpenMP 的 64 位 gcc，否则会在第一个量化层报错。",
    ),
    Text(
        "To run on a CPU, install a 64-bit gcc with OpenMP (on Windows, TDM-GCC with `openmp` ticked), or load the float model.",
        "要在 CPU 上运行，请安装带 OpenMP 的 64 位 gcc（Windows 上用 TDM-GCC 并勾选 `openmp`），或改为加载浮点模型。",
    ),
    area="kernels",
    wrong_remedy=Text(
        "Installing a compiler for a model that runs on a GPU, where this kernel is not used.",
        "模型在 GPU 上运行时还去安装编译器：那时用不到这个内核。",
    ),
    log=(
        Clue("WeightExtractionFloat'", also=("'NoneType' object has no attribute",)),
        *clues(
            "Cannot load cpu kernel",
            "Failed to load kernel",
            "Compile {which} cpu kernel {file} failed",
            "Compile failed, using default cpu kernel code",
            "cannot read spec file 'libgomp.spec'",
            "Load parallel cpu kernel failed",
            fatal=False,
        ),
        *clues(
            "Could not find module '{file}quantization_kernels",
            "quantization_kernels.so: cannot open shared object",
            "quantization_kernels_parallel.so: cannot open shared object",
        ),
        Clue("[WinError 193]", also=("quantization_kernels", "load_cpu_kernel")),
    ),
    in_code=_needs_gcc,
    repairs=("own-quantization",),
)

define(
    "quantized-cpu-scale-misread",
    Text("On a CPU the quantized layers need `.float()` to be right", "在 CPU 上，量化层必须先 `.float()` 才正确"),
    Text(
        "The model's C kernel reads fp16 and bf16 scales as if they were fp32.",
        "模型的 C 内核会把 fp16 和 bf16 的缩放系数当作 fp32 读取。",
    ),
    Text(
        "Call `.float()` on the model before it runs on a CPU.",
        "在 CPU 上运行之前，先对模型调用 `.float()`。",
    ),
    wrong_remedy=Text("`.half()` or `.bfloat16()`, to save memory.", "为了省内存而调用 `.half()` 或 `.bfloat16()`。"),
    in_code=lambda environment, target: "warning" if environment.is_cpu_only else "info",
    repairs=("own-quantization",),
)

define(
    "target-module-unsupported",
    Text("LoRA cannot train on the model's quantized layers", "LoRA 无法在模型的量化层上训练"),
    Text(
        "peft refuses the model's `QuantizedLinear`, or multiplies by its packed bytes.",
        "peft 不支持模型自带的 `QuantizedLinear`，或会直接拿打包的字节做乘法。",
    ),
    Text(
        "Name only linear layers in `target_modules`. If they are ChatGLM's quantized ones, train on the float model, or load that in 4 bits with bitsandbytes.",
        "`target_modules` 中只能指定线性层。如果它们是 ChatGLM 的量化层，请在浮点模型上训练，或用 bitsandbytes 以 4-bit 加载浮点模型。",
    ),
    wrong_remedy=Text("Casting the packed weights to float.", "把打包的权重转成浮点。"),
    log=(
        Clue("Target module QuantizedLinear() is not supported"),
        Clue(
            "is not supported. Currently, only",
            also=("Target module", "torch.nn.Linear"),
            detail=Text(
                "If the message prints a block and not a quantized layer, name the linear layers inside it in `target_modules`.",
                "如果报错中打印的是整个模块而不是量化层，请在 `target_modules` 中指定其内部的线性层。",
            ),
        ),
        Clue(
            "self and mat2 must have the same dtype",
            also=("lora", "peft"),
            alone=True,
            unless=("but got",),
            wrapper=True,
        ),
        Clue("must have the same dtype, but got {dtype} and Char", also=("lora", "peft")),
    ),
    in_code=lambda environment, target: "warning" if target.quantization_bit else "info",
    repairs=("own-quantization",),
)

define(
    "quantize-method-unusable",
    Text(
        "`quantize()` is absent, or cannot read offloaded weights or run on a CPU",
        "没有 `quantize()`，或它无法读取被卸载的权重、无法在 CPU 上运行",
    ),
    Text(
        "GLM-4 has no such method, and the others were written for a model that is whole on one GPU.",
        "GLM-4 没有这个方法，其他模型的实现则假定整个模型都在一张 GPU 上。",
    ),
    Text(
        "Quantize the files instead, with `glm-doctor quantize MODEL --bits 4 --out DIR`. Then load DIR without calling `quantize()`.",
        "改用 `glm-doctor quantize MODEL --bits 4 --out DIR` 直接量化文件；之后加载 DIR，不再调用 `quantize()`。",
    ),
    log=(Clue("'ChatGLMForConditionalGeneration' object has no attribute 'quantize'"),),
    in_code="info",
    repairs=("own-quantization",),
)


def _reads_list_state(environment: Environment, target: Target) -> Severity:
    return "error" if target.is_bitsandbytes and environment.has("bitsandbytes", ">=0.41.3") else "info"


define(
    "baichuan-quantized-loader",
    Text(
        "Baichuan2's 4-bit checkpoint does not run on this bitsandbytes",
        "Baichuan2 的 4-bit 权重无法在当前 bitsandbytes 上运行",
    ),
    Text(
        "It stores each `quant_state` as a list, which bitsandbytes 0.41.3 and later cannot use.",
        "它把 `quant_state` 存成列表，bitsandbytes 0.41.3 及以上无法使用。",
    ),
    Text(
        "Load this checkpoint with bitsandbytes 0.41.1, or use the float model.",
        "用 bitsandbytes 0.41.1 加载该权重，或改用浮点模型。",
    ),
    wrong_remedy=Text("Upgrading bitsandbytes.", "升级 bitsandbytes。"),
    log=(
        Clue("'list' object has no attribute 'as_dict'"),
        *(
            Clue(f"'list' object has no attribute '{name}'", also=("bitsandbytes", "baichuan"))
            for name in ("to", "shape", "absmax")
        ),
        Clue("'NoneType' object is not subscriptable", also=("quant_state", "in init_model_weight_int4")),
        Clue("No such file or directory: '{folder}-4bits/pytorch_model.bin'"),
        Clue("object has no attribute 'hf_quantizer'", also=("baichuan",)),
        # Trainer asks this of a model that its own code has quantized. A cut traceback shows only peft's wrapper.
        Clue(
            "'LoraModel' object has no attribute 'hf_quantizer'",
            unless=("ChatGLM", "LlamaFor", "Qwen", "Mistral", "Gemma"),
            wrapper=True,
        ),
    ),
    in_code=_reads_list_state,
    repairs=("baichuan-with-bitsandbytes",),
)


define(
    "baichuan-refuses-bnb-config",
    Text("The model does not load for QLoRA", "模型无法以 QLoRA 方式加载"),
    Text(
        "Its constructor takes any `quantization_config` for that of its own 4-bit checkpoints.",
        "它的构造函数把任何 `quantization_config` 都当作自家 4-bit 权重的配置。",
    ),
    Text(
        "In the model's `__init__`, delete the block that tests `config.quantization_config` and calls `quantize_offline`.",
        "在模型的 `__init__` 中，删除检查 `config.quantization_config` 并调用 `quantize_offline` 的那段代码。",
    ),
    log=(Clue("'BitsAndBytesConfig' object is not subscriptable"),),
    in_code="warning",
    repairs=("baichuan-with-bitsandbytes",),
)


define(
    "quantizer-not-imported",
    Text("The checkpoint needs glm-doctor's quantizer", "该权重需要 glm-doctor 的量化器"),
    Text(
        "`glm-doctor quantize` wrote it, and transformers learns that format only when glm_doctor_quant is imported.",
        "它由 `glm-doctor quantize` 生成，而 transformers 只有在导入 glm_doctor_quant 之后才认识这种格式。",
    ),
    Text(
        "Put `import glm_doctor_quant` before `from_pretrained`.",
        "在 `from_pretrained` 之前加上 `import glm_doctor_quant`。",
    ),
    Text(
        "Editing config.json, which loads the packed codes as weights.",
        "修改 config.json：打包的编码会被当作权重加载。",
    ),
    log=clues("import glm_doctor_quant before loading this model", "Unknown quantization type, got glm_doctor"),
)

define(
    "quantized-codes-load-as-weights",
    Text(
        "Without `import glm_doctor_quant`, this checkpoint loads and gives garbage",
        "缺少 `import glm_doctor_quant` 时，该权重能够加载，但结果是错的",
    ),
    Text(
        "The first release of `glm-doctor quantize` wrote it. transformers passes over a quantizer that it does not know, and takes the int8 codes for the weights.",
        "它由第一个版本的 `glm-doctor quantize` 生成。transformers 会跳过不认识的量化器，把 int8 编码直接当作权重。",
    ),
    Text(
        "Put `import glm_doctor_quant` before every `from_pretrained`, or quantize the float model again.",
        "在每个 `from_pretrained` 之前加上 `import glm_doctor_quant`，或重新量化浮点模型。",
    ),
    Text(
        "Deleting `quantization_config`, as transformers' warning advises.",
        "按照 transformers 的警告删除 `quantization_config`。",
    ),
    area="weights",
    in_code="warning",
    code_needs=(needs.BUILT_IN,),
    repairs=("require-quantizer",),
)


def _served_by_sharding(environment: Environment, target: Target) -> Iterator[Sighting]:
    if target.is_bitsandbytes and environment.has("lmdeploy"):
        yield Sighting("warning", verbatim(f"config.json: quantization_config; {environment.stated('lmdeploy')}"))


define(
    "params4bit-rewrapped",
    Text("A bitsandbytes model cannot move to the meta device", "bitsandbytes 模型无法移到 meta 设备"),
    Text(
        "torch wraps each moved weight in a new Parameter, which bitsandbytes' classes do not survive. Tensor-parallel engines make this move.",
        "torch 会把移动后的权重重新包装成 Parameter，而 bitsandbytes 的参数类不支持这样做。张量并行引擎会执行这种移动。",
    ),
    Text(
        "Call `glm_doctor.preflight()` in each process that makes the move. An engine that shards the weights itself may still need an unquantized checkpoint.",
        "在每个执行该移动的进程中调用 `glm_doctor.preflight()`。自行切分权重的引擎可能仍然需要未量化的权重。",
    ),
    Text(
        "Overriding `detach()` to return a bare `Params4bit`, which loses `quant_state`.",
        "重写 `detach()` 使其返回新的 `Params4bit`：`quant_state` 会丢失。",
    ),
    log=(
        *(
            Clue(f"Creating a Parameter from an instance of type {name} requires that detach()")
            for name in ("Params4bit", "Int8Params")
        ),
        Clue(
            "__new__() got an unexpected keyword argument '_is_hf_initialized'",
            detail=Text(
                "This form comes from transformers 5 with older neighbours: upgrade accelerate to 1.13 or bitsandbytes to 0.50.",
                "这种形式来自 transformers 5 搭配较旧的依赖：请把 accelerate 升级到 1.13，或把 bitsandbytes 升级到 0.50。",
            ),
        ),
    ),
    in_code="error",
    in_environment=by_rules("params4bit-rewrapped"),
    in_target=_served_by_sharding,
    environment_needs=(needs.BITSANDBYTES, needs.ACCELERATE, needs.TRANSFORMERS),
    target_needs=(needs.USES_BITSANDBYTES, needs.installed("lmdeploy")),
    code_needs=needs.SCRIPT_CODE,
)
