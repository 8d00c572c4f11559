"""`merge` and `quantize` on every GLM type that the installed transformers has. A new type shows up here by itself."""

import copy

import peft
import pytest
import torch
import transformers
from safetensors.torch import load, load_file, save_file
from transformers.models.auto import modeling_auto

from glm_doctor.checkpoints import merge, quantize
from support.checkpoints import IDS, save_adapter
from support.using import assert_close, logits, train

WRITERS = {
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES",
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES",
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
}
# Each type that writes text, with the class that loads it.
TYPES = {
    kind: getattr(transformers, auto)
    for auto, names in WRITERS.items()
    for kind in getattr(modeling_auto, names, ())
    if kind.startswith("glm")
}
SIZES = {
    **dict.fromkeys(("hidden_size", "out_hidden_size"), 32),
    **dict.fromkeys(("intermediate_size", "projection_intermediate_size"), 48),
    **dict.fromkeys(
        ("num_attention_heads", "num_key_value_heads", "num_heads", "index_n_heads", "linear_num_heads"), 2
    ),
    **dict.fromkeys(("head_dim", "v_head_dim", "index_head_dim", "linear_head_dim", "kv_lora_rank", "q_lora_rank"), 16),
    **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim"), 8),
    **{"vocab_size": 64, "num_hidden_layers": 4, "depth": 1, "first_k_dense_replace": 1, "pad_token_id": 0},
    **{"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
}
# These follow from the sizes.
DERIVED = ("layer_types", "mlp_layer_types", "indexer_types", "qk_head_dim", "num_local_experts")
DRAFT = "layers.4.eh_proj.weight"


def shrunk(settings):
    small = {
        name: shrunk(value) if name.endswith("_config") else SIZES.get(name, value) if value else value
        for name, value in settings.items()
        if name not in DERIVED
    }
    if settings.get("model_type", "").endswith("_text") and "kv_lora_rank" not in settings:
        rope = "rope_parameters" if "rope_parameters" in settings else "rope_scaling"
        pairs = int(8 * (settings.get(rope) or settings).get("partial_rotary_factor", 1))
        small[rope] = {"rope_type": "default", **(settings[rope] or {}), "mrope_section": [pairs - 2, 1, 1]}
    return small | {"initializer_range": 0.1}


@pytest.fixture(scope="module", params=sorted(TYPES))
def base(request, tmp_path_factory):
    """The class that loads it, and its folder, which has a draft layer as the published ones do."""
    auto, folder = TYPES[request.param], tmp_path_factory.mktemp("model")
    usual = transformers.AutoConfig.for_model(request.param).to_dict()
    torch.manual_seed(0)
    auto.from_config(transformers.AutoConfig.for_model(**shrunk(usual))).save_pretrained(folder)
    state = load((folder / "model.safetensors").read_bytes())  # Windows cannot replace a file that is mapped
    blocks = next(name for name in state if name.endswith("layers.3.input_layernorm.weight") and "audio" not in name)
    state[blocks.partition("layers.3")[0] + DRAFT] = torch.randn(32, 64)
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    return auto, folder


def draft(folder):
    [weight] = (value for name, value in load_file(folder / "model.safetensors").items() if name.endswith(DRAFT))
    return weight


def loaded(auto, folder):
    model, info = auto.from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"] and all(name.endswith(DRAFT) for name in info["unexpected_keys"]), info
    return model


def test_merge(base, tmp_path):
    auto, folder = base
    expected = logits(save_adapter(loaded(auto, folder), tmp_path / "lora", target_modules="all-linear"), IDS)
    assert (expected - logits(loaded(auto, folder), IDS)).abs().max() > 0.05
    out = merge(folder, tmp_path / "lora", tmp_path / "out").out
    assert_close(logits(loaded(auto, out), IDS), expected, 1e-4)
    assert torch.equal(draft(out), draft(folder))


def test_quantize(base, tmp_path):
    auto, folder = base
    out = quantize(folder, tmp_path / "out", bits=8).out
    model, exact = loaded(auto, out), logits(loaded(auto, folder), IDS)
    errors = (logits(model, IDS) - exact).norm(dim=-1) / exact.norm(dim=-1)
    assert 0 < errors.median() < 0.03  # rounding can send a token to another expert
    experts = [weight for name, weight in model.named_parameters() if ".experts." in name and weight.dim() > 1]
    assert all(weight.dtype == torch.int8 for weight in experts)
    assert torch.equal(draft(out), draft(folder))


@pytest.mark.parametrize("targets", ["all-linear", ["gate_proj", "up_proj", "down_proj"], ["o_proj"]], ids=str)
def test_lora_on_packed_experts(base, tmp_path, targets):
    """It trains, reloads and merges."""
    auto, folder = base
    out = quantize(folder, tmp_path / "int4").out
    model = loaded(auto, out)
    if not any(".experts." in name for name in model.state_dict()):
        pytest.skip("it has no experts")
    settings = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=copy.copy(targets))
    model = peft.get_peft_model(peft.prepare_model_for_kbit_training(model), settings)
    losses = train(model, IDS, steps=3)
    assert losses[-1] < losses[0]
    learnt = [name for name, weight in model.named_parameters() if "lora_B" in name and weight.any()]
    assert any(".experts." in name for name in learnt) == (targets != ["o_proj"])
    model.save_pretrained(tmp_path / "lora")
    expected = logits(model, IDS)
    assert_close(logits(peft.PeftModel.from_pretrained(loaded(auto, out), tmp_path / "lora"), IDS), expected, 1e-4)
    merged = merge(out, tmp_path / "lora", tmp_path / "merged").out
    assert_close(logits(loaded(auto, merged), IDS), expected, 1e-4)
