"""Tiny models with working tokenizers, for `convert --to gguf`."""

import json
from functools import cache

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load, save_file
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import pre_tokenizers

from glm_doctor_quant.common.families import CONVERTIBLE

from .checkpoints import varied_lines
from .convertible import pieces

ROWS = 640
SIZES = {"vocab_size": ROWS, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 512}
SHARED_KEYS = {"num_key_value_heads": 2, "head_dim": 16}
EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "first_k_dense_replace": 1}
LATENT = EXPERTS | {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 8}
LATENT |= {"qk_nope_head_dim": 32, "v_head_dim": 16, "rms_norm_eps": 1e-6}
OWN_SIZES = {
    "glm4_moe": SHARED_KEYS | EXPERTS,
    "glm4_moe_lite": LATENT,
    "glm_moe_dsa": LATENT | {"index_head_dim": 32, "index_n_heads": 2},
}
MARKERS = ["<|endoftext|>", "[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
LONE_WORD = "zqxj"
TEMPLATE = "[gMASK]<sop>{% for m in messages %}<|{{ m['role'] }}|>\n{{ m['content'] }}{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "你好 people"},
    {"role": "assistant", "content": "Hi!"},
    {"role": "user", "content": "a <| b,\n  1+1=?"},
]


@cache
def byte_level(splitter):
    words = tokenizers.Regex(CONVERTIBLE[-1].word_pattern)
    first = pre_tokenizers.Digits(True) if splitter == "digits" else pre_tokenizers.Split(words, "isolated")
    whole = tokenizers.Tokenizer(tokenizers.models.BPE())
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=splitter == "digits")
    whole.pre_tokenizer, whole.decoder = pre_tokenizers.Sequence([first, to_bytes]), tokenizers.decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    size = 599 if splitter == "words" else 600
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    whole.train_from_iterator(varied_lines(300, seed=1), trainer)
    if splitter == "words":  # as in GLM-4, a word can be a token that no merges lead to
        stored = json.loads(whole.to_str())
        stored["model"]["vocab"][LONE_WORD] = len(stored["model"]["vocab"])
        stored["model"]["ignore_merges"] = True
        whole = tokenizers.Tokenizer.from_str(json.dumps(stored))
    whole.add_special_tokens(MARKERS)
    whole.add_tokens(["<think>", "新 词"])
    return whole.to_str()


def native(kind, folder, **settings):
    """Saves it, and returns it. Its norms, biases and routers are as far from their defaults as trained ones."""
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    torch.manual_seed(0)
    ids = {"pad_token_id": 600, "bos_token_id": None, "eos_token_id": 600}
    config = transformers.AutoConfig.for_model(kind, **SIZES | OWN_SIZES.get(kind, SHARED_KEYS) | ids | settings)
    if not hasattr(config, "rope_parameters"):
        pytest.skip("this transformers lacks some of the settings that are tested")
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, value in model.state_dict().items():
        value.copy_(0.15 * torch.randn_like(value) + ("norm" in name))
    model.save_pretrained(folder)
    (folder / "tokenizer.json").write_text(byte_level("digits" if kind == "llama" else "words"), encoding="utf-8")
    own = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": MARKERS[0], "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(own))
    return model


def change_weights(folder, change):
    path = folder / "model.safetensors"
    save_file({name: value.clone() for name, value in change(load(path.read_bytes())).items()}, path, {"format": "pt"})


def baichuan(folder, is_13b):
    """The 13B kind is Baichuan2's chat model, and the other Baichuan's base. Returns a function from ids to logits."""
    torch.manual_seed(0)
    block = {"self_attn.W_pack": (192, 64), "self_attn.o_proj": (64, 64), "mlp.down_proj": (64, 96)}
    block |= {"mlp.gate_proj": (96, 64), "mlp.up_proj": (96, 64), "input_layernorm": 64, "post_attention_layernorm": 64}
    shapes = {"model.embed_tokens": (ROWS, 64), "lm_head": (ROWS, 64), "model.norm": 64}
    shapes |= {f"model.layers.{number}.{name}": shape for number in range(2) for name, shape in block.items()}
    state = {name: 0.15 * torch.randn(shape) + ("norm" in name) for name, shape in shapes.items()}
    folder.mkdir()
    save_file({f"{name}.weight": value for name, value in state.items()}, folder / "model.safetensors")
    config = SIZES | {"model_type": "baichuan", "rms_norm_eps": 1e-6, "eos_token_id": 2}
    vocabulary = ModelProto.FromString(pieces())
    code = "rotary = RotaryEmbedding()  # not alibi()\n"
    if is_13b:
        config["model_max_length"] = config.pop("max_position_embeddings")
        code = "mask, head = _gen_alibi_mask(), NormHead()\n"
        vocabulary.normalizer_spec.add_dummy_prefix = False
        (folder / "generation_config.json").write_text('{"user_token_id": 600, "assistant_token_id": 601}')
    for piece in ["<reserved_106>", "<reserved_107>", "<h2>"]:
        vocabulary.pieces.add(piece=piece, type=ModelProto.SentencePiece.USER_DEFINED)
    (folder / "tokenizer.model").write_bytes(vocabulary.SerializeToString())
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "modeling_baichuan.py").write_text(code)
    return lambda ids: _baichuan_logits(state, ids, is_13b)


def _baichuan_logits(state, ids, is_13b):
    def normed(x, name):
        return x * (x.square().mean(-1, True) + 1e-6).rsqrt() * state[name]

    x, places = state["model.embed_tokens"][ids], torch.arange(len(ids))
    bias = torch.full((len(ids), len(ids)), -torch.inf).triu(1)
    angles = (places[:, None] / 10000 ** (torch.arange(8) / 8)).repeat(1, 2)
    if is_13b:
        bias, angles = bias + (4.0 ** -torch.arange(1, 5))[:, None, None] * places, 0 * angles
    for block in ("model.layers.0.", "model.layers.1."):
        fused = normed(x, block + "input_layernorm") @ state[block + "self_attn.W_pack"].T
        *turned, v = fused.view(-1, 3, 4, 16).permute(1, 2, 0, 3)
        q, k = (y * angles.cos() + torch.cat([-y[..., 8:], y[..., :8]], -1) * angles.sin() for y in turned)
        x = x + ((q @ k.mT / 4 + bias).softmax(-1) @ v).transpose(0, 1).flatten(1) @ state[block + "self_attn.o_proj"].T
        y = normed(x, block + "post_attention_layernorm")
        gate, up = (y @ state[f"{block}mlp.{name}_proj"].T for name in ("gate", "up"))
        x = x + (torch.nn.functional.silu(gate) * up) @ state[block + "mlp.down_proj"].T
    head = torch.nn.functional.normalize(state["lm_head"]) if is_13b else state["lm_head"]
    return normed(x, "model.norm") @ head.T
