"""One row for each family of models, or generation of one. No other code knows a family by name.

To add a family, add a row to `FAMILIES`. What a row leaves out is as in Llama.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from typing import Any, Literal, NamedTuple

from . import chat_templates
from .text import Text

Strings = tuple[str, ...]
# What a repair must know of a family, because the shape of its code does not prove it.
Quirk = Literal[
    "rows_without_pieces",  # the model can give ids that its tokenizer cannot decode
    "chat_encodes_batches",  # the model's `chat` calls the tokenizer's `batch_encode_plus`
    "single_word_tokens",  # its settings let a special token count only between blanks
    "tokens_only_in_settings",  # its special tokens and chat template stand in tokenizer_config.json alone
    "hidden_head",  # its head lies inside the body, where transformers does not look
    "only_padded_size",  # its config may have `padded_vocab_size` and no `vocab_size`
    "own_classifier",  # its task head is one that neither transformers nor peft knows
    "own_bitsandbytes",  # its code builds the layers of bitsandbytes itself
]


class Norms(NamedTuple):
    """Those round one half of a block. Few models have the second."""

    before: str
    after: str


class Layers(NamedTuple):
    """The last part of each module's name, by its role."""

    attention: Strings = ("q_proj", "k_proj", "v_proj")  # one name means one matrix for all three
    attention_out: Strings = ("o_proj",)
    mlp_in: Strings = ("gate_proj", "up_proj")
    mlp_out: Strings = ("down_proj",)
    others: Strings = ()  # linear layers of a block that have no single counterpart in other families
    other_outs: Strings = ()  # those of them that end the attention or the MLP
    attention_norms: Norms = Norms("input_layernorm", "post_self_attn_layernorm")
    head_norms: Strings = ("q_norm", "k_norm")  # of each head's query and key, in the models that have them
    mlp_norms: Norms = Norms("post_attention_layernorm", "post_mlp_layernorm")
    lora: Strings = ("q_proj", "v_proj")  # what LoRA trains if the user names nothing
    transposed: Strings = ()  # stored as `[in, out]`
    blocks: str = "layers"
    embeddings: Strings = ("embed_tokens",)
    positions: Strings = ()  # a table that is added to the embeddings
    head: str = "lm_head"
    task_heads: Strings = ("score",)  # what a task adds to the checkpoint

    @property
    def linears(self) -> Strings:
        return *self.attention, *self.attention_out, *self.mlp_in, *self.mlp_out, *self.others


class Sizes(NamedTuple):
    """The config's names for each size. The first that it has counts."""

    vocabulary: Strings = ("vocab_size",)
    hidden: Strings = ("hidden_size",)
    mlp: Strings = ("intermediate_size",)
    layers: Strings = ("num_hidden_layers",)
    heads: Strings = ("num_attention_heads",)
    key_heads: Strings = ("num_key_value_heads",)
    head_size: Strings = ("head_dim",)
    positions: Strings = ("max_position_embeddings",)


class Templates(NamedTuple):
    """The values of each training framework's `template` that fit, in any of its releases."""

    llama_factory: Strings = ()
    swift: Strings = ()


class Prompt(NamedTuple):
    template: str = ""  # for a converted tokenizer that brings none
    start: Strings = ()  # the tokens before every text
    own_start: str = ""  # how its own templates spell those
    markers: Strings = ()  # special tokens that its code appends to the vocabulary file's, in their order
    stops: Strings = ()  # the tokens that end a reply. The first also ends a text.
    builder: str = ""  # the tokenizer's method that the model's `chat` calls, which then passes the stops itself
    helpers: Strings = ()  # the tokenizer's other methods for prompts
    # The settings with the ids that the model searches its input for, each with the published ids, the default first.
    marker_ids: Mapping[str, tuple[int, ...]] = {}
    end_ids: Strings = ()  # those of them that end every prompt
    role_ids: Strings = ()  # the generation settings with the ids that open the user's turn and the model's
    templates: Templates = Templates()


