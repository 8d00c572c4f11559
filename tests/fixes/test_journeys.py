"""Repaired models do everything right on the installed libraries, and each repair is needed for that."""

import sys

import pytest
import torch

from support import journeys
from support.models import NAMES, REAL, reference_logits, weights
from support.using import assert_close, installed, load, logits, prompt


@pytest.mark.parametrize("journey", journeys.ALL, ids=lambda journey: journey.__name__)
@pytest.mark.parametrize("name", [*NAMES, *REAL])
def test_repaired_model(model_folder, name, journey):
    torch.manual_seed(0)
    journey(model_folder(name))


@pytest.mark.parametrize("bits", [0, 4, 8])
def test_logits_match_a_reference_that_uses_no_library(model_folder, bits):
    folder = model_folder(f"glm2-int{bits}" if bits else "glm2")
    ids = prompt(folder)
    assert_close(logits(load(folder), ids)[0], reference_logits(weights("glm2", bits), ids[0], bits), 1e-4)


# repair, model, journey, and the releases of transformers on which the journey fails without it
NEEDED = [
    ("save-code", "glm2", "save", "<4.31"),
    ("vocabulary-first", "glm1", "encode", ">=4.34"),
    ("vocabulary-first", "baichuan", "encode", ">=4.34"),
    ("accept-padding-side", "glm2", "encode", ">=4.45"),
    ("reload-tokenizer", "glm2", "save_tokenizer", ""),
    ("reload-tokenizer", "glm2", "assign_tokens", ""),
    ("split-at-special-tokens", "baichuan", "end_a_text", ">=4.34,<5"),
    ("list-every-id", "glm2", "add_token", ">=4.34"),
    ("tokenizer-on-transformers-5", "glm2", "encode_chat", ">=5"),
    ("tokenizer-on-transformers-5", "glm4", "chat_template", ">=5"),
    ("tokenizer-on-transformers-5", "glm1", "encode", ">=5"),
    ("save-tokenizer-whole", "glm1", "save_tokenizer", ""),
    ("save-tokenizer-whole", "glm2-first", "save_tokenizer", ""),
    ("save-tokenizer-whole", "baichuan", "save_tokenizer", ">=5"),
    ("tokenizer-on-old-transformers", "glm4", "chat_template", "<4.38"),
    ("own-quantization", "glm2-int4", "lora_then_generate", ""),
    ("own-quantization", "glm4", "quantize", ""),
    ("baichuan-with-bitsandbytes", "baichuan", "qlora", ">=4.57"),
    ("keep-config-attributes", "glm2", "load_weights", ">=5"),
    ("keep-config-attributes", "glm2-first", "feed_embeddings", ""),
    ("load-on-transformers-5", "glm1", "generate", ">=5"),
    ("declare-tied-head", "glm1", "save", ">=4.42,<5"),
    ("parse-torch-dtype", "glm2", "load_weights", "==4.49.0"),
    ("keep-loaded-weights", "baichuan", "load_weights", ">=5,<5.2"),
    ("load-on-old-transformers", "glm4", "load_weights", "<4.36"),
    ("read-cache-directly", "glm2", "generate", ">=4.42"),
    ("read-cache-directly", "glm4", "generate", "<4.42|>=4.49"),
    ("bridge-generate", "glm2", "generate_without_cache", ""),
    ("bridge-generate", "baichuan", "generate", ">=4.54,<5"),
    ("bridge-generate", "glm1", "generate_batch", ">=4.54"),
    ("bridge-generate", "glm4", "beam_search", ">=4.54,<5|>=5.24"),
    ("stream-through-generate", "glm2", "stream", ">=4.42"),
    ("read-tool-calls-as-data", "glm2", "call_tool", ""),
    ("checkpointing-switch", "glm2", "lora_with_checkpointing", "==4.35.*"),
    ("checkpointing-switch", "glm4", "lora_with_checkpointing", ""),
    ("keep-gradient-path", "baichuan", "lora_with_checkpointing", "<5"),
    ("average-accumulated-loss", "baichuan", "accumulate_gradients", ">=4.46"),
    ("average-accumulated-loss", "glm2", "accumulate_gradients", ">=4.46,<4.48"),
    ("mend-p-tuning", "glm2", "p_tuning", ">=4.36"),
    ("mend-classifier", "glm2", "classify", ""),
    ("mask-the-prefix", "glm2-early", "p_tuning_on_a_padded_batch", ""),
    ("decode-padding-rows", "glm1", "decode_a_padding_row", ""),
    ("decode-padding-rows", "glm2-early", "decode_a_padding_row", ""),
    ("accept-inputs-embeds", "glm1", "feed_embeddings", ""),
    ("accept-inputs-embeds", "glm2", "feed_embeddings", ""),
    ("resize-embeddings", "glm2", "resize", ""),
    ("resize-embeddings", "baichuan", "resize", ""),
]


@pytest.mark.parametrize(("repair", "name", "journey", "releases"), NEEDED)
def test_repair_is_needed(model_folder, repair, name, journey, releases):
    if not installed("transformers", releases):
        pytest.skip("this defect does not affect the installed transformers")
    walk = getattr(journeys, journey)
    walk(model_folder(name))
    with pytest.raises(Exception):  # noqa: B017 - each release fails in its own words
        walk(model_folder(name, without=(repair,)))


def test_a_reply_of_one_line(model_folder):
    with pytest.raises(ValueError, match="not enough values"):
        load(model_folder("glm2-early", without=("accept-one-line-replies",))).process_response("hello", [])
    namespace = {"output": "hello"}
    code = (model_folder("glm2-early") / "modeling_chatglm.py").read_text("utf-8")
    exec(next(line.strip() for line in code.splitlines() if "name, content =" in line), namespace)
    assert (namespace["name"], namespace["content"]) == ("", "hello")


def test_attention_scores_ignore_what_freed_memory_held(model_folder):
    def right_share(folder):
        scores = sys.modules[type(load(folder)).__module__].scores
        query, key = torch.ones(2, 1, 64), torch.ones(2, 64, 4)
        litter = [torch.full((2, 1, 4), torch.nan) for _ in range(5000)]
        del litter
        return (torch.stack([scores(query, key) for _ in range(5000)]) == 64).float().mean()

    assert right_share(model_folder("glm1")) == 1
    assert "query,  # [heads" in (model_folder("glm1") / "modeling_chatglm.py").read_text("utf-8")
    if installed("torch", "<2.1"):
        assert right_share(model_folder("glm1", without=("multiply-plainly",))) < 1
