"""Failures of generation and chat."""

from glm_doctor_quant.common.text import Text

from .. import needs
from ..signature import Clue, clues, signature_list

SIGNATURES, define = signature_list(in_code="warning")

define(
    "extract-past-api-drift",
    Text("Generation fails after the first token", "生成第一个 token 之后就会失败"),
    Text(
        "The model calls a private helper that changed in transformers 4.44 and went in 4.49.",
        "模型调用的私有函数在 transformers 4.44 中改变，在 4.49 中被删除。",
    ),
    wrong_remedy=Text(
        "Removing only the keyword, which leads on to kv-cache-tuple-drift.",
        "只删掉那个关键字参数：接着会遇到 kv-cache-tuple-drift。",
    ),
    log=(
        Clue("_extract_past_from_model_output() got an unexpected keyword argument"),
        Clue("object has no attribute '_extract_past_from_model_output'"),
    ),
    in_code="error",
    affects={"passes-cache-format": ">=4.44", "plain-call": ">=4.49"},
    repairs=("read-cache-directly",),
)

define(
    "kv-cache-tuple-drift",
    Text("Generation fails on its own cache", "生成时读取自己的缓存会失败"),
    Text(
        "A private helper returns `(name, cache)` from transformers 4.42, and the model expects the other form.",
        "某个私有函数从 transformers 4.42 起返回 `(name, cache)`，而模型期望的是另一种形式。",
    ),
    wrong_remedy=Text("Swapping between neighbouring versions.", "在相邻版本之间来回切换。"),
    log=(
        Clue(
            "too many values to unpack (expected 2",
            also=(
                "cache_k, cache_v = kv_cache",
                "kv_cache = self.self_attention(",
                "= self._extract_past_from_model_output(",
                "in _update_model_kwargs_for_generation",
                "in stream_generate",
            ),
        ),
        # `chat` says the same of a malformed history, and `forward` of ids with a dimension too many.
        Clue(
            "modeling_chatglm.py {line} in forward {code} too many values to unpack (expected 2",
            unless=("input_ids.shape ValueError",),
        ),
        Clue(
            "'str' object has no attribute 'shape'", also=("get_masks", "modeling_chatglm.py", "past_key_values[0][0]")
        ),
    ),
    in_code="error",
    affects={"expects-pair": "<4.42", "passes-cache-format": ">=4.42,<4.44", "plain-call": ">=4.42,<4.49"},
    repairs=("read-cache-directly",),
)

define(
    "dynamic-cache-into-legacy-code",
    Text("Generation fails on transformers' cache object", "生成时无法处理 transformers 的缓存对象"),
    Text(
        "From transformers 4.54, `generate` passes an empty cache object where the model expects nothing or tuples.",
        "从 transformers 4.54 起，`generate` 会传入空的缓存对象，而模型期望的是空值或元组。",
    ),
    wrong_remedy=Text(
        "`use_cache=False`, which is slow, and wrong on ChatGLM2.",
        "`use_cache=False`：很慢，而且在 ChatGLM2 上结果是错的。",
    ),
    log=(
        Clue("'NoneType' object has no attribute 'shape'", also=("in get_masks", "past_key_values[0][0].shape")),
        *clues("'DynamicCache' object is not subscriptable", "Cache only has 0 layers", also=("chatglm", "baichuan")),
        Clue("ChatGLMConfig' object has no attribute 'num_hidden_layers'", unless=("vllm",)),
    ),
    in_code="error",
    affects={"own-cache-update": ">=4.54,<5|>=5.1", "inherited-cache-update": ">=4.54,<5|>=5.1,<5.24"},
    repairs=("bridge-generate",),
)

