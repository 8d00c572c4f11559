"""What today's downloads need: those that another tool quantized, and those that transformers 5 saved."""

from __future__ import annotations

from collections.abc import Iterator

from glm_doctor_fixes.libraries import is_among
from glm_doctor_quant.common.text import Text, verbatim

from ...facts.environment import Environment
from ...facts.target import Target
from ...fit import is_widened
from ...knowledge.quantizations import METHODS, Method
from .. import needs
from ..signature import Clue, Sighting, clues, gibibytes, signature_list, some

SIGNATURES, define = signature_list(area="model")

STORED = Text("{name}, {size} as stored", "{name}，存储大小 {size}")
SERVE = Text("It is served by {engines}.", "可以用 {engines} 部署。")
LOADED_WITH = Text("transformers loads it with {packages}.", "transformers 加载它需要 {packages}。")
ONLY_SERVED = Text(
    "It is made for {engines}, and not for transformers.", "它是为 {engines} 准备的，而不是 transformers。"
)
IS_READ = Text(
    "`glm-doctor merge`, `quantize`, `convert` and `verify` read it as it is.",
    "`glm-doctor merge`、`quantize`、`convert` 和 `verify` 可以直接读取它。",
)
LACKS = Text("transformers needs {packages} to load it", "transformers 需要 {packages} 才能加载它")
INSTALL = Text("Run `pip install {packages}`.", "运行 `pip install {packages}`。")
NEEDS_CARD = Text(
    "{name} needs an NVIDIA card of compute capability {major}.{minor} or later ({cards})",
    "{name} 需要计算能力 {major}.{minor} 及以上的 NVIDIA 显卡（{cards}）",
)
WIDENED = Text(
    "On this machine transformers 5 turns it into 16-bit floats, which take twice the memory. transformers 4 refuses it.",
    "在这台机器上，transformers 5 会把它转成 16 位浮点，占用两倍的内存；transformers 4 则拒绝加载。",
)


def _packages(environment: Environment, method: Method) -> tuple[str, ...]:
    release = environment.packages.get("transformers", "5")
    return next((names for releases, names in (method.packages or {}).items() if is_among(release, releases)), ())


def _download(environment: Environment, target: Target) -> Iterator[Sighting]:
    if not (quantization := target.quantization):
        return
    method = METHODS.get(quantization.method)
    evidence = verbatim(quantization.described(method.name if method else quantization.method))
    if target.weights and target.weights.tensors:
        evidence = STORED.format(name=evidence, size=gibibytes(sum(target.weights.bytes_by_dtype.values())))
    if method is None:
        yield Sighting("info", evidence)
        return
    if method.packages is None:
        yield Sighting("info", evidence, ONLY_SERVED.format(engines=method.engines))
        return
    choices = [need.split("|") for need in _packages(environment, method)]
    absent = [names[0] for names in choices if not any(map(environment.has, names))]
    yield Sighting("info", evidence, SERVE.format(engines=method.engines))
    if method.is_read:
        yield Sighting("info", evidence, IS_READ)
    if absent and environment.has("transformers"):
        yield Sighting("warning", LACKS.format(packages=", ".join(absent)), INSTALL.format(packages=" ".join(absent)))
    else:
        yield Sighting("info", evidence, LOADED_WITH.format(packages=", ".join(names[0] for names in choices)))
    if method.first_card:
        major, minor = method.first_card
        card = NEEDS_CARD.format(name=method.name, major=major, minor=minor, cards=method.cards)
        yield Sighting("warning", card, WIDENED) if is_widened(environment, quantization) else Sighting("info", card)


define(
    "quantized-by-another-tool",
    Text("The model was quantized by another tool", "模型由其他工具量化"),
    Text(
        "Each form of quantization needs its own library, and some need a recent card.",
        "每种量化格式都需要各自的库，有些还需要较新的显卡。",
    ),
    Text(
        "For the best quality in a merge or in another quantization, start from the float model, if it is published.",
        "如果浮点模型已经发布，合并或改用其他量化方式时请从它开始，质量最好。",
    ),
    Text(
        "Deleting `quantization_config`: the codes would be loaded as weights.",
        "删除 `quantization_config`：量化后的编码会被当作权重加载。",
    ),
    log=(
        *clues(
            "Loading a GPTQ quantized model requires",
            "Loading an AWQ quantized model requires",
            "Using `compressed_tensors` quantized models requires",
            "FP8 quantized models is only supported on GPUs with compute capability",
            "is needed for FP8 quantization",
        ),
        Clue("Unknown quantization type, got", unless=("glm_doctor",)),
    ),
    in_target=_download,
    target_needs=(needs.MODEL,),
)

define(
    "saved-by-transformers-5",
    Text("transformers 4 misreads this folder", "transformers 4 会错误地读取这个目录"),
    Text(
        "transformers 5 saves the rope settings and the tokenizer under new names. transformers 4, which many serving engines pin, then runs the model with the wrong positions, or cannot load the tokenizer.",
        "transformers 5 用新的名称保存 rope 设置和分词器。许多推理引擎固定使用的 transformers 4 会因此用错误的位置编码运行模型，或者无法加载分词器。",
    ),
    Text(
        "Use transformers 5, or copy config.json and the tokenizer's files from the model that this one was made from.",
        "改用 transformers 5，或者从原模型复制 config.json 和分词器文件。",
    ),
    Text("Training again: the weights are right.", "重新训练：权重本身没有问题。"),
    log=(
        Clue("Tokenizer class TokenizersBackend does not exist"),
        Clue(
            "'list' object has no attribute 'keys'", also=("_set_model_specific_special_tokens", "extra_special_tokens")
        ),
        Clue("'NoneType' object is not subscriptable", also=('rope_scaling["mrope_section"]',)),
    ),
    code_needs=(needs.CHECKPOINT,),
    repairs=("spell-rope-for-both", "name-tokenizer-for-both"),
)


def _stacked_adapter(environment: Environment, target: Target) -> Iterator[Sighting]:
    if target.adapter and target.adapter.on_stacked_experts and environment.has("transformers", "<5"):
        yield Sighting("error", some(target.adapter.on_stacked_experts))


define(
    "expert-adapter-needs-transformers-5",
    Text("transformers 4 leaves out the adapter's experts", "transformers 4 会漏掉适配器中的专家层"),
    Text(
        "The adapter was trained on the stacked experts of transformers 5. In transformers 4 each expert is a layer of its own, so peft loads only the rest of the adapter, with no error.",
        "该适配器是在 transformers 5 的堆叠专家层上训练的。在 transformers 4 中每个专家是独立的层，所以 peft 只会加载适配器的其余部分，而且不报错。",
    ),
    Text(
        "Run `glm-doctor merge BASE ADAPTER --out DIR`, which works on either release, and load the merged model.",
        "运行 `glm-doctor merge BASE ADAPTER --out DIR`（在两个版本上都可用），然后加载合并后的模型。",
    ),
    Text(
        "Deleting `target_parameters`, which drops the experts' training.",
        "删除 `target_parameters`：专家层的训练成果会丢失。",
    ),
    in_target=_stacked_adapter,
    target_needs=(needs.ADAPTER, needs.LORA, needs.TRANSFORMERS),
)
