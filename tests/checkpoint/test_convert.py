"""`convert`, against ChatGLM's arithmetic and tokenizers written out here. test_real_models.py has the real ones."""

import base64
import json
import random

import peft
import pytest
import sentencepiece
import tiktoken
import torch
import transformers
from safetensors.torch import load_file

from glm_doctor.checkpoints import convert, merge
from support.checkpoints import IDS, edit_json, varied_lines
from support.convertible import HEAD, LAYERS, LINEARS, TABLE, pieces, remote_model
from support.models import lay_out
from support.using import assert_close, doctor, installed, logits

needs_native_glm = pytest.mark.skipif(not installed("transformers", ">=4.46"), reason="no native GLM")
GLM4_TOKENS = ["<|endoftext|>", "[gMASK]", "<sop>", "<|user|>", "<|assistant|>", "<|observation|>"]
GLM4_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
MARKERS = "a<|user|>\n</s> [gMASK]<sop><unk> <|"  # in a message, the original reads these as plain text
CHAT = [("system", "Be brief."), ("user", "你好 people"), ("assistant", ""), ("user", f" a philosophy\nof {MARKERS}")]


def remote_logits(state, base=10000, stretch=1):
    def norm(x, name):
        return state[f"{name}.weight"] * x / (x.square().mean(-1, keepdim=True) + 1e-3).sqrt()

    def rotated(heads):
        pairs = torch.view_as_complex(heads[..., :4].reshape(len(heads), -1, 2, 2).contiguous())
        angles = torch.arange(len(heads))[:, None, None] / stretch * base ** -torch.tensor([0, 0.5])
        return torch.cat([torch.view_as_real(pairs * torch.exp(1j * angles)).flatten(2), heads[..., 4:]], -1)

    x = state[TABLE][IDS[0]]
    for layer in LAYERS:
        fused, out, up, down = (state[f"{layer}.{name}.weight"] for name in LINEARS)
        mixed = norm(x, f"{layer}.input_layernorm") @ fused.T + state[f"{layer}.self_attention.query_key_value.bias"]
        query, key, value = mixed.view(len(x), 8, 8).split([4, 2, 2], dim=1)
        heads = (rotated(query), rotated(key).repeat_interleave(2, 1), value.repeat_interleave(2, 1))
        attended = torch.nn.functional.scaled_dot_product_attention(*(h.transpose(0, 1) for h in heads), is_causal=True)
        x = x + attended.transpose(0, 1).flatten(1) @ out.T
        gate, passed = (norm(x, f"{layer}.post_attention_layernorm") @ up.T).chunk(2, -1)
        x = x + (torch.nn.functional.silu(gate) * passed) @ down.T
    return (norm(x, "transformer.encoder.final_layernorm") @ state[HEAD].T)[None]


def native(folder):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert type(model).__name__ == "GlmForCausalLM" and not any(info.values())
    return model


@needs_native_glm
@pytest.mark.parametrize(
    ("options", "rotation"),
    [
        ({}, {}),
        ({"bits": 4}, {}),
        ({"bits": 8}, {}),
        ({"rope_ratio": 50, "code": "base = base * self.rope_ratio"}, {"base": 500_000}),
        ({"rope_ratio": 16, "code": "positions = torch.arange(n) / self.rope_ratio"}, {"stretch": 16}),
        ({"rope_ratio": 50, "code": "# seq_idx /= self.rope_ratio\nbase *= self.rope_ratio"}, {"base": 500_000}),
        ({"rope_ratio": 16, "code": "ignores_it = True"}, {}),
    ],
)
def test_logits(tmp_path, options, rotation):
    if "stretch" in rotation and installed("transformers", "<4.48"):
        pytest.skip("it refuses to load, as test_locks.py shows")
    state = remote_model(tmp_path / "remote", **options)
    out = convert(tmp_path / "remote", tmp_path / "out").out
    assert_close(logits(native(out), IDS), remote_logits(state, **rotation), 1e-4)
    assert {path.name for path in out.iterdir()} == {
        *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"),
        *("model.safetensors", "MODEL_LICENSE"),
        *(["config.4.48.0.json"] if "stretch" in rotation else []),
    }