define(
    "cache-method-removed",
    Text("The model calls a method that its cache no longer has", "模型调用了缓存对象已不再提供的方法"),
    Text(
        "Cache objects lost `get_max_length` in transformers 4.49, `get_usable_length` and `seen_tokens` in 4.54, and the conversions to and from tuples in 5.",
        "缓存对象在 transformers 4.49 中删除了 `get_max_length`，在 4.54 中删除了 `get_usable_length` 和 `seen_tokens`，在 5 中删除了与元组互相转换的方法。",
    ),
    wrong_remedy=Text("`use_cache=False`, which makes generation slow.", "`use_cache=False`：生成会变得很慢。"),
    log=(
        Clue("'DynamicCache' has no attribute 'from_legacy_cache'"),
        *(
            Clue(f"'DynamicCache' object has no attribute '{name}'")
            for name in ("get_max_length", "get_usable_length", "seen_tokens", "to_legacy_cache")
        ),
    ),
    in_code="error",
    affects={"max-length": ">=4.49", "usable-length": ">=4.54", "tuples": ">=5"},
    repairs=("keep-old-cache",),
)

define(
    "beam-cache-not-reordered",
    Text("Beam search is silently wrong", "束搜索的结果会悄悄出错"),
    Text(
        "From transformers 5.24, `generate` reorders the cache under a name that the model does not store it by.",
        "从 transformers 5.24 起，`generate` 按另一个名字重排缓存，而模型并不用该名字保存。",
    ),
    wrong_remedy=Text("Tuning the beams or the length penalty.", "调整束宽或长度惩罚。"),
    affects=">=5.24",
    repairs=("bridge-generate",),
)

define(
    "generate-without-cache-wrong",
    Text("Generation is silently wrong with the cache off", "关闭缓存时生成结果会悄悄出错"),
    Text(
        "The model feeds only the last token even with no cache, as after training with `config.use_cache = False`.",
        "即使没有缓存，模型也只输入最后一个 token；训练时设置 `config.use_cache = False` 之后就会如此。",
    ),
    wrong_remedy=Text("Training again, as if the fine-tune had failed.", "以为微调失败而重新训练。"),
    repairs=("bridge-generate",),
)

define(
    "stream-generate-private-api",
    Text("`stream_chat` and `stream_generate` fail", "`stream_chat` 和 `stream_generate` 无法运行"),
    Text(
        "They copy the sampling loop of 2023, and call private helpers that have changed since transformers 4.42.",
        "它们照搬了 2023 年的采样循环，所调用的私有函数从 transformers 4.42 起已经改变。",
    ),
    wrong_remedy=Text("Going back to 4.42, which swaps one message for another.", "退回 4.42：只是换了一条报错。"),
    log=(
        Clue("'GenerationConfig' object has no attribute '_eos_token_tensor'"),
        Clue("_get_logits_warper() missing 1 required positional argument"),
        Clue("object has no attribute '_get_logits_warper'"),
        Clue("stopping_criteria() missing 1 required positional argument", also=("stream_generate",)),
    ),
    affects=">=4.42",
    repairs=("stream-through-generate",),
)

define(
    "stream-package-unusable",
    Text("The model needs a streaming package that no longer imports", "模型依赖的流式输出包已无法导入"),
    Text(
        "Its chat imports transformers_stream_generator, which fails from transformers 4.57. transformers checks that import as it loads the model, so the model fails even if you do not stream.",
        "它的对话方法会导入 transformers_stream_generator，而该包从 transformers 4.57 起无法导入。transformers 在加载模型时就会检查这条导入，因此即使不用流式输出也会失败。",
    ),
    wrong_remedy=Text("Installing that package again.", "重新安装该包。"),
    log=(Clue("cannot import name '{name}' from 'transformers", also=("transformers_stream_generator",)),),
    in_code=lambda environment, target: "error" if environment.has("transformers", ">=4.57") else "warning",
    repairs=("stream-without-package",),
)