class Architecture(NamedTuple):
    """How llama.cpp runs a type of model."""

    name: str  # in a GGUF file
    defaults: Mapping[str, Any] = {}  # of the settings that a config leaves out, where they are not Llama's
    # llama.cpp rotates neighbouring rows of the queries and keys, where the checkpoint has the halves of a head.
    pairs_rows: bool = False
    fused_mlp: bool = False  # one matrix holds the gate and the way up
    square_attention: bool = False  # its heads together must be as wide as the hidden state
    all_biases: bool = False  # `attention_bias` is also for the attention's output, and `mlp_bias` counts
    frequency_factors: bool = False  # it takes a factor for each frequency of the rotation
    norms: Strings = ("attn_norm", "ffn_norm")  # of a block, as GGUF names them


class Family(NamedTuple):
    name: str
    model_type: str
    type_prefix: str = ""  # model types that start with this, and have no row of their own, are alike

    # A family that brings its own code. Only such code is repaired.
    code_names: Strings = ()  # its modeling file has all of these
    tokenizer_name: str = ""  # a part of its tokenizer's class name, in lower case
    # What tells it from other rows of the same model type.
    mark: str = ""  # a setting, in its config or its code
    tokenizer_marks: Strings = ()  # its tokenizer's code has one of these
    weight_mark: str = ""  # its blocks' names start with this

    published: str = ""  # a pattern for the whole names of its published models
    lineage: str = ""  # a pattern for the part of a name that says whose weights a model started from
    owners: Strings = ()  # on the hubs, each with the same models

    layers: Layers = Layers()
    sizes: Sizes = Sizes()
    prompt: Prompt = Prompt()
    vocabulary_files: Strings = ("tokenizer.json", "tokenizer.model")
    word_pattern: str = ""  # how its code cuts text into words, if the vocabulary file is tiktoken's
    pieces: Mapping[int, int] = {}  # for each published number of embedding rows, the pieces in the vocabulary file
    image_tokens: Mapping[int, int] = {}  # likewise, the rows that come before those of the pieces
    has_plain_vocabulary: bool = True  # the embeddings have a row for each token, and more only for padding
    has_usual_blocks: bool = True  # attention and then an MLP each read a normed copy of the state, and add to it
    patch_merge: int = 1  # a square of patches with this side is one image token, unless the tower's config says

    twin: Mapping[str, int] = {}  # the most that a rehearsal's twin has of a setting, beyond or instead of the usual
    is_bfloat16: bool = False  # its published weights
    reads_quantization_bit: bool = False  # or else a quantized copy gets a `quantization_config`
    own_group_size: int = 0  # for a repaired `quantize(4)` whose own was bitsandbytes', so that it stays as close
    native_type: str = ""  # the model of transformers that `convert` turns it into
    native_names: Mapping[str, Strings] = {}  # the native modules that hold each module's rows; `*` is a number
    native_needs: Mapping[str, tuple[bool, bool]] = {}  # of a setting, the native model's one value, and the default
    native_settings: Mapping[str, str] = {}  # for settings of the native model, other than sizes, its own names
    why_not_native: Text | None = None
    quirks: tuple[Quirk, ...] = ()


