"""Failures of a model's tokenizer code."""

from glm_doctor_quant.common.text import Text

from ...facts.environment import Environment
from ...facts.target import Target
from ...findings import Severity
from .. import needs
from ..signature import Clue, clues, signature_list

SIGNATURES, define = signature_list(in_code="warning", code_needs=needs.TOKENIZER_CODE)


def _path_is_garbled(environment: Environment, target: Target) -> Severity:
    if environment.garbles(target.path_as_loaded):
        return "error"
    return "warning" if environment.garbles(target.directory) else "info"  # which fails only by its full path


define(
    "sentencepiece-path-not-ascii",
    Text(
        "On Windows, the tokenizer does not load from a path with Chinese in it",
        "在 Windows 上，分词器无法从含中文的路径加载",
    ),
    Text(
        "There, sentencepiece opens only paths that are all ASCII, and says that the file is missing. A Chinese user name puts the download caches in such a path.",
        "Windows 上的 sentencepiece 只能打开纯 ASCII 的路径，否则会报告文件不存在。用户名是中文时，下载缓存也位于这样的路径中。",
    ),
    Text(
        "Start the script with `glm-doctor run`. Or move the model to a path such as `D:\\models`; for a downloaded model, set HF_HOME or MODELSCOPE_CACHE to one.",
        "用 `glm-doctor run` 启动脚本。或者把模型移到 `D:\\models` 这样的路径；对于自动下载的模型，把 HF_HOME 或 MODELSCOPE_CACHE 设为这样的路径。",
    ),
    Text("Downloading tokenizer.model again.", "重新下载 tokenizer.model。"),
    log=clues(
        'Not found: "{path}": No such file or directory',
        'Not found: "{path}": Illegal byte sequence',
        when=lambda gaps: not gaps["path"].isascii() and not gaps["path"].startswith("/"),
    ),
    in_code=_path_is_garbled,
    repairs=("open-any-path",),
)

define(
    "tokenizer-init-order",
    Text("The tokenizer does not load", "分词器无法加载"),
    Text(
        "From transformers 4.34 the base constructor reads the vocabulary, which this class builds afterwards.",
        "从 transformers 4.34 起，基类构造函数会读取词表，而这个类在那之后才建立词表。",
    ),
    wrong_remedy=Text(
        "Editing the copy under transformers_modules, which is overwritten.",
        "修改 transformers_modules 下的副本：它会被覆盖。",
    ),
    log=(
        *(Clue(f"ChatGLMTokenizer' object has no attribute '{name}'") for name in ("sp_tokenizer", "tokenizer")),
        *(Clue(f"ChatGLMTokenizer has no attribute {name}") for name in ("sp_tokenizer", "tokenizer", "vocab_size")),
        Clue("BaichuanTokenizer' object has no attribute 'sp_model'"),
        *(Clue(f"BaichuanTokenizer has no attribute {name}") for name in ("sp_model", "vocab_size")),
        Clue("Tokenizer' object has no attribute 'sp_model'", also=("get_vocab", "vocab_size"), alone=True),
        # transformers 5 answers a property's AttributeError with the property itself.
        Clue(
            "'property' object cannot be interpreted as an integer",
            also=("tokenization_chatglm", "tokenization_baichuan"),
        ),
    ),
    in_code="error",
    affects=">=4.34",
    repairs=("vocabulary-first",),
)

define(
    "tokenizer-pad-padding-side-kwarg",
    Text("The tokenizer cannot encode", "分词器无法编码"),
    Text(
        "From transformers 4.45 each encode passes `padding_side` to `_pad`, which does not take it.",
        "从 transformers 4.45 起，每次编码都会给 `_pad` 传入 `padding_side`，而它不接受该参数。",
    ),
    wrong_remedy=Text("Going back to 4.44, where generation breaks instead.", "退回 4.44：生成又会出错。"),
    log=(Clue("_pad() got an unexpected keyword argument 'padding_side'"),),
    in_code="error",
    affects=">=4.45",
    repairs=("accept-padding-side",),
)

