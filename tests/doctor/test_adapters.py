"""Adapters against their config and their base, with peft as the judge."""

import json
from contextlib import suppress

import peft
import pytest
import safetensors.torch
import torch
import transformers

from support.models import edit_json, snapshot
from support.native import native_model
from support.using import assert_close, doctor, doctor_json, found, installed, logits, randomise_lora

IDS = torch.tensor([[5, 9, 3, 7]])


@pytest.fixture(autouse=True)
def without_the_note_on_peft_0_3(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pyproject.toml").write_text('[tool.glm-doctor]\nignore = ["peft-transformers-skew"]')


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(str(folder))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return native_model(tmp_path_factory.mktemp("base"))


def save_adapter(base, folder, **options):
    options = {
        "task_type": "CAUSAL_LM",
        "r": 4,
        "lora_alpha": 8,
        "lora_dropout": 0.0,
        "target_modules": ["q_proj", "up_proj"],
        **options,
    }
    model = randomise_lora(peft.get_peft_model(load(base), peft.LoraConfig(**options)))
    model.save_pretrained(str(folder))
    return logits(model, IDS)


def change_tensors(folder, change, suffix=".bin"):
    [path] = folder.glob("adapter_model.*")
    tensors = torch.load(path) if path.suffix == ".bin" else safetensors.torch.load(path.read_bytes())
    path.unlink()
    changed = dict(filter(None, (change(name, tensor) for name, tensor in tensors.items())))
    (torch.save if suffix == ".bin" else safetensors.torch.save_file)(changed, str(path.with_suffix(suffix)))


def adapted(base, folder):
    return logits(peft.PeftModel.from_pretrained(load(base), str(folder)), IDS)


@pytest.mark.parametrize(
    "options", [{}, {"modules_to_save": ["lm_head"]}, {"target_modules": ["embed_tokens", "o_proj"]}]
)
def test_a_healthy_adapter(base, tmp_path, options):
    save_adapter(base, tmp_path, **options)
    report = doctor_json("check", tmp_path)
    assert report["findings"] == []
    assert {"adapter-loads-as-no-op", "adapter-shape-mismatch"} <= {*report["passed"]}


def test_a_base_that_was_saved_without_its_head(tmp_path):
    base = native_model(tmp_path / "base", "gpt2")
    load(base).transformer.save_pretrained(base)
    save_adapter(base, tmp_path / "adapter", target_modules=["c_attn"], fan_in_fan_out=True)
    assert found(tmp_path / "adapter") == {}


@pytest.mark.parametrize("suffix", [".bin", ".safetensors"][: 2 if installed("peft", ">=0.4") else 1])
@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"base_model.model.{name}",
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module.{name}",
        pytest.param(
            lambda name: name.replace(".weight", ".default.weight"),
            marks=pytest.mark.skipif(installed("peft", ">=0.21"), reason="peft reads these"),
        ),
        lambda name: name.replace("model.model.", "model."),
        lambda name: name.replace("model.model.", "model.backbone.model."),
    ],
    ids=["wrapped twice", "compiled", "ddp", "state dict", "no head", "own class"],
)
def test_an_adapter_that_would_load_as_a_no_op_gets_a_remapped_copy(base, tmp_path, monkeypatch, rename, suffix):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "adapter"
    trained = save_adapter(base, folder)
    change_tensors(folder, lambda name, tensor: (rename(name), tensor), suffix)
    before = snapshot(folder)
    assert_close(adapted(base, folder), logits(load(base), IDS), 0)
    assert found(folder) == {"adapter-loads-as-no-op": "error"}
    assert doctor("fix", folder, "--apply").exit_code == 0
    assert snapshot(folder) == before
    assert_close(adapted(base, tmp_path / "adapter-fixed"), trained, 1e-6)


def test_without_its_base_an_adapter_is_not_called_healthy(base, tmp_path):
    save_adapter(base, tmp_path)
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path="/elsewhere/model")
    assert "adapter-loads-as-no-op" in doctor_json("check", tmp_path)["skipped"]
    assert "adapter-loads-as-no-op" in doctor_json("check", base, tmp_path)["passed"]
    assert [item["kind"] for item in doctor_json("check", tmp_path)["unread"]] == ["no-base"]
    assert doctor_json("check", base, tmp_path)["unread"] == []
    change_tensors(tmp_path, lambda name, tensor: (f"base_model.model.{name}", tensor))
    assert found(tmp_path) == {"adapter-loads-as-no-op": "error"}