_GLM_OWNERS = ("THUDM", "zai-org", "ZhipuAI")
_GLM_START = ("[gMASK]", "<sop>")
# ChatGLM2 and 3 call the last two `sop` and `eop`. A fast tokenizer would find those in "philosophy" and "people".
_GLM_MARKERS = ("[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>")
_GLM_4_STOPS = ("<|endoftext|>", "<|user|>", "<|observation|>")
# GLM-4 and its successors share their markers, so each of these gives a prompt that the others can follow.
_GLM_4_TEMPLATES = Templates(
    ("glm4", "glmz1", "codegeex4", "glm4v", "glm4_moe", "glm4_5v", "glm4_7", "glm_ocr"),
    (
        *("glm4", "chatglm4", "chatglm3", "codegeex4", "glm4_0414", "glm4_z1_rumination", "glm4v", "chatglm4v"),
        *("glm4_1v", "glm4_5", "glm4_5v", "glm4_7", "glm_ocr", "glm_edge_v", "glm5_1", "glm5_2", "glm5_3", "glm5_next"),
    ),
)
_GLM_4_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CHATGLM_VARIANTS = r"-6b(-base|-32k|-128k)?(-int[48])?"
_GLM_BLOCK = {
    "input_layernorm": ["input_layernorm"],
    "self_attention.query_key_value": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_attention.dense": ["self_attn.o_proj"],
    "post_attention_layernorm": ["post_attention_layernorm"],
    "mlp.dense_h_to_4h": ["mlp.gate_up_proj"],
    "mlp.dense_4h_to_h": ["mlp.down_proj"],
}
# What the generations of ChatGLM share. This is ChatGLM2's layout.
_CHATGLM = Family(
    "ChatGLM",
    "chatglm",
    type_prefix="chatglm",
    code_names=("query_key_value", "dense_h_to_4h", "get_masks"),
    tokenizer_name="glm",
    mark="padded_vocab_size",
    owners=_GLM_OWNERS,
    layers=Layers(
        attention=("query_key_value",),
        attention_out=("dense",),
        mlp_in=("dense_h_to_4h",),
        mlp_out=("dense_4h_to_h",),
        lora=("query_key_value",),
        embeddings=("word_embeddings",),
        head="output_layer",
        task_heads=("classifier_head",),
    ),
    sizes=Sizes(
        layers=("num_layers", "num_hidden_layers"),
        key_heads=("multi_query_group_num",),
        mlp=("ffn_hidden_size", "inner_hidden_size"),
        vocabulary=("padded_vocab_size", "vocab_size"),
        head_size=("kv_channels",),
        positions=("seq_length", "max_sequence_length"),
    ),
    vocabulary_files=("tokenizer.model",),
    patch_merge=2,  # in GLM-4V
    reads_quantization_bit=True,
    native_type="glm",
    native_names={
        "transformer.embedding.word_embeddings": ("model.embed_tokens",),
        "transformer.encoder.final_layernorm": ("model.norm",),
        "transformer.output_layer": ("lm_head",),
        **{
            f"transformer.encoder.layers.*.{own}": tuple(f"model.layers.*.{name}" for name in native)
            for own, native in _GLM_BLOCK.items()
        },
    },
    native_settings={"rms_norm_eps": "layernorm_epsilon", "attention_bias": "add_qkv_bias"},
    native_needs={
        "multi_query_attention": (True, False),
        "rmsnorm": (True, True),
        "post_layer_norm": (True, True),
        "add_bias_linear": (False, False),
        "apply_residual_connection_post_layernorm": (False, False),
        "pre_seq_len": (False, False),
        "vision_config": (False, False),
    },
)
_NATIVE_GLM = Family(
    "native GLM",
    "glm",
    owners=_GLM_OWNERS,
    layers=Layers(mlp_in=("gate_up_proj",)),
    prompt=Prompt(stops=_GLM_4_STOPS, templates=_GLM_4_TEMPLATES),
    is_bfloat16=True,
)
_COGVLM = Family(
    "CogVLM",
    "cogvlm",
    layers=Layers(
        attention=("language_expert_query_key_value",),
        attention_out=("language_expert_dense",),
        others=("vision_expert_query_key_value", "vision_expert_dense"),
        lora=("language_expert_query_key_value", "vision_expert_query_key_value"),
    ),
    sizes=Sizes(key_heads=("num_multi_query_heads",)),
)