define(
    "sampling-settings-refused",
    Text("Saving the model can fail on its generation settings", "保存模型时可能因生成设置而失败"),
    Text(
        "Its generation_config.json has sampling settings, such as `top_p`, but does not turn sampling on. transformers loads such a file, and most releases refuse to save it, which ends a training run at its first checkpoint.",
        "它的 generation_config.json 含有 `top_p` 等采样设置，却没有开启采样。transformers 可以加载这样的文件，但多数版本拒绝保存它，训练会因此在第一个检查点中止。",
    ),
    Text(
        "Before saving, set `model.generation_config.do_sample = True`, or set those settings to None.",
        "保存之前设置 `model.generation_config.do_sample = True`，或把这些设置改为 None。",
    ),
    log=(Clue("Fix these issues to save the configuration"),),
    repairs=("save-sampling-settings",),
)

define(
    "eval-on-model-output",
    Text("A chat with tools runs the model's reply as Python", "带工具的对话会把模型的回复当作 Python 执行"),
    Text(
        "The model's code passes the reply to `eval`, so whoever writes the prompt can run code.",
        "模型代码把回复传给 `eval`，因此能写提示词的人就能执行代码。",
    ),
    wrong_remedy=Text(
        "Filtering the prompt: a reply can spell code in any way.", "过滤提示词：回复可以用任意方式拼出代码。"
    ),
    repairs=("read-tool-calls-as-data",),
)

define(
    "process-response-unpack",
    Text("`chat` fails on a reply of one line", "回复只有一行时 `chat` 会失败"),
    Text(
        "Early ChatGLM3 code expects a line of metadata before each reply, which fine-tuned and base models do not write.",
        "早期的 ChatGLM3 代码认为每条回复前都有一行元数据，而微调后的模型和基座模型不会输出它。",
    ),
    wrong_remedy=Text("Putting a newline before every answer in the training data.", "在每条训练答案前加一个换行。"),
    log=(
        Clue(
            "not enough values to unpack (expected 2, got 1)",
            also=("process_response", "metadata, content = response.split"),
        ),
    ),
    repairs=("accept-one-line-replies",),
)

define(
    "runaway-or-garbage-output",
    Text("Generation does not stop where a reply ends", "生成不会在回复结束处停止"),
    Text(
        "The stop ids were lost in an export: GLM-4 needs those of `<|endoftext|>`, `<|user|>` and `<|observation|>`. With the right ids, the labels had no end token, or the chat format differs from training.",
        "导出时丢失了停止 id：GLM-4 需要 `<|endoftext|>`、`<|user|>` 和 `<|observation|>` 三个。如果 id 无误，则是标签中没有结束符，或对话格式与训练时不同。",
    ),
    Text(
        "Give `generate` every stop id of the model. End each training answer with the end token, and prompt with the format that you trained with.",
        "把模型的全部停止 id 传给 `generate`。每条训练答案都以结束符结尾，推理时使用与训练相同的格式。",
    ),
    Text("A repetition penalty, or downloading the model again.", "加重复惩罚，或重新下载模型。"),
    area="model",
    code_needs=(needs.MODEL, needs.TOKENIZER_SETTINGS, needs.VOCABULARY),
    repairs=("restore-stop-ids",),
)

define(
    "attention-reads-stale-memory",
    Text("A very short prompt can silently give NaN on a CPU", "在 CPU 上，很短的提示词可能悄悄产生 NaN"),
    Text(
        "For small matrices, torch 2.0's `baddbmm(beta=0)` multiplies uninitialised memory by zero, and that memory can hold NaN.",
        "对于小矩阵，torch 2.0 的 `baddbmm(beta=0)` 会把未初始化的内存乘以零，而其中可能含有 NaN。",
    ),
    wrong_remedy=Text("Setting a seed, which does not reach that memory.", "设置随机种子：它影响不到那块内存。"),
    in_code=lambda environment, target: (
        "warning" if environment.is_cpu_only and environment.has("torch", "<2.1") else "info"
    ),
    repairs=("multiply-plainly",),
)