@pytest.mark.parametrize(
    ("change", "id"),
    [
        (lambda name, tensor: None, "adapter-weights-empty"),
        (lambda name, tensor: (name, torch.empty(0)), "adapter-weights-empty"),
        (lambda name, tensor: (name, tensor * ("lora_B" not in name) + 0.0), "adapter-loads-as-no-op"),
        (lambda name, tensor: (name.replace("layers", "blocks"), tensor), "adapter-loads-as-no-op"),
        (lambda name, tensor: (name, tensor.index_fill(0, torch.tensor([1]), torch.nan)), "non-finite-loss-or-logits"),
        (lambda name, tensor: (name, (tensor * 1e9).half()), "non-finite-loss-or-logits"),
        (lambda name, tensor: (name, (tensor / 0).bfloat16()), "non-finite-loss-or-logits"),
        (lambda name, tensor: (name, tensor.sign().half() * 60000), None),
    ],
)
def test_faults_of_the_weights(base, tmp_path, change, id):
    save_adapter(base, tmp_path)
    change_tensors(tmp_path, change)
    assert found(tmp_path) == ({id: "error"} if id else {})


def test_an_untrained_adapter_is_to_be_trained_again(base, tmp_path):
    save_adapter(base, tmp_path)
    change_tensors(tmp_path, lambda name, tensor: (name, torch.zeros_like(tensor) if "lora_B" in name else tensor))
    [finding] = doctor_json("check", base, tmp_path)["findings"]
    assert "train it again" in finding["remedy"]
    assert "glm-doctor check" not in finding["remedy"]


@pytest.mark.parametrize(
    ("config", "other_base", "words"),
    [
        ({"r": 8}, {}, "has rank 4"),
        ({}, {"intermediate_size": 40}, "another model"),
        ({}, {"vocab_size": 70}, "resize_token_embeddings(64)"),
    ],
)
def test_shapes(base, tmp_path, config, other_base, words):
    folder, other = tmp_path / "adapter", native_model(tmp_path / "other", **other_base)
    save_adapter(base, folder, modules_to_save=["lm_head"])
    edit_json(folder / "adapter_config.json", **config)
    with pytest.raises(RuntimeError, match="size mismatch") as raised:
        adapted(other, folder)
    [finding] = doctor_json("check", other, folder)["findings"]
    assert (finding["id"], words in finding["evidence"][0]) == ("adapter-shape-mismatch", True)
    assert doctor_json("explain", "-", input=str(raised.value))["findings"][0]["id"] == finding["id"]


def test_targets_that_leave_tensors_out_or_match_nothing(base, tmp_path):
    save_adapter(base, tmp_path)
    edit_json(tmp_path / "adapter_config.json", target_modules=["q_proj"])
    assert found(tmp_path) == {"adapter-loads-as-no-op": "error"}
    edit_json(tmp_path / "adapter_config.json", target_modules=["query_key_value"])
    assert "target-modules-not-found" in found(tmp_path)


def test_a_folder_that_is_not_a_whole_adapter(base, tmp_path):
    save_adapter(base, tmp_path)
    (tmp_path / "adapter_config.json").unlink()
    assert found(tmp_path) == {"adapter-config-missing": "error"}


def test_unknown_settings_are_dropped_only_if_they_are_idle(base, tmp_path):
    trained, config = save_adapter(base, tmp_path), tmp_path / "adapter_config.json"
    edit_json(config, later_option=None, later_switch=False, qalora_group_size=16)
    is_refused = True
    with suppress(TypeError):
        is_refused = adapted(base, tmp_path) is None
    assert ("adapter-config-unknown-key" in found(tmp_path)) == is_refused
    assert doctor("fix", tmp_path, "--apply").exit_code == 0
    assert_close(adapted(base, tmp_path), trained, 1e-6)
    edit_json(config, use_later_method=True)
    assert doctor("fix", tmp_path, "--apply", "--unsafe").exit_code == 1
    assert json.loads(config.read_bytes())["use_later_method"] is True


@pytest.mark.parametrize(
    ("options", "zeroed", "config", "severity"),
    [
        ({}, "lora_A", {}, "error"),
        ({}, "q_proj.lora_B", {}, None),
        ({}, "nothing", {"lora_alpha": 0}, "error"),
        ({}, "nothing", {"modules_to_save": ["lm_head"]}, "error"),
        ({}, "nothing", {"modules_to_save": ["score"]}, None),
        ({"modules_to_save": ["lm_head"]}, "lora_B", {}, "warning"),
    ],
)
def test_check_and_merge_agree_on_what_was_trained(base, tmp_path, options, zeroed, config, severity):
    folder = tmp_path / "adapter"
    save_adapter(base, folder, **options)
    change_tensors(folder, lambda name, tensor: (name, tensor * (zeroed not in name)))
    edit_json(folder / "adapter_config.json", **config)
    assert [*found(folder).values()] == ([severity] if severity else [])
    merged = doctor("merge", base, folder, "--out", tmp_path / "out")
    assert (merged.exit_code != 0, "Warning" in merged.output) == (severity == "error", severity == "warning")