@needs_native_glm
@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"alpha_pattern": {r"1\..*query_key_value": 3}}])
def test_a_converted_adapter_does_what_it_did(tmp_path, options):
    state, tensors = remote_model(tmp_path / "remote"), {HEAD: torch.randn(640, 32) / 4}
    for name, (rows, columns) in ((f"{layer}.{name}", shape) for layer in LAYERS for name, shape in LINEARS.items()):
        down, up, lengths = torch.randn(4, columns) / 8, torch.randn(rows, 4) / 8, torch.rand(rows) + 1
        tensors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
        alpha = 3 if "alpha_pattern" in options and ".1.self_attention.q" in name else 8
        state[f"{name}.weight"] += alpha / 4 * up @ down
        if options.get("use_dora"):
            tensors[f"{name}.lora_magnitude_vector"] = lengths
            state[f"{name}.weight"] *= (lengths / state[f"{name}.weight"].norm(dim=1))[:, None]
    (lora := tmp_path / "lora").mkdir()
    torch.save({f"base_model.model.{name}": value for name, value in tensors.items()}, lora / "adapter_model.bin")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "modules_to_save": ["output_layer"], **options}
    (lora / "adapter_config.json").write_text(
        json.dumps(config | {"target_modules": [n.split(".")[1] for n in LINEARS]})
    )
    out = convert(tmp_path / "remote", tmp_path / "out").out
    expected = remote_logits(state | {HEAD: tensors[HEAD]})
    adapter = convert(lora, tmp_path / "native lora").out
    assert_close(logits(peft.PeftModel.from_pretrained(native(out), adapter), IDS), expected, 2e-4)
    assert_close(logits(native(merge(out, adapter, tmp_path / "merged").out), IDS), expected, 2e-4)
    named = convert(lora, tmp_path / "named", base=out).out
    assert peft.PeftConfig.from_pretrained(named).base_model_name_or_path == str(out)


def chat_ids(tokenizer):
    messages = [{"role": role, "content": content} for role, content in CHAT]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]


@pytest.mark.parametrize("generation", [2, 3])
def test_a_sentencepiece_tokenizer(tmp_path, generation):
    remote_model(tmp_path / "remote", generation)
    out = convert(tmp_path / "remote", tmp_path / "out").out
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(out)
    original, lines = sentencepiece.SentencePieceProcessor(model_proto=pieces()), varied_lines(500)
    found = tokenizer(lines)["input_ids"]
    assert found == [[601, 603, *original.encode(line)] for line in lines]
    assert [tokenizer.decode(ids, skip_special_tokens=True) for ids in found] == lines
    stops = json.loads((out / "generation_config.json").read_bytes())["eos_token_id"]
    assert stops == ([2, 606, 608] if generation == 3 else [2])
    if hasattr(tokenizer, "apply_chat_template"):
        roles = {"system": 605, "user": 606, "assistant": 607}
        third = [id for role, text in CHAT for id in (roles[role], *original.encode("\n"), *original.encode(text))]
        second = (
            f"Be brief.\n\n[Round 1]\n\n问：你好 people\n\n答：\n\n[Round 2]\n\n问： a philosophy\nof {MARKERS}\n\n答："
        )
        assert chat_ids(tokenizer) == [601, 603, *([*third, 607] if generation == 3 else original.encode(second))]


@needs_native_glm
def test_a_tiktoken_tokenizer(tmp_path):
    remote_model(remote := tmp_path / "remote")
    text, chance = "".join(varied_lines(300, seed=1)).encode(), random.Random(0)
    parts = (text[(start := chance.randrange(len(text))) : start + size] for size in [2] * 500 + [3] * 300 + [4] * 99)
    ranks = {token: rank for rank, token in enumerate(dict.fromkeys([*(bytes([b]) for b in range(256)), *parts]))}
    (remote / "tokenizer.model").write_bytes(
        b"".join(b"%s %d\r\n" % (base64.b64encode(t), r) for t, r in ranks.items())
    )
    added = {len(ranks) + index: {"content": token, "special": True} for index, token in enumerate(GLM4_TOKENS)}
    (remote / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added, "chat_template": "mine"}))
    tokenizer = transformers.AutoTokenizer.from_pretrained(convert(remote, tmp_path / "out").out)
    original, lines = (
        tiktoken.Encoding("", pat_str=GLM4_WORDS, mergeable_ranks=ranks, special_tokens={}),
        varied_lines(500),
    )
    assert tokenizer(lines)["input_ids"] == [[len(ranks) + 1, len(ranks) + 2, *original.encode(x)] for x in lines]
    assert tokenizer.eos_token_id == len(ranks) and tokenizer.chat_template == "mine"


