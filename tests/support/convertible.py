"""A tiny checkpoint with every tensor of ChatGLM2's real architecture, and no code that runs."""

import io
import json
from functools import cache

import sentencepiece
import torch

from .checkpoints import varied_lines
from .models import pack_by_the_book, unpack_by_the_book

CONFIG = {
    "model_type": "chatglm",
    "auto_map": {"AutoModel": "modeling_chatglm.ChatGLMForConditionalGeneration"},
    "padded_vocab_size": 640,
    "hidden_size": 32,
    "ffn_hidden_size": 24,
    "num_layers": 2,
    "num_attention_heads": 4,
    "multi_query_attention": True,
    "multi_query_group_num": 2,
    "kv_channels": 8,
    "seq_length": 64,
    "add_qkv_bias": True,
    "layernorm_epsilon": 1e-3,
}
LINEARS = {
    "self_attention.query_key_value": (64, 32),
    "self_attention.dense": (32, 32),
    "mlp.dense_h_to_4h": (48, 32),
    "mlp.dense_4h_to_h": (32, 24),
}
LAYERS = [f"transformer.encoder.layers.{index}" for index in range(2)]
HEAD, TABLE = "transformer.output_layer.weight", "transformer.embedding.word_embeddings.weight"


@cache
def pieces():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(varied_lines(300, seed=1)),
        model_writer=model,
        vocab_size=600,
        model_type="bpe",
        byte_fallback=True,
        character_coverage=0.98,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    return model.getvalue()


def remote_model(folder, generation=3, bits=0, code="", **settings):
    torch.manual_seed(0)
    shapes = {TABLE: (640, 32), HEAD: (640, 32), "transformer.encoder.final_layernorm.weight": (32,)}
    for layer in LAYERS:
        shapes |= {f"{layer}.{name}.weight": shape for name, shape in LINEARS.items()}
        shapes |= {f"{layer}.{norm}_layernorm.weight": (32,) for norm in ("input", "post_attention")}
        shapes[f"{layer}.self_attention.query_key_value.bias"] = (64,)
    state = {name: 0.3 * torch.randn(shape) + ("layernorm" in name) for name, shape in shapes.items()}
    stored = state | {"transformer.rotary_pos_emb.inv_freq": torch.ones(2)}
    for name in (f"{layer}.{linear}.weight" for layer in LAYERS for linear in LINEARS if bits):
        stored[name], stored[f"{name}_scale"] = pack_by_the_book(state[name], bits)
        state[name] = unpack_by_the_book(stored[name], stored[f"{name}_scale"], bits).float()
    folder.mkdir()
    torch.save(stored, folder / "pytorch_model.bin")
    (folder / "config.json").write_text(json.dumps(CONFIG | {"quantization_bit": bits} | settings))
    (folder / "tokenizer.model").write_bytes(pieces())
    (folder / "tokenization_chatglm.py").write_text("roles = ['<|observation|>']" * (generation == 3) + "\n")
    (folder / "modeling_chatglm.py").write_text(code)
    (folder / "MODEL_LICENSE").write_text("terms")
    return state


def remote_adapter(folder):
    """A LoRA that fits `remote_model`."""
    shapes = {"A": (4, 32), "B": (64, 4)}
    modules = (f"base_model.model.{layer}.self_attention.query_key_value" for layer in LAYERS)
    state = {f"{module}.lora_{part}.weight": torch.randn(shapes[part]) / 8 for module in modules for part in shapes}
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["query_key_value"]}
    folder.mkdir()
    torch.save(state, folder / "adapter_model.bin")
    (folder / "adapter_config.json").write_text(json.dumps(config))
