"""A model against the one that it was made from: what is lost is found and restored, and nothing else."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import glm_doctor
from glm_doctor.probes.target.model_folder import ModelFolder
from glm_doctor.probes.target.original import compare
from support.checkpoints import IDS, native_model, save_adapter
from support.convertible import remote_model
from support.models import edit_json, lay_out, repair, snapshot
from support.using import doctor, doctor_json, found, load, load_tokenizer

IDS_OF_COMPARISON = {"config-changed", "token-ids-changed", "chat-template-replaced"}
TEMPLATE = "{% if tools %}{{ tools }}{% endif %}\n{% for m in messages %}<|user|>{{ m.content }}{% endfor %}"
YARN = {"rope_type": "yarn", "factor": 4.0}
V5 = {"rope_theta": ..., "rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def differences(model="merged", original="base"):
    comparison = compare(ModelFolder(model, Path(model)), ModelFolder(original, Path(original)))
    assert comparison.is_same_shape
    return [(one.part, one.severity) for one in comparison.differences]


def write(folder, files):
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            path.unlink()
        elif isinstance(content, str):
            path.write_bytes(content.encode())
        else:
            edit_json(path, **content)


def pair(changes, of_both=None):
    config = {"model_type": "glm4", "rope_theta": 5e5, "rms_norm_eps": 1e-5, "max_position_embeddings": 64}
    files = {
        "config.json": config | {"tie_word_embeddings": False, "num_hidden_layers": 2, "eos_token_id": 1},
        "generation_config.json": {"eos_token_id": [1, 2], "top_p": 0.8},
        "tokenizer_config.json": {"chat_template": TEMPLATE, "added_tokens_decoder": {"2": {"content": "<|end|>"}}},
    }
    write("base", files)
    write("base", of_both or {})
    shutil.copytree("base", "merged")
    write("merged", changes)


def config(**changes):
    return {"config.json": changes}


def tokenizer(**changes):
    return {"tokenizer_config.json": changes}


@pytest.mark.parametrize(
    "changes",
    [
        config(**V5),
        config(rope_scaling=None, partial_rotary_factor=0.5, head_dim=8, use_cache=False, dtype="float16"),
        config(vocab_size=99, max_position_embeddings=128, tie_word_embeddings=..., pad_token_id=7),
        tokenizer(chat_template=...) | {"chat_template.jinja": TEMPLATE.replace("\n", "\r\n") + "\r\n"},
        tokenizer(chat_template=...) | {"chat_template.json": {"chat_template": TEMPLATE}},
        tokenizer(chat_template=[{"name": "default", "template": TEMPLATE}, {"name": "rag", "template": "x"}]),
        tokenizer(chat_template="{% generation %}" + TEMPLATE + "{% endgeneration %}", padding_side="right"),
        tokenizer(added_tokens_decoder=...) | {"added_tokens.json": {"<|end|>": 2, "<new>": 3}},
        {"generation_config.json": {"eos_token_id": [3, 2, 1], "top_p": 1}},
        {"tokenizer_config.json": None},
    ],
)
def test_another_spelling_or_an_addition_is_no_difference(changes):
    pair(changes)
    assert differences() == []


@pytest.mark.parametrize(
    ("changes", "of_both", "part", "severity"),
    [
        (config(rope_theta=...), None, "config", "error"),
        (config(rope_parameters={"rope_type": "default", "rope_theta": 1e4}), config(**V5), "config", "error"),
        (config(**V5, rope_scaling=...), config(rope_scaling={"type": "yarn", "factor": 4}), "config", "error"),
        (config(rope_scaling=YARN), None, "config", "warning"),
        (config(partial_rotary_factor=...), config(partial_rotary_factor=1.0), "config", "error"),
        (config(rms_norm_eps=1e-2), None, "config", "error"),
        (config(rms_norm_eps=...), None, "config", "warning"),
        (config(tie_word_embeddings=True), None, "config", "error"),
        (config(max_position_embeddings=8), None, "config", "warning"),
        (config(text_config={"rope_theta": 1}), config(text_config={"rope_theta": 2}), "config", "error"),
        (tokenizer(added_tokens_decoder={}), None, "tokenizer", "error"),
        (tokenizer(added_tokens_decoder={"3": {"content": "<|end|>"}}), None, "tokenizer", "error"),
        (tokenizer(add_bos_token=True), tokenizer(add_bos_token=False), "tokenizer", "warning"),
        (tokenizer(chat_template=...), None, "chat", "error"),
        (tokenizer(chat_template="{{ messages }}"), None, "chat", "warning"),
        ({"chat_template.jinja": "{{ messages }}"}, None, "chat", "warning"),
        ({"chat_template.jinja": None}, {"chat_template.jinja": "其他"}, "chat", "warning"),
        ({"additional_chat_templates/a.jinja": None}, {"additional_chat_templates/a.jinja": "a"}, "chat", "warning"),
        ({"generation_config.json": None}, None, "chat", "error"),
        ({"generation_config.json": {"eos_token_id": 3}}, None, "chat", "error"),
    ],
)
def test_a_loss_is_found_restored_and_taken_back(changes, of_both, part, severity):
    pair(changes, of_both)
    assert differences() == [(part, severity)]
    before, original = snapshot(Path("merged")), snapshot(Path("base"))
    doctor("fix", "merged", "--against", "base")
    assert "restore-settings" not in doctor_json("fix", "base", "merged", "--unsafe")["fixes"][1]["repairs"]
    assert snapshot(Path("merged")) == before
    report = doctor_json("fix", "merged", "--against", "base", "--apply")
    assert differences() == [] and {*report["passed"]} >= IDS_OF_COMPARISON
    assert doctor_json("fix", "merged", "--against", "base", "--apply")["fixes"][0]["files"] == []
    doctor("undo", "merged")
    assert (snapshot(Path("merged")), snapshot(Path("base"))) == (before, original)


def test_a_longer_context_is_meant_and_an_ignored_id_stays():
    pair(config(rope_scaling=YARN, max_position_embeddings=256) | tokenizer(chat_template="x"))
    assert differences() == [("config", "info"), ("chat", "warning")]
    report = doctor_json("fix", "merged", "--against", "base", "--apply", "--ignore", "chat-template-replaced")
    assert report["fixes"][0]["files"] == []


def test_renumbered_pieces_are_found_and_not_restored():
    pair(*({"tokenizer.json": {"model": {"vocab": vocab}}} for vocab in ({"a": 1, "b": 0}, {"a": 0, "b": 1})))
    [finding] = [one for one in doctor_json("check", "base", "merged")["findings"] if one["id"] in IDS_OF_COMPARISON]
    assert (finding["id"], finding["repair"]) == ("token-ids-changed", None)


@pytest.mark.parametrize(
    ("original", "model", "recorded", "targets", "severity"),
    [
        ("base", "merged", ..., ["merged", "base"], "warning"),
        ("first", "second", "first", ["first", "second"], "error"),
        ("first", "second", "first", ["second"], "warning"),
        ("first", "second", "/elsewhere/first", ["first", "second"], "warning"),
        ("first", "second", ..., ["first", "second"], None),
        ("base", "merged", "another/model", ["base", "merged"], None),
        ("first", "glm-4-9b-chat-1m", "first", ["glm-4-9b-chat-1m"], None),
    ],
)
def test_check_compares_only_where_it_can_tell_the_original(original, model, recorded, targets, severity):
    pair(config(rope_theta=1e4, _name_or_path=recorded))
    Path("base").rename(original)
    Path("merged").rename(model)
    findings = [one for one in doctor_json("check", *targets)["findings"] if one["id"] == "config-changed"]
    assert [(one["target"], one["severity"]) for one in findings] == ([(model, severity)] if severity else [])
    assert all(f"glm-doctor fix {model} --apply --against {original}" in one["remedy"] for one in findings)


def test_fix_refuses_what_is_not_the_original():
    native_model("llama", Path("base"))
    native_model("llama", Path("other"), intermediate_size=16)
    for arguments, words in ((["other"], "was not made from"), (["absent"], "not a model"), (["base", "other"], "one")):
        result = doctor("fix", "base", "--apply", "--against", *arguments)
        assert result.exit_code == 2 and words in result.output


def test_restored_settings_give_the_originals_logits():
    model = native_model("llama", Path("base"), rms_norm_eps=1e-2)
    shutil.copytree("base", "merged")
    edit_json(Path("merged/config.json"), rms_norm_eps=..., rope_scaling={"type": "linear", "factor": 8.0})

    def is_same():
        return torch.equal(transformers.AutoModelForCausalLM.from_pretrained("merged")(IDS).logits, model(IDS).logits)

    assert not is_same()
    doctor("fix", "merged", "--against", "base", "--apply")
    assert is_same()


@pytest.mark.parametrize("name", ["glm1", "glm2", "glm4", "baichuan"])
def test_a_plain_save_is_no_difference(name):
    base = repair(lay_out(name, Path(f"base_{name}")))
    load(base).save_pretrained("merged", safe_serialization=False)
    load_tokenizer(base).save_pretrained("merged")
    assert differences(original=base.name) == []


@pytest.mark.parametrize("kind", ["llama", "tied", "gpt2", "glm4_moe"])
def test_a_merge_and_quantize_make_no_difference(kind):
    model = native_model(kind, Path("base"))
    save_adapter(model, Path("adapter"), target_modules=["c_attn" if kind == "gpt2" else "q_proj"])
    glm_doctor.merge("base", "adapter", "merged")
    glm_doctor.quantize("base", "int4", bits=4)
    assert differences() == differences("int4") == []


@pytest.mark.parametrize(("generation", "code"), [(3, "base = base * self.rope_ratio"), (2, "t = t / self.rope_ratio")])
def test_a_converted_model_is_held_against_chatglms_names(generation, code):
    remote_model(Path("base"), generation, code=code, rope_ratio=16, layernorm_epsilon=1e-3)
    glm_doctor.convert("base", "merged")
    assert differences() == []
    whole = {path: json.loads(path.read_bytes()) for path in Path("merged").glob("config*.json")}
    for path in whole:
        edit_json(path, rope_theta=5.0, rope_scaling=None, rms_norm_eps=1e-5)
    assert differences() == [("config", "error")] * 2
    doctor("fix", "merged", "--against", "base", "--apply")
    assert all(json.loads(path.read_bytes()).items() >= settings.items() for path, settings in whole.items())
    assert not found("base", "merged").keys() & IDS_OF_COMPARISON


def test_what_transformers_5_renames_or_fills_in_is_no_difference():
    saved = config(num_experts=..., num_local_experts=8, vision_config={"depth": 2, "dtype": None})
    pair(saved, config(num_experts=8, vision_config={"depth": 2}))
    assert differences() == []
