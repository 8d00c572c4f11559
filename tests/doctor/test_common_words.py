"""A message that any program can print is blamed on a cause only with a sign of that cause."""

import pytest

from glm_doctor.logs import explain_log

NONE_ADDED = 'TypeError: can only concatenate str (not "NoneType") to str'
BOM = "json.decoder.JSONDecodeError: Unexpected UTF-8 BOM (decode using utf-8-sig): line 1 column 1 (char 0)"
SHARED = "RuntimeError: The weights trying to be saved contained shared tensors [{{'{}.weight', 'lm_head.weight'}}]"
PANIC = "pyo3_runtime.PanicException: index out of bounds: the len is 3"
LOSS = "KeyError: 'loss'"


def at(file, function):
    return f'  File "/{file}", line 12, in {function}\n'


def ids(log):
    return [finding.id for finding in explain_log(log, "en").findings]


@pytest.mark.parametrize(
    ("id", "ours", "others"),
    [
        ("chat-template-replaced", at("<template>", "top-level template code") + NONE_ADDED, [NONE_ADDED, at("template.py", "fill") + NONE_ADDED]),
        ("file-not-utf8", at("tokenization_utils_base.py", "from_pretrained") + BOM, [BOM, "transformers 4.46\n" + at("data.py", "read") + BOM]),
        ("tied-head-undeclared", SHARED.format("word_embeddings"), [SHARED.format("conv")]),
        ("tiktoken-too-old", at("tiktoken/core.py", "encode") + PANIC, ["tiktoken 0.9.0\n" + at("polars/frame.py", "collect") + PANIC]),
        ("prompt-template-mismatch", "ValueError: Template glm4 does not exist.", ["ValueError: Template mail/a.html does not exist", at("site.py", "page") + "ValueError: Template home does not exist"]),
        ("eval-returns-no-loss", at("finetune.py", "main") + LOSS, [at("finetune.py", "on_log") + LOSS, at("trainer_seq2seq.py", "evaluate") + at("a.py", "on_log") + LOSS]),
        ("engine-too-old", at("mlx_lm/utils.py", "load") + "ValueError: Model type new not supported.", ["ValueError: Model type resnet not supported."]),
        ("engine-too-old", "error loading model: unknown model architecture: 'new'", ["ValueError: Unknown model architecture: 'resnet50'"]),
        ("engine-too-old", "NotImplementedError: Architecture 'ChatGLMModel' not supported!", ["NotImplementedError: Architecture 'arm64' not supported"]),
        ("quantizer-lacks-model", at("awq/models/auto.py", "check_and_get_model_type") + "TypeError: glm4 isn't supported yet.", ["TypeError: bytes isn't supported yet."]),
        ("quantizer-lacks-model", "TypeError: chatglm isn't supported yet.", ["Windows isn't supported yet."]),
        ("checkpoint-is-safetensors", "AssertionError: Provided path (out) does not contain a LoRA weight.", ["AssertionError: Provided path (out) does not contain a video."]),
    ],
)  # fmt: skip
def test_it_is_named_only_with_a_sign_of_the_cause(id, ours, others):
    assert ids(ours) == [id]
    assert [log for log in others if ids(log)] == []
