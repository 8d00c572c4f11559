"""`explain` says when a missing name came or went, whether or not a signature lists it."""

import pytest

from glm_doctor.logs import explain_log
from glm_doctor_fixes.libraries import about_attribute
from support.sites import isolated_venv

KEYWORD = "TypeError: {}() got an unexpected keyword argument '{}'".format
ATTRIBUTE = "AttributeError: '{}' object has no attribute '{}'".format
UNUSED = "ValueError: Some specified arguments are not used by the HfArgumentParser: {}".format


@pytest.mark.parametrize(
    ("log", "id", "words"),
    [
        (KEYWORD("JsonConfig.__init__", "use_auth_token"), "library-api-changed", ("datasets 2.21", "`token`")),
        ("in load_dataset\n" + KEYWORD("__init__", "use_auth_token"), "library-api-changed", ("datasets 2.21",)),
        (KEYWORD("PreTrainedModel.resize_token_embeddings", "mean_resizing"), "library-api-changed", ("came in",)),
        (KEYWORD("DataCollatorForLanguageModeling.__init__", "tf_experimental_compile"), "library-api-changed", ()),
        ("Trainer.__init__() got an unexpected keyword argument 'tokenizer'", "trainer-api-changed", ("processing",)),
        (KEYWORD("Seq2SeqTrainer.__init__", "tokenizer"), "trainer-api-changed", ("`processing_class`",)),
        (KEYWORD("SFTTrainer.__init__", "packing"), "trainer-api-changed", ("trl 0.12", "SFTConfig")),
        (KEYWORD("MyArguments.__init__", "evaluation_strategy"), "trainer-api-changed", ("4.50", "`eval_strategy`")),
        (KEYWORD("GlmForCausalLM.__init__", "resume_download"), "load-in-kbit-kwarg", ("4.57", "Remove it")),
        (ATTRIBUTE("ChatGLMConfig", "num_beams"), "library-api-changed", ("4.57", "generation_config.num_beams")),
        (ATTRIBUTE("PrefixTrainer", "tokenizer"), "trainer-api-changed", ("`processing_class`",)),
        ("AttributeError: Qwen2Tokenizer has no attribute encode_plus. Did you mean", "library-api-changed", ("4.57",)),
        ("AttributeError: module 'datasets' has no attribute 'load_metric'", "removed-import", ("evaluate.load",)),
        ("ImportError: cannot import name 'HfFolder' from 'huggingface_hub' (/a.py)", "removed-import", ("0.36",)),
        (
            "ImportError: cannot import name 'AutoModelForImageTextToText' from 'transformers'",
            "removed-import",
            ("came in", "Upgrade"),
        ),
        ("ModuleNotFoundError: No module named 'transformers.deepspeed'", "removed-import", ("integrations.deeps",)),
        (UNUSED(["--overwrite_output_dir"]), "trainer-api-changed", ("Delete `--overwrite_output_dir` from the comm",)),
        (UNUSED(["--evaluation_strategy", "no"]), "trainer-api-changed", ("`--eval_strategy`",)),
    ],
)
def test_a_name_that_came_or_went(log, id, words):
    [finding] = explain_log(log, "en").findings
    assert finding.id == id
    assert all(word in finding.remedy for word in words)
    assert "warmup_ratio" not in finding.remedy + finding.cause


@pytest.mark.parametrize(
    "log",
    [
        KEYWORD("JsonConfig.__init__", "seperator"),
        KEYWORD("train", "tokenizer"),
        KEYWORD("train", "warmup_ratio"),
        KEYWORD("Trainer.__init__", "gpus"),
        KEYWORD("TrainingArguments.__init__", "lerning_rate"),
        KEYWORD("MyTrainer.__init__", "colour"),
        KEYWORD("MyTrainer.__init__", "tokenizer"),
        KEYWORD("MyTrainer.__init__", "evaluation_strategy"),
        KEYWORD("ServerConfig.__init__", "top_k"),
        ATTRIBUTE("NoneType", "tokenizer"),
        ATTRIBUTE("MyConfig", "prefix"),
        ATTRIBUTE("Chatbot", "sample"),
        "ImportError: cannot import name 'AutoModle' from 'transformers'",
        "ModuleNotFoundError: No module named 'datasets.my_loader'",
        UNUSED(["--lora_rank", "no_cuda"]),
    ],
)
def test_near_misses(log):
    assert explain_log(log, "en").findings == []


@pytest.mark.parametrize(
    ("cls", "name"),
    [
        *(("MyModel", name) for name in ("lm_head", "model", "decoder", "peft_config")),  # which only a later call sets
        *(("MyTokenizer", name) for name in ("vocab_size", "convert_ids_to_tokens")),  # which moved to a base class
    ],
)
def test_a_member_did_not_come_when_a_base_class_first_spelled_it(cls, name):
    assert about_attribute(cls, name) is None


@pytest.mark.parametrize(
    ("language", "words"),
    [("en", "4.46. You have transformers 4.38.2. Write"), ("zh", "。当前安装的是 transformers 4.38.2。")],
)
def test_the_installed_release_is_named_if_it_is_known(tmp_path, monkeypatch, language, words):
    (tmp_path / "log").write_text(KEYWORD("Trainer.__init__", "processing_class"))
    assert words in isolated_venv(tmp_path, monkeypatch).doctor("explain", tmp_path / "log", "--lang", language).output