define(
    "tokenizer-special-token-no-setter",
    Text(
        "Assigning a special token fails or is silently ignored",
        "给特殊 token 赋值会失败，或被悄悄忽略",
    ),
    Text(
        "Its special tokens are fixed properties. A script's `pad_token` or `eos_token` has no effect, and a saved tokenizer may not load again, because loading assigns them too.",
        "它的特殊 token 是固定的属性。脚本设置的 `pad_token` 或 `eos_token` 不会生效；加载时也会给它们赋值，所以保存后的分词器可能无法再次加载。",
    ),
    wrong_remedy=Text("Merging or training again.", "重新合并或重新训练。"),
    log=(
        *clues("of 'ChatGLMTokenizer' object has no setter", "of 'ChatGLM4Tokenizer' object has no setter"),
        *(Clue(f"can't set attribute '{name}_token") for name in ("eos", "pad", "unk")),
        Clue(
            "AttributeError: can't set attribute",
            also=("tokenization_chatglm.py", "in add_special_tokens", "pad_token", "tokenization_utils_base.py"),
        ),
    ),
    repairs=("reload-tokenizer",),
)

define(
    "tokenizer-setting-passed-twice",
    Text("A saved tokenizer does not load again", "保存后的分词器无法再次加载"),
    Text(
        "The constructor fixes a setting that saving also records, so it is passed twice.",
        "构造函数写死的某个设置也会被保存下来，于是被传入两次。",
    ),
    log=(Clue("got multiple values for keyword argument 'clean_up_tokenization_spaces'"),),
    repairs=("reload-tokenizer",),
)

define(
    "added-token-reuses-id",
    Text("`add_tokens` silently hands out an id that is in use", "`add_tokens` 会悄悄分配已被占用的 id"),
    Text(
        "Special ids collapse into one entry of `get_vocab`, whose length gives the next id.",
        "多个特殊 id 在 `get_vocab` 中合并成一项，而新 id 取自它的长度。",
    ),
    wrong_remedy=Text(
        "Resizing the embeddings to `len(tokenizer)`, which shrinks them and leaves the clash.",
        "把词嵌入调整为 `len(tokenizer)`：词嵌入会变小，冲突依然存在。",
    ),
    affects=">=4.34",
    repairs=("list-every-id",),
)

define(
    "tokenizer-batch-encode-missing",
    Text("Chat cannot encode its prompt", "对话接口无法编码提示词"),
    Text(
        "It calls `batch_encode_plus`, which transformers 5 dropped.",
        "它调用的 `batch_encode_plus` 已在 transformers 5 中移除。",
    ),
    log=(Clue("Tokenizer has no attribute batch_encode_plus", also=("chatglm",)),),
    affects=">=5",
    repairs=("tokenizer-on-transformers-5",),
)

define(
    "tokenizer-output-drift",
    Text("The tokenizer silently gives other text or ids", "分词器会悄悄给出不同的文本或 id"),
    Text(
        "On transformers 5, `decode` drops GLM-4's special tokens, a saved Baichuan tokenizer starts adding BOS, and early ChatGLM-6B adds its markers twice. A model's own fast tokenizer splits text otherwise, `add_bos_token` is ignored beside a tokenizer.json, and `token_type_ids` are left out.",
        "在 transformers 5 上，`decode` 会丢掉 GLM-4 的特殊 token，保存后的 Baichuan 分词器会多加 BOS，早期的 ChatGLM-6B 会重复添加标记。模型自带的快速分词器会以不同方式切分文本，存在 tokenizer.json 时 `add_bos_token` 会被忽略，`token_type_ids` 也不再返回。",
    ),
    wrong_remedy=Text("Patching the decoded text, while the ids stay wrong.", "修补解码后的文本：id 仍然是错的。"),
    affects={
        "joins-bytes": ">=5",
        "changes-its-input": ">=5",
        "own-markers": ">=5",
        "default-inputs": ">=5",
        "own-fast-class": ">=5",
        "markers-in-settings": ">=5",
        "default-pad-token": ">=5",
        "setting-passed-on": ">=5",
        "setting-not-passed-on": "",
    },
    repairs=(
        "tokenizer-on-transformers-5",
        "keep-own-markers-private",
        "save-tokenizer-whole",
        "keep-tokenizer-pipeline",
        "write-start-token",
        "declare-no-pad-token",
    ),
)

