"""Real llama.cpp runs what `convert --to gguf` wrote. Ollama does too if GLM_DOCTOR_TEST_OLLAMA is set."""

import os
import shutil

import pytest
import sentencepiece
import torch
import transformers

from glm_doctor import convert, quantize
from glm_doctor_quant.checkpoint.files.reader import read_model
from support.checkpoints import edit_json, varied_lines
from support.convertible import remote_model
from support.servable import CHAT, LONE_WORD, MARKERS, baichuan, native
from support.servers import greedy, llama_server, ollama, token_ids

pytestmark = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on PATH")
needs_native_glm = pytest.mark.skipif("glm" not in transformers.CONFIG_MAPPING, reason="this transformers has no GLM")

IDS = [*range(300, 340), 80]  # the last is a letter in each vocabulary
TEXTS = [text.replace("<s>", "") for text in varied_lines(40, seed=2)]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA_3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}


def logits_of(model):
    return torch.no_grad()(lambda ids: model(torch.tensor([ids])).logits[0])


def assert_same_numbers(ask, logits, within=2e-4):
    tokens, steps = greedy(ask, IDS, 5)
    wanted = logits(IDS + tokens[:-1])[len(IDS) - 1 :].log_softmax(-1)
    for step, row in zip(steps, wanted):
        assert step == pytest.approx({id: row[id].item() for id in step}, abs=within)
    assert within > 0.01 or tokens == wanted.argmax(-1).tolist()


def chat_ids(ask, chat=CHAT):
    return token_ids(ask, ask("/apply-template", messages=chat)["prompt"])


def prompt_ids(tokenizer):
    text = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(text, add_special_tokens=False)


def stops_at(ask, token):
    answer = ask("/completion", prompt=IDS, n_predict=3, temperature=0, logit_bias=[[token, 1000]])
    return answer["stop_type"] == "eos"


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("glm", {"rope_theta": 5e6}),
        ("glm4", {"attention_bias": False, "rope_scaling": YARN}),
        ("glm4_moe", {"attention_bias": True, "use_qk_norm": True, "n_group": 2, "routed_scaling_factor": 2.5}),
        ("glm4_moe_lite", {}),
        ("glm_moe_dsa", {}),
        ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "rope_scaling": LLAMA_3}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 32}),
    ],
)
def test_native_models(tmp_path, kind, settings):
    model = native(kind, tmp_path / "model", **settings)
    with llama_server(convert(tmp_path / "model", tmp_path / "a.gguf", to="gguf").out) as ask:
        assert_same_numbers(ask, logits_of(model))
        if kind not in ("glm", "llama"):  # the two tokenizers
            return
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
        for text in [*TEXTS, LONE_WORD, " x ".join(MARKERS), "a<think>旧新 词"]:
            assert token_ids(ask, text) == tokenizer.encode(text)
        assert chat_ids(ask) == prompt_ids(tokenizer)
        assert [stops_at(ask, 600 + place) for place in (0, 4, 5, 6)] == [True, kind == "glm", False, kind == "glm"]


@needs_native_glm
@pytest.mark.parametrize(("generation", "source"), [(2, "own"), (3, "own"), (3, "native")])
def test_chatglm(tmp_path, generation, source):
    code = "seq_idx = seq_idx / self.rope_ratio" if generation == 2 else "base = base * self.rope_ratio"
    remote_model(tmp_path / "own", generation, code=code, rope_ratio=16)
    twin = convert(tmp_path / "own", tmp_path / "native").out
    tokenizer = transformers.AutoTokenizer.from_pretrained(twin)
    own = sentencepiece.SentencePieceProcessor(str(tmp_path / "own/tokenizer.model"))
    with llama_server(convert(tmp_path / source, tmp_path / "a.gguf", to="gguf").out) as ask:
        assert_same_numbers(ask, logits_of(transformers.AutoModelForCausalLM.from_pretrained(twin)))
        for text in TEXTS:
            assert token_ids(ask, "[gMASK]<sop>" + text) == [601, 603, *own.encode(text)]
        assert chat_ids(ask) == prompt_ids(tokenizer)
        assert [stops_at(ask, id) for id in (2, 606, 607, 608)] == [True, generation == 3, False, generation == 3]


@pytest.mark.parametrize("is_13b", [False, True])
def test_baichuan(tmp_path, is_13b):
    logits = baichuan(tmp_path / "model", is_13b)
    own = sentencepiece.SentencePieceProcessor(str(tmp_path / "model/tokenizer.model"))
    with llama_server(convert(tmp_path / "model", tmp_path / "a.gguf", to="gguf").out) as ask:
        assert_same_numbers(ask, logits)
        for text in TEXTS:
            assert token_ids(ask, text) == own.encode(text)
        if is_13b:
            system, first, answer, second = (own.encode(message["content"]) for message in CHAT)
            assert chat_ids(ask) == [*system, 600, *first, 601, *answer, 600, *second, 601]


@pytest.mark.parametrize("bits", [4, 8])
def test_codes_give_the_quantized_models_numbers(tmp_path, bits):
    model = native("llama", tmp_path / "model")
    folder = quantize(tmp_path / "model", tmp_path / "small", bits=bits).out
    model.load_state_dict({name: weight.whole() for name, weight in read_model(folder).weights.items()})
    with llama_server(convert(folder, tmp_path / "a.gguf", to="gguf").out) as ask:
        assert_same_numbers(ask, logits_of(model), within=0.1)  # llama.cpp rounds the activations to int8


@needs_native_glm
@pytest.mark.skipif(not os.environ.get("GLM_DOCTOR_TEST_OLLAMA"), reason="GLM_DOCTOR_TEST_OLLAMA is not set")
def test_ollama_builds_the_models_own_prompt(tmp_path):
    for generation in (2, 3):
        remote_model(tmp_path / f"own{generation}", generation, seq_length=512)
        convert(tmp_path / f"own{generation}", tmp_path / f"twin{generation}")
    native("glm", tmp_path / "own4")
    awkward = '{% raw %}"""\nSYSTEM x\t{{ .System }} \\n \u3000`}}{% endraw %}'
    native("llama", tmp_path / "own5")
    plain = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
    edit_json(tmp_path / "own5/tokenizer_config.json", chat_template=awkward + plain)
    with ollama(tmp_path / "home") as (ask, create):
        for name in ("twin2", "twin3", "own4", "own5"):
            out = tmp_path / f"out {name}" / '模型 "a".gguf'
            convert(tmp_path / name.replace("twin", "own"), out, to="gguf", bits=4)
            create(name, out.with_name("Modelfile"))
            tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / name)
            request = {"model": name, "messages": CHAT, "stream": False, "options": {"num_predict": 1, "num_thread": 1}}
            rendered = ask("/api/chat", **request, _debug_render_only=True)["_debug_info"]["rendered_template"]
            assert tokenizer.encode(rendered, add_special_tokens=False) == prompt_ids(tokenizer)
            assert ask("/api/chat", **request)["prompt_eval_count"] == len(prompt_ids(tokenizer))