FAMILIES = (
    _CHATGLM._replace(
        name="ChatGLM-6B",
        mark="position_encoding_2d",
        tokenizer_marks=("num_image_tokens", "ice_text.model"),
        weight_mark="transformer.layers.",
        published=f"chatglm{_CHATGLM_VARIANTS}",
        lineage=r"chatglm(?=[-_]6b)",
        layers=_CHATGLM.layers._replace(head="lm_head"),
        prompt=Prompt(
            marker_ids={
                "mask_token_id": (150000, 130000),
                "gmask_token_id": (150001, 130001),
                "bos_token_id": (150004, 130004),
            },
            end_ids=("gmask_token_id", "bos_token_id"),
        ),
        vocabulary_files=("ice_text.model",),
        has_usual_blocks=False,
        pieces={130528: 130344, 150528: 130344},
        image_tokens={130528: 0, 150528: 20000},
        # It calls baddbmm(beta=0) on an empty tensor, which gives NaN on narrower heads in torch 2.0.
        twin={"hidden_size": 128, "num_attention_heads": 2},
        native_type="",
        quirks=("rows_without_pieces",),
        why_not_native=Text(
            "ChatGLM-6B has 2-D positions, attention in both directions over the prompt, LayerNorm and scaled "
            "residuals, none of which the native GLM has. Keep its own code; `glm-doctor check` tells what that needs",
            "ChatGLM-6B 使用二维位置编码、提示部分的双向注意力、LayerNorm 和带缩放的残差，原生 GLM 均不支持。"
            "请继续使用它自带的代码，`glm-doctor check` 会说明需要做什么",
        ),
    ),
    _CHATGLM._replace(
        name="ChatGLM2",
        published=f"chatglm2{_CHATGLM_VARIANTS}|codegeex2-6b",
        lineage=r"chatglm2(?=[-_]6b)|codegeex2",
        prompt=Prompt(
            chat_templates.CHATGLM2,
            start=_GLM_START,
            own_start="[gMASK]sop",
            markers=_GLM_MARKERS,
            stops=("</s>",),
            builder="build_prompt",
            helpers=("get_command",),
            templates=Templates(("chatglm2",), ("chatglm2",)),
        ),
        pieces={65024: 64789},
        quirks=("rows_without_pieces", "chat_encodes_batches", "hidden_head", "only_padded_size", "own_classifier"),
    ),
    _CHATGLM._replace(
        name="ChatGLM3",
        published=f"chatglm3{_CHATGLM_VARIANTS}",
        lineage=r"chatglm3(?=[-_]6b)",
        prompt=Prompt(
            chat_templates.CHATGLM3,
            start=_GLM_START,
            own_start="[gMASK]sop",
            markers=(*_GLM_MARKERS, "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"),
            stops=("</s>", "<|user|>", "<|observation|>"),
            builder="build_chat_input",
            helpers=("get_command", "build_single_message"),
            templates=Templates(("chatglm3", "chatglm3_system"), ("chatglm3", "chatglm4", "glm4")),
        ),
        pieces={65024: 64789},
        quirks=("rows_without_pieces", "hidden_head", "only_padded_size", "own_classifier"),
    ),
    _CHATGLM._replace(
        name="GLM-4",
        tokenizer_marks=("mergeable_ranks", "tiktoken"),
        published=r"glm-4-9b(-chat)?(-1m)?",
        lineage=r"glm-?4(?=[-_]9b)|codegeex4",
        prompt=Prompt(chat_templates.GLM4, start=_GLM_START, stops=_GLM_4_STOPS, templates=_GLM_4_TEMPLATES),
        is_bfloat16=True,
        word_pattern=_GLM_4_WORDS,
        pieces={151552: 151329},
        quirks=("tokens_only_in_settings", "hidden_head", "only_padded_size", "own_classifier"),
    ),
    Family(
        "Baichuan",
        "baichuan",
        type_prefix="baichuan",
        code_names=("W_pack", "gate_proj"),
        tokenizer_name="baichuan",
        published=r"baichuan2?-(7|13)b(-base|-chat)?",
        lineage=r"baichuan2?(?=[-_]\d+b)",
        layers=Layers(attention=("W_pack",), lora=("W_pack",)),
        prompt=Prompt(
            role_ids=("user_token_id", "assistant_token_id"),
            templates=Templates(("baichuan2", "baichuan"), ("baichuan",)),
        ),
        pieces={64000: 64000, 125696: 125696},
        reads_quantization_bit=True,
        own_group_size=32,
        quirks=("single_word_tokens", "own_bitsandbytes"),
    ),
    _NATIVE_GLM._replace(type_prefix="glm", published=r"glm-4-\d+b(-chat)?(-1m)?-hf"),
    _NATIVE_GLM._replace(name="GLM-4-0414", model_type="glm4", published=r"glm-(4|z1)-\d+b(-base)?-0414"),
    _COGVLM._replace(name="CogVLM2", mark="num_multi_query_heads", patch_merge=2),
    _COGVLM,
    Family("Llama", "llama", type_prefix="llama"),
    Family("Mistral", "mistral", type_prefix="mistral"),
    Family("Qwen", "qwen2", type_prefix="qwen"),
    Family(
        "GPT-2",
        "gpt2",
        type_prefix="gpt2",
        layers=Layers(
            attention=("c_attn",),
            attention_out=(),
            mlp_in=(),
            mlp_out=(),
            others=("c_fc", "c_proj"),
            other_outs=("c_proj",),
            attention_norms=Norms("ln_1", ""),
            mlp_norms=Norms("ln_2", ""),
            lora=("c_attn",),
            transposed=("c_attn", "q_attn", "c_proj", "c_fc"),
            blocks="h",
            embeddings=("wte",),
            positions=("wpe",),
        ),
        sizes=Sizes(
            layers=("n_layer",), hidden=("n_embd",), heads=("n_head",), mlp=("n_inner",), positions=("n_positions",)
        ),
        vocabulary_files=("vocab.json", "merges.txt"),
    ),
)
# The row of every other model, with names that are usual among them. Little may be assumed of it.
UNKNOWN = Family(
    "",
    "",
    layers=Layers(
        attention=("qkv_proj",),
        attention_out=("out_proj",),
        others=("fc1", "fc2", "q_a_proj", "q_b_proj"),
        lora=("qkv_proj", "q_b_proj"),
        blocks="blocks",
        embeddings=("shared", "embed_in", "tok_embeddings", "embedding", "embeddings"),
        task_heads=("pre_classifier", "classifier", "qa_outputs"),
    ),
    prompt=Prompt(
        helpers=("build_inputs_for_generation",),
        templates=Templates(
            (
                *("default", "alpaca", "vicuna", "chatml", "llama2", "llama2_zh", "llama3", "mistral", "gemma", "yi"),
                *("qwen", "qwen3", "qwen3_nothink", "qwen2_vl", "deepseek", "deepseek3", "deepseekr1", "intern2"),
            ),
            ("llama", "llama3_2", "qwen2_5"),
        ),
    ),
    vocabulary_files=("spiece.model", "vocab.txt"),
    has_plain_vocabulary=False,
    has_usual_blocks=False,
)

