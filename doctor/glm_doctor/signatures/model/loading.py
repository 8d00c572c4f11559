"""Failures to build and load a model from its own code."""

from glm_doctor_quant.common.text import Text, verbatim

from .. import needs
from ..signature import Clue, Sighting, clues, signature_list

SIGNATURES, define = signature_list(in_code="error")

MODEL_FRAMES = ("chatglm", "baichuan")

define(
    "native-port-exists",
    Text("This model is built into your transformers", "你的 transformers 已内置该模型"),
    Text(
        "The folder's own code is used only if you ask for it. The built-in class is kept up to date, and needs no repair.",
        "只有明确要求时才会使用目录自带的代码。内置的类持续有人维护，无需修复。",
    ),
    Text(
        "First try loading it without `trust_remote_code=True`. The findings about its own code then do not apply.",
        "请先尝试不带 `trust_remote_code=True` 加载。这样，有关其自带代码的问题都不再适用。",
    ),
    comes_first=True,
    in_code=None,
    in_target=lambda environment, target: (
        [Sighting("info", verbatim(target.native_port))] if target.native_port else []
    ),
    target_needs=(needs.OWN_CODE,),
)

define(
    "model-code-unproven",
    Text("This model is unproven until `rehearse` passes", "在 `rehearse` 通过之前，该模型未经验证"),
    Text(
        "It is of no family that glm-doctor knows, so it is checked and repaired by the shape of its code alone. It may have other faults, and some give wrong results with no error.",
        "它不属于 glm-doctor 已知的模型家族，因此只按代码结构检查和修复。它可能还有其他问题，其中一些不会报错，只会给出错误的结果。",
    ),
    Text(
        "After any repair, run `glm-doctor rehearse MODEL --trust-remote-code`. It runs the model's code on a tiny twin.",
        "修复之后请运行 `glm-doctor rehearse 模型 --trust-remote-code`，它会在一个微型副本上运行该模型的代码。",
    ),
    in_code=None,
    in_target=lambda environment, target: [Sighting("warning", verbatim(name)) for name in target.unproven_code],
    target_needs=(needs.OWN_CODE, needs.ALL_CODE),
)

define(
    "remote-code-name-removed",
    Text("The model's code imports a name that some releases lack", "模型代码导入了某些版本中没有的名称"),
    Text(
        "transformers adds and removes its helpers from release to release. One missing name stops the whole file.",
        "transformers 的辅助函数会随版本增删。只要缺少一个名称，整个文件就无法导入。",
    ),
    log=(
        Clue(
            "cannot import name '{name}' from 'transformers",
            also=("transformers_modules",),
            unless=("is_torch_npu_available", "GenerationConfig"),
        ),
    ),
    repairs=("import-or-stand-in",),
)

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
        "imports-flash-attn": "<4.45",
        "relies-on-saved-tokens": "<4.34",
        "relies-on-chat-template": "<4.38",
        "no-checkpointing-switch": "<4.35",
        "reads-attn-implementation": "<4.36",
    },
    repairs=("tokenizer-on-old-transformers", "load-on-old-transformers", "checkpointing-switch", "hide-flash-import"),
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
        "transformers 5 builds on the meta device, which leaves computed tables as garbage. It needs `post_init()` and `GenerationMixin`, and has dropped or changed methods and settings that the code uses. It does not quantize a subclass of `Linear`.",
        "transformers 5 在 meta 设备上构建模型，计算得到的表因此会变成无意义的值。它要求调用 `post_init()`、继承 `GenerationMixin`，并删除或改变了代码用到的一些方法和配置项。它也不会量化 `Linear` 的子类。",
    ),
    wrong_remedy=Text(
        "Adding each missing attribute by hand: the model then loads, and can be silently wrong.",
        "逐个手动补上缺少的属性：模型虽能加载，结果却可能悄悄出错。",
    ),
    log=(
        Clue("object has no attribute 'all_tied_weights_keys'"),
        Clue("'list' object has no attribute 'keys'", also=("tied_weight",)),
        *clues(
            "ChatGLMForConditionalGeneration' object has no attribute 'generate'",
            "ForCausalLM' object has no attribute 'generate'",
            "LMHeadModel' object has no attribute 'generate'",
            "object has no attribute 'get_head_mask'",
        ),
    ),
    affects={
        **dict.fromkeys(("no-post-init", "computed-table", "tied-keys-in-a-list", "own-tying"), ">=5"),
        **dict.fromkeys(("own-rope-scaling", "removed-member", "sdpa-undeclared", "own-linear"), ">=5"),
        "no-generation-mixin": ">=5.5",
        "old-cache-name": ">=5.24",
    },
    repairs=(
        "load-on-transformers-5",
        "bridge-generate",
        "keep-config-attributes",
        "declare-tied-head",
        "supply-removed-members",
        "load-on-old-transformers",
    ),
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
        "transformers 5.0 and 5.1 run the model's `_init_weights` over what they have just loaded. Later releases still do for a layer that has a computed buffer.",
        "transformers 5.0 和 5.1 会对刚加载的权重再执行一遍模型的 `_init_weights`。对于带有计算所得缓冲区的层，更新的版本仍会如此。",
    ),
    wrong_remedy=Text("Downloading the weights again: the files are sound.", "重新下载权重：文件本身没有问题。"),
    affects={"draws-own": ">=5,<5.2", "draws-children": ">=5"},
    repairs=("keep-loaded-weights",),
)

define(
    "tied-head-undeclared",
    Text("The output head's tie to the embeddings is not declared", "没有声明输出层与词嵌入共享权重"),
    Text(
        "Saving as safetensors refuses the shared tensor, and transformers 5 does not tie it.",
        "保存为 safetensors 时会拒绝共享的张量，transformers 5 则不再绑定它们。",
    ),
    log=(Clue("The weights trying to be saved contained shared tensors", also=("word_embeddings",)),),
    in_code="warning",
    affects=">=4.40",
    repairs=("declare-tied-head",),
)