define(
    "special-token-read-as-text",
    Text("`text + eos_token` silently gives no end token", "`text + eos_token` 悄悄地得不到结束 token"),
    Text(
        "Baichuan's settings mark its special tokens `single_word`. From transformers 4.34 to 4.57, one that touches a word is then encoded as plain text, and a model that is trained on it does not learn to stop.",
        "Baichuan 的配置把特殊 token 标记为 `single_word`。在 transformers 4.34 至 4.57 上，紧贴文字的特殊 token 会被当作普通文本编码，用这样的数据训练出的模型学不会停止。",
    ),
    wrong_remedy=Text("Cutting the reply at the text `</s>`.", "在文本 `</s>` 处截断回复。"),
    affects=">=4.34,<5",
    repairs=("split-at-special-tokens",),
)

define(
    "tokenizer-pair-fails",
    Text("The tokenizer cannot encode a pair of texts", "分词器无法编码一对文本"),
    Text(
        "GLM-4's code ends a pair with `<eos>`, which was ChatGLM3's name for the end token, and is not in its vocabulary.",
        "GLM-4 的代码用 `<eos>` 结束一对文本；这是 ChatGLM3 中结束 token 的名字，不在它的词表里。",
    ),
    log=(Clue("KeyError: '<eos>'", also=("build_inputs_with_special_tokens",)),),
    repairs=("end-pairs-of-texts",),
)

define(
    "tokenizer-cannot-save",
    Text("The tokenizer cannot be saved", "分词器无法保存"),
    Text(
        "This early revision copies `self.vocab_file`, which it never sets.",
        "这个早期版本要复制 `self.vocab_file`，却从未给它赋值。",
    ),
    log=clues("ChatGLMTokenizer' object has no attribute 'vocab_file'", "ChatGLMTokenizer has no attribute vocab_file"),
    repairs=("save-tokenizer-whole",),
)

define(
    "tokenizer-right-padding-assert",
    Text("The tokenizer refuses to pad on the right", "分词器不支持右侧填充"),
    Text(
        "ChatGLM's `_pad` asserts left padding. A trainer has set right padding, or saved it into the folder's settings.",
        "ChatGLM 的 `_pad` 断言只能左侧填充，而训练脚本设置了右侧填充，或把它存进了目录的配置。",
    ),
    Text(
        "Set `padding_side` to `left` in the script. For a saved folder, set it in tokenizer_config.json.",
        "在脚本中把 `padding_side` 设为 `left`。对于保存出的目录，在 tokenizer_config.json 中修改。",
    ),
    Text("Deleting the assertion: it still pads on the left.", "删掉断言：它仍然在左侧填充。"),
    log=(
        Clue("in _pad {code} AssertionError", also=("tokenization_chatglm",)),
        Clue('assert self.padding_side == "left"', also=("AssertionError",), alone=True),
    ),
    in_code="error",
    repairs=("pad-on-the-left", "pad-scripts-on-the-left"),
)

define(
    "decode-id-out-of-range",
    Text("Decoding fails on an id that has no piece", "解码时遇到没有对应词条的 id 会失败"),
    Text(
        "The output layer has more rows than the vocabulary, and sampling can pick one; labels hold -100; or the tokenizer is of another revision.",
        "输出层的行数多于词表，采样可能选中多出的行；或标签中含有 -100；或分词器来自其他版本。",
    ),
    Text(
        "Before decoding, replace -100 with the pad id, and leave out ids beyond the vocabulary. If it happens often, the output is garbage: check the chat format and the precision.",
        "解码前把 -100 换成 pad id，并去掉超出词表的 id。如果频繁出现，说明输出本身是乱码：请检查对话格式和精度。",
    ),
    Text("Changing the ids in config.json.", "修改 config.json 中的 id。"),
    log=(Clue("piece id is out of range"), Clue("out of range integral type conversion attempted", also=("decode",))),
    repairs=("decode-padding-rows",),
)