_LLAMA = Architecture("llama", pairs_rows=True, all_biases=True, frequency_factors=True)
_GLM_DEFAULTS = {"partial_rotary_factor": 0.5, "head_dim": 128, "rms_norm_eps": 1.5625e-07, "attention_bias": True}
_EXPERT_DEFAULTS = {
    **dict.fromkeys(("n_shared_experts", "n_group", "topk_group", "first_k_dense_replace"), 1),
    "rms_norm_eps": 1e-5,
    "norm_topk_prob": True,
}
# By model type. A family with a `native_type` goes by that.
ARCHITECTURES = {
    "glm": Architecture("chatglm", _GLM_DEFAULTS, fused_mlp=True, square_attention=True),
    "glm4": Architecture(
        "glm4", _GLM_DEFAULTS, fused_mlp=True, norms=("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
    ),
    "glm4_moe": Architecture(
        "glm4moe",
        _EXPERT_DEFAULTS | {"partial_rotary_factor": 0.5, "routed_scaling_factor": 1.0},
        norms=("attn_norm", "post_attention_norm"),
    ),
    "glm4_moe_lite": Architecture("deepseek2", _EXPERT_DEFAULTS | {"routed_scaling_factor": 1.8}),
    "glm_moe_dsa": Architecture(
        "glm-dsa", _EXPERT_DEFAULTS | {"routed_scaling_factor": 2.5, "first_k_dense_replace": 3}
    ),
    "baichuan": Architecture("baichuan", pairs_rows=True),
    "llama": _LLAMA,
    "mistral": _LLAMA._replace(defaults={"sliding_window": 4096}),
    "qwen2": Architecture("qwen2", {"attention_bias": True, "use_sliding_window": False}, square_attention=True),
    "qwen3": Architecture("qwen3", {"use_qk_norm": True, "head_dim": 128, "use_sliding_window": False}),
}
# llama.cpp tells Baichuan's two kinds of positions apart by the number of blocks alone. The first kind is Llama's.
ROTARY_BLOCKS, ALIBI_BLOCKS, PLAIN_ARCHITECTURE = 32, 40, _LLAMA
# llama.cpp's name for each way of cutting text into words, by its steps. "words" is GPT-2's pattern.
WORD_SPLITTERS: Mapping[tuple[str | None, ...], str] = {
    # Llama 3's name for the same pattern. Under "glm4", early releases split words that are tokens, such as " 没有".
    (_GLM_4_WORDS,): "llama-bpe",
    (_GLM_4_WORDS.replace("{1,3}", ""),): "qwen2",
    ("digits", "words"): "smollm",
    ("words",): "gpt-2",
}
# And for each kind of vocabulary.
SENTENCEPIECE_KIND, BYTE_LEVEL_KIND = "llama", "gpt2"


def of_all(names: Callable[[Family], Iterable[str]], rows: Iterable[Family] = (*FAMILIES, UNKNOWN)) -> Strings:
    """What the rows have in one field, each name once."""
    return tuple(dict.fromkeys(name for family in rows for name in names(family) if name))


WITH_CODE = tuple(family for family in FAMILIES if family.code_names)
CONVERTIBLE = tuple(family for family in FAMILIES if family.native_type)
NATIVE_TYPES = of_all(lambda family: [family.native_type])
BLOCK_LINEARS = of_all(lambda family: family.layers.linears)
TRANSPOSED = of_all(lambda family: family.layers.transposed)
LORA_TARGETS = of_all(lambda family: family.layers.lora)
# vLLM makes one layer of those in each set that a module has.
FUSED_IN_VLLM = (
    (*Layers().attention, "b_proj", "f_a_proj", "g_a_proj"),
    Layers().mlp_in,
    ("q_a_proj", "kv_a_proj_with_mqa"),
)
EMBEDDINGS = of_all(lambda family: family.layers.embeddings)
HEADS = of_all(lambda family: [family.layers.head])
TASK_HEADS = of_all(lambda family: family.layers.task_heads)
NEW_MODULES = (*TASK_HEADS, "v_head", "pooler")  # what training may add to a base model
DRAFT_LAYERS = "num_nextn_predict_layers"  # the setting for those after the last, which guess further tokens
NOT_FOR_CHAT = (
    r"[-_]base(?![a-z])|glm-?4-9b(-hf)?$|codegeex2|baichuan-7b"  # in the names of models with no prompt format
)
# The built-in tokenizers whose `add_bos_token` overrules their tokenizer.json in transformers 4.
TOKENIZERS_WITH_SETTINGS = ("LlamaTokenizer", "GemmaTokenizer", "CohereTokenizer", "GPTNeoXTokenizer")
# Those that had no pad token by default, and have one in transformers 5.
TOKENIZERS_WITH_NEW_PAD = ("GPTNeoXTokenizer", "CohereTokenizer")
# The built-in models whose private makers of masks other code imports.
MODELS_THAT_ADD_MASKS, MODELS_THAT_MARK_MASKS = ("llama", "opt", "bart", "clip"), ("bloom",)
GAINS_FROM_ONE = ("qwen3_next", "qwen3_5", "qwen4")  # the norms of types that start so multiply by 1 + weight
PREFIX_ENCODER = "prefix_encoder"  # P-tuning v2's module, in any model whose code brings one
VOCABULARY_FILES = of_all(lambda family: family.vocabulary_files)
LINEAGE = "|".join(of_all(lambda family: [family.lineage]))
ALL_SIZES = Sizes(*(tuple(dict.fromkeys(chain(*names))) for names in zip(*(family.sizes for family in FAMILIES))))
# The modules that turn an image into tokens, and the parts of a config that describe them, the image encoder's first.
TOWERS = ("vision", "visual", "image_encoder", "vision_model", "vision_tower")
TOWER_CONFIGS = ("vision_config", "eva_config", "qformer_config")
TOWER_SIZES = Sizes(
    layers=("depth", "num_hidden_layers", "num_layers"),
    hidden=("embed_dim", "hidden_size", "out_hidden_size", "cross_attn_hidden_size"),
    mlp=("intermediate_size", "inner_hidden_size"),
    heads=("num_heads", "num_attention_heads"),
)
# The most that a twin has of each setting. The vocabulary stays, so that the real tokenizer fits.
TWIN_SIZES = {
    **dict.fromkeys((*ALL_SIZES.layers, "n_layers"), 2),
    **dict.fromkeys((*ALL_SIZES.hidden, "d_model"), 64),
    **dict.fromkeys((*ALL_SIZES.heads, "n_heads"), 4),
    **dict.fromkeys((*ALL_SIZES.key_heads, "kv_n_heads", "n_kv_heads", "num_experts_per_tok"), 2),
    **dict.fromkeys((*ALL_SIZES.mlp, "mlp_hidden_size"), 128),
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank"), 64),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 64),
    **dict.fromkeys(("n_routed_experts", "num_experts", "num_local_experts"), 4),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
    "kv_channels": 16,
    "rotary_dim": 8,
    "seq_length": 2048,
    DRAFT_LAYERS: 0,
}


def families_of(config: Mapping[str, Any]) -> list[Family]:
    """The rows that a config may be of. It cannot tell all generations apart."""
    # CogVLM's configs have no model type, nor have early ones of ChatGLM2.
    unnamed = _COGVLM if _COGVLM.model_type in str(config.get("auto_map")) else _CHATGLM
    model_type = str(config.get("model_type") or unnamed.model_type)
    exact = [family for family in FAMILIES if family.model_type == model_type]
    return exact or [family for family in FAMILIES if family.type_prefix and model_type.startswith(family.type_prefix)]


def family_of(config: Mapping[str, Any]) -> Family:
    """The first of those rows whose mark the config has, or else the latest."""
    families = families_of(config) or [UNKNOWN]
    return next((family for family in families if family.mark in config), families[-1])


def families_by_code(config: Mapping[str, Any]) -> list[Family]:
    """The rows whose own code a config names, by its model type or its `auto_map`."""
    names = f"{config.get('model_type')} {config.get('auto_map')}"
    return [family for family in WITH_CODE if family.model_type in names]


def auto_class(config: Mapping[str, Any]) -> str:
    """The class of transformers that loads the model with its head."""
    own = config.get("auto_map") or {}
    if config.get("vision_config") and not own:
        return "AutoModelForImageTextToText"
    return "AutoModel" if "AutoModel" in own and "AutoModelForCausalLM" not in own else "AutoModelForCausalLM"


def embedding_rows(config: Mapping[str, Any]) -> int | None:
    rows = next((config[name] for name in family_of(config).sizes.vocabulary if name in config), None)
    return rows if type(rows) is int and rows > 0 else None


def published_with(rows: int | None) -> list[Family]:
    """The families whose published models have this many embedding rows."""
    return [family for family in FAMILIES if rows in family.pieces]
