"""Repaired models do everything right on the installed libraries, and each repair is needed for that."""

import re
import sys

import pytest
import torch

from support import journeys
from support.models import NAMES, REAL, reference_logits, weights
from support.outcomes import WRONG, outcome_of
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


NO_RELOAD = "tokenizer-special-token-no-setter|tokenizer-setting-passed-twice"
# The defects that affect every release: repair, model, journey, and a pattern for how the journey ends without it.
# Those that affect only some releases are in support/ranges.py.
NEEDED = [
    ("reload-tokenizer", "glm2", "save_tokenizer", NO_RELOAD),
    ("reload-tokenizer", "glm2", "assign_tokens", NO_RELOAD),
    ("save-tokenizer-whole", "glm1", "save_tokenizer", WRONG),
    ("save-tokenizer-whole", "glm2-first", "save_tokenizer", "tokenizer-cannot-save|AttributeError: .* vocab_file"),
    ("own-quantization", "glm2-int4", "lora_then_generate", "integer-tensor-requires-grad|target-module-unsupported"),
    ("end-pairs-of-texts", "glm4", "encode_a_pair", "tokenizer-pair-fails"),
    ("own-quantization", "glm4", "quantize", "quantize-method-unusable"),
    ("baichuan-with-bitsandbytes", "baichuan", "qlora", "baichuan-refuses-bnb-config|baichuan-quantized-loader"),
    ("keep-config-attributes", "glm2-first", "feed_embeddings", "config-names-missing|config-attribute-missing"),
    # From transformers 4.54, another defect of this repair comes first.
    (
        "bridge-generate",
        "glm2",
        "generate_without_cache",
        "RuntimeError: (Expected|The) size|dynamic-cache-into-legacy-code|config-attribute-missing",
    ),
    ("read-tool-calls-as-data", "glm2", "call_tool", WRONG),
    ("checkpointing-switch", "glm4", "lora_with_checkpointing", WRONG),
    ("shift-smoothed-labels", "glm2", "smooth_labels", WRONG),
    ("mend-classifier", "glm2", "classify", f"{WRONG}|classifier-refuses-peft|TypeError: .*'output_attentions'"),
    ("mask-the-prefix", "glm2-early", "p_tuning_on_a_padded_batch", "prefix-tuning-mask-mismatch"),
    ("decode-padding-rows", "glm1", "decode_a_padding_row", "IndexError: list index out of range"),
    ("decode-padding-rows", "glm2-early", "decode_a_padding_row", "decode-id-out-of-range"),
    ("accept-inputs-embeds", "glm1", "feed_embeddings", "AttributeError: 'NoneType' .* 'device'"),
    (
        "accept-inputs-embeds",
        "glm2",
        "feed_embeddings",
        "inputs-embeds-unsupported|AttributeError: 'NoneType' .* 'shape'",
    ),
    ("resize-embeddings", "glm2", "resize", "embedding-accessor-or-resize"),
    ("resize-embeddings", "baichuan", "resize", "embedding-accessor-or-resize|TypeError: Old language model head"),
]


@pytest.mark.parametrize(("repair", "name", "journey", "failure"), NEEDED)
def test_repair_is_needed(model_folder, repair, name, journey, failure):
    walk = getattr(journeys, journey)
    walk(model_folder(name))
    outcome = outcome_of(walk, model_folder(name, without=(repair,)))
    assert re.match(failure, outcome), outcome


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
