"""Faults that files show, and that a job shows only by its results."""

import pytest

from support.using import doctor_json

NEW = "Some weights of ChatGLMModel were not initialized and are newly initialized: ['transformer.{}']"
LOGS = [
    (
        "adapter-loaded-as-model",
        "ValueError: Unrecognized model in out/checkpoint-20. Should have a `model_type` key in its config.json",
        "ValueError: Unrecognized model in models/glm. Should have a `model_type` key in its config.json",
    ),
    (
        "adapter-loaded-as-model",
        "OSError: saves/lora/sft does not appear to have a file named config.json.",
        "OSError: models/glm does not appear to have a file named config.json.",
    ),
    (
        "mtp-layer-dropped",
        "llama_model_load: error loading model: missing tensor 'blk.92.attn_norm.weight'",
        "llama_model_load: error loading model: missing tensor 'blk.0.attn_norm.weight'",
    ),
    (
        "chat-template-replaced",
        'File "<template>", line 1, in top-level template code\nTypeError: can only concatenate str (not "NoneType") to str',
        'File "data.py", line 1, in read\nTypeError: can only concatenate str (not "NoneType") to str',
    ),
    ("prompt-template-mismatch", "ValueError: Template chatglm2 does not exist.", "ValueError: File a does not exist."),
    (
        "tiktoken-too-old",
        'File "tiktoken/core.py", line 120, in encode\npyo3_runtime.PanicException: byte index 1 is not a char boundary',
        'File "polars/frame.py", line 120, in collect\npyo3_runtime.PanicException: byte index 1 is not a char boundary',
    ),
    (
        "weights-file-corrupt",
        NEW.format("encoder.layers.3.mlp.dense_h_to_4h.weight', 'transformer.prefix_encoder.embedding.weight"),
        NEW.format("layers.3.attention.rotary_emb.inv_freq', 'transformer.prefix_encoder.embedding.weight"),
    ),
    (
        "ptuning-checkpoint-misloaded",
        NEW.format("encoder.layers.3.mlp.dense_h_to_4h.weight', 'transformer.output_layer.weight"),
        NEW.format("embedding.word_embeddings.weight"),
    ),
    (
        "half-on-cpu",
        "RuntimeError: mixed dtype (CPU): expect parameter to have scalar type of Float",
        "RuntimeError: expected scalar type Half but found Float",
    ),
]


@pytest.mark.parametrize(("id", "log", "near_miss"), LOGS)
def test_in_a_log(id, log, near_miss):
    def explained(text):
        return [finding["id"] for finding in doctor_json("explain", "-", input=text)["findings"]]

    assert explained(log) == [id]
    assert id not in explained(near_miss)
