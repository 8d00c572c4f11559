"""Failures to build and load a model from its own code."""

from glm_doctor_quant.common.text import Text

from ..signature import Clue, clues, signature_list

SIGNATURES, define = signature_list(in_code="error")

MODEL_FRAMES = ("chatglm", "baichuan")

define(
    "remote-code-needs-newer-transformers",
    Text("The model's code needs a later transformers", "模型代码需要更新的 transformers"),
    Text(
        "It uses names and tokenizer settings that this release does not have yet.",
        "它用到了当前版本还没有的名称和分词器设置。",
    ),
    wrong_remedy=Text(
        "Upgrading to the newest transformers alone, where other parts of the code break.",
        "只把 transformers 升级到最新：代码的其他部分又会出错。",
    ),
    log=(
        Clue("cannot import name 'is_torch_npu_available'", also=MODEL_FRAMES),
        *clues(
            "cannot import name 'GenerationConfig' from 'transformers",
            "No module named 'transformers.generation'",
            also=("modeling_chatglm.py", "modeling_baichuan.py"),
        ),
        Clue("ChatGLMConfig' object has no attribute '_attn_implementation'"),
        Clue("ChatGLM{name}' object has no attribute '_set_gradient_checkpointing'"),
    ),
    affects={
        "imports-npu-check": "<4.32",
        "relies-on-saved-tokens": "<4.34",
        "relies-on-chat-template": "<4.38",
        "no-checkpointing-switch": "<4.35",
        "reads-attn-implementation": "<4.36",
    },
    repairs=("tokenizer-on-old-transformers", "load-on-old-transformers", "checkpointing-switch"),
)

define(
    "config-attribute-missing",
    Text("The model does not load: its config lacks an attribute", "模型无法加载：配置对象缺少属性"),
    Text(
        "transformers 5 drops `max_length` and `use_cache` from configs, and the model reads them.",
        "transformers 5 从配置中去掉了 `max_length` 和 `use_cache`，而模型仍会读取它们。",
    ),
    wrong_remedy=Text(
        "Adding `max_length` to config.json, where it is already ignored.",
        "在 config.json 中加入 `max_length`：它会被忽略。",
    ),
    log=(
        *(Clue(f"ChatGLMConfig' object has no attribute '{name}'") for name in ("max_length", "use_cache")),
        Clue(
            "ChatGLMConfig' object has no attribute 'num_hidden_layers'",
            also=("vllm",),
            detail=Text("vLLM asks for this one: upgrade vLLM first.", "读取这个属性的是 vLLM：请先升级 vLLM。"),
        ),
    ),
    affects=">=5",
    repairs=("keep-config-attributes",),
)

define(
    "remote-code-transformers-5",
    Text("The model is not built as transformers 5 requires", "模型的构建方式不符合 transformers 5 的要求"),
    Text(
        "transformers 5 builds on the meta device, and needs `post_init()` and `GenerationMixin`.",
        "transformers 5 在 meta 设备上构建模型，并要求调用 `post_init()`、继承 `GenerationMixin`。",
    ),
    wrong_remedy=Text(
        "Adding each missing attribute by hand: the model then loads, and can be silently wrong.",
        "逐个手动补上缺少的属性：模型虽能加载，结果却可能悄悄出错。",
    ),
    log=(
        Clue("object has no attribute 'all_tied_weights_keys'"),
        Clue("'list' object has no attribute 'keys'", also=("tied_weight",)),
        Clue("ChatGLMForConditionalGeneration' object has no attribute 'generate'"),
        Clue("BaichuanForCausalLM' object has no attribute 'generate'"),
    ),
    affects={"no-post-init": ">=5", "computed-table": ">=5", "no-generation-mixin": ">=5.5"},
    repairs=("load-on-transformers-5", "bridge-generate"),
)

define(
    "torch-dtype-is-string",
    Text("The model does not load without an explicit dtype", "不显式指定 dtype 时模型无法加载"),
    Text(
        "transformers 4.49.0 leaves `config.torch_dtype` a string, which the model hands to its layers.",
        "transformers 4.49.0 把 `config.torch_dtype` 留作字符串，而模型直接把它传给各层。",
    ),
    wrong_remedy=Text("Changing torch.", "更换 torch。"),
    log=(Clue("dtype=str", also=("empty() received an invalid combination of arguments",)),),
    affects="==4.49.0",
    repairs=("parse-torch-dtype",),
)

define(
    "weights-reinitialised",
    Text("The weights are silently random after loading", "加载后权重会悄悄变成随机值"),
    Text(
        "transformers 5.0 and 5.1 run the model's `_init_weights` over what they have just loaded.",
        "transformers 5.0 和 5.1 会对刚加载的权重再执行一遍模型的 `_init_weights`。",
    ),
    wrong_remedy=Text("Downloading the weights again: the files are sound.", "重新下载权重：文件本身没有问题。"),
    affects=">=5,<5.2",
    repairs=("keep-loaded-weights",),
)

define(
    "tied-head-undeclared",
    Text("The output head's tie to the embeddings is not declared", "没有声明输出层与词嵌入共享权重"),
    Text(
        "Saving as safetensors refuses the shared tensor, and transformers 5 does not tie it.",
        "保存为 safetensors 时会拒绝共享的张量，transformers 5 则不再绑定它们。",
    ),
    log=(Clue("The weights trying to be saved contained shared tensors", also=("word_embeddings",), alone=True),),
    in_code="warning",
    affects=">=4.40",
    repairs=("declare-tied-head",),
)