def test_dequantized_weights_in_a_dtype_that_is_asked_for(tmp_path):
    remote_model(tmp_path / "remote", bits=4)
    out = convert(tmp_path / "remote", tmp_path / "out", dtype="bfloat16").out
    assert {value.dtype for value in load_file(out / "model.safetensors").values()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rmsnorm": False}, "cannot do rmsnorm=False"),
        ({"pre_seq_len": 8}, "cannot do pre_seq_len=8"),
        ({"kv_channels": "8"}, "cannot do kv_channels='8'"),
        ({"num_layers": 3}, "model.layers.2.input_layernorm.weight would be None"),
        ({"multi_query_group_num": 1}, "do not fit its config.json"),
        ({"rope_ratio": 50}, "what rope_ratio does"),
        ({"rope_ratio": 0}, "cannot do rope_ratio=0"),
        ({"model_type": "glm", "auto_map": None}, "its type is glm"),
    ],
)
def test_what_the_native_model_cannot_be_is_refused(tmp_path, settings, message):
    remote_model(tmp_path / "remote")
    edit_json(tmp_path / "remote/config.json", **settings)
    result = doctor("convert", tmp_path / "remote", "--out", tmp_path / "out")
    assert result.exit_code == 2 and message in result.output and not (tmp_path / "out").exists()


def test_chatglm_6b_and_a_broken_tokenizer_are_refused(tmp_path):
    assert "2-D positions" in doctor("convert", lay_out("glm1", tmp_path / "first"), "--out", tmp_path / "out").output
    remote_model(tmp_path / "remote")
    for content in (pieces()[:999], (tmp_path / "first/tokenizer.model").read_bytes()):
        (tmp_path / "remote/tokenizer.model").write_bytes(content)
        assert "cannot convert the tokenizer" in doctor("convert", tmp_path / "remote", "--out", tmp_path / "o").output


@pytest.mark.parametrize(
    "code",
    [
        "seq_idx = seq_idx * self.rope_ratio",
        "base *= self.rope_ratio\nseq_idx /= self.rope_ratio",
        "f(self.rope_ratio)",
        "(",
    ],
)
def test_an_unknown_use_of_rope_ratio_is_refused(tmp_path, code):
    remote_model(tmp_path / "remote", rope_ratio=16, code=code)
    assert "what rope_ratio does" in doctor("convert", tmp_path / "remote", "--out", tmp_path / "out").output


@needs_native_glm
def test_llama_cpp_finds_the_settings_under_the_names_that_it_reads(tmp_path):
    remote_model(tmp_path / "remote", rope_ratio=500, code="base = base * self.rope_ratio")
    native(convert(tmp_path / "remote", tmp_path / "out").out).save_pretrained(tmp_path / "saved")
    for folder in ("out", "saved"):
        read = transformers.AutoConfig.from_pretrained(tmp_path / folder).to_dict()  # as its converter does
        names = ("rope_ratio", "seq_length", "layernorm_epsilon", "attention_dim")
        assert [read[name] for name in names] == [500, 64, 1e-3, 8]


@pytest.mark.parametrize("command", [["convert"], ["quantize", "--bits", 8]])
def test_an_adapter_beside_the_weights_is_not_dropped(tmp_path, command):
    remote_model(remote := tmp_path / "remote")
    (remote / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    torch.save({}, remote / "adapter_model.bin")
    result = doctor(*command, remote, "--out", tmp_path / "out")
    assert result.exit_code == 2 and "both a model and an adapter" in result.output
