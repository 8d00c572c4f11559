"""Faults that files show, and that a job shows only by its results."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from support.checkpoints import IDS, native_model, save_adapter
from support.models import edit, edit_json, lay_out, snapshot
from support.sites import install, isolated_venv
from support.using import doctor, doctor_json, found, installed


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def env(tmp_path, monkeypatch):
    return isolated_venv(tmp_path, monkeypatch)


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


def job(name, text):
    Path(name).write_text(text, "utf-8")
    return name


def model(folder, **config):
    Path(folder).mkdir()
    edit_json(Path(folder, "config.json"), **config)


@pytest.mark.parametrize(
    ("load", "is_wrong"),
    [
        ("AutoTokenizer.from_pretrained(WHERE)", True),
        ("AutoConfig.from_pretrained(pretrained_model_name_or_path=WHERE)", True),
        ("vllm.LLM(model=WHERE)", True),
        ("AutoModel.from_pretrained(WHERE)", not installed("transformers", ">=4.33")),
        ("AutoTokenizer.from_pretrained('base')", False),
        ("peft.AutoPeftModelForCausalLM.from_pretrained(WHERE)", False),
        ("peft.PeftConfig.from_pretrained(WHERE)", False),
    ],
)
def test_an_adapter_loaded_as_a_model(load, is_wrong):
    model("base", model_type="llama")
    Path("tuned").mkdir()
    edit_json(Path("tuned/adapter_config.json"), base_model_name_or_path="base")
    start = "import peft, vllm\nfrom transformers import AutoConfig, AutoModel, AutoTokenizer\nWHERE = 'tuned'\n"
    assert ("adapter-loaded-as-model" in found(job("job.py", start + load))) == is_wrong
    doctor("fix", "job.py", "--apply")
    assert Path("job.py").read_text() == start + load.replace(
        "Tokenizer.from_pretrained(WHERE", "Tokenizer.from_pretrained('base'"
    )


@pytest.mark.parametrize(
    ("load", "repaired"),
    [
        ("('wide', torch_dtype=torch.float16)", "('wide', torch_dtype=torch.bfloat16)"),
        ("('wide', torch_dtype='float16')", "('wide', torch_dtype='bfloat16')"),
        ("('wide').eval().half().cuda()", "('wide').eval().bfloat16().cuda()"),
        ("('zai-org/GLM-4-32B-0414').half()", "('zai-org/GLM-4-32B-0414').bfloat16()"),
        ("('narrow', torch_dtype=torch.float16)", None),
        ("('THUDM/chatglm3-6b').half()", None),
        ("('wide', torch_dtype=torch.bfloat16 if new else torch.float16)", None),
    ],
)
def test_a_bfloat16_model_in_float16(load, repaired):
    model("wide", model_type="glm4", torch_dtype="bfloat16")
    model("narrow", model_type="glm4", torch_dtype="float16")
    start = "import torch\nfrom transformers import AutoModel\nnet = AutoModel.from_pretrained"
    assert found(job("job.py", start + load)).get("bf16-model-in-fp16") == (repaired and "warning")
    for flags, expected in (((), load), (["--unsafe"], repaired or load)):
        doctor("fix", "job.py", "--apply", *flags)
        assert Path("job.py").read_text() == start + expected


@pytest.mark.parametrize(
    ("arguments", "repaired"),
    [
        ("model_name_or_path: THUDM/chatglm2-6b\ntemplate: default", "chatglm2"),
        ("model_name_or_path: /models/chatglm3-6b/\ntemplate: glm4", "chatglm3"),
        ("model_name_or_path: ZhipuAI/glm-4-9b-chat\ntemplate: chatglm3", "glm4"),
        ("model_name_or_path: moe\ntemplate: qwen", "qwen"),
        ("model: ZhipuAI/glm-4-9b-chat\ntemplate: chatglm2", "absent"),
        ("model: ZhipuAI/chatglm3-6b\ntemplate: glm4", None),
        ("model_name_or_path: moe\ntemplate: glm4_moe", None),
        ("model_name_or_path: THUDM/chatglm3-6b-base\ntemplate: default", None),
        ("model_name_or_path: THUDM/glm-4-9b\ntemplate: alpaca", None),
        ("model_name_or_path: THUDM/chatglm3-6b\ntemplate: my_own", None),
        ("model_name_or_path: THUDM/chatglm3-6b\ntemplate: default\nstage: pt", None),
        ("model_name_or_path: THUDM/chatglm3-6b\ntemplate: default\nadapter_name_or_path: a", None),
        ("model_name_or_path: some/other\ntemplate: default", None),
    ],
)
def test_a_frameworks_template(arguments, repaired):
    import yaml

    model("moe", model_type="glm4_moe", vocab_size=151552)
    assert found(job("sft.yaml", arguments)).get("prompt-template-mismatch") == (repaired and "warning")
    doctor("fix", "sft.yaml", "--apply")
    assert Path("sft.yaml").read_text() == arguments
    doctor("fix", "sft.yaml", "--apply", "--unsafe")
    before, after = yaml.safe_load(arguments), yaml.safe_load(Path("sft.yaml").read_text())
    assert after.get("template", "absent") == (repaired or before["template"])


def test_a_lost_draft_layer():
    native_model("llama", Path("model"))
    edit_json(Path("model/config.json"), num_nextn_predict_layers=1, num_hidden_layers=1)
    assert "mtp-layer-dropped" not in found("model")
    edit_json(Path("model/config.json"), num_hidden_layers=2)
    before = snapshot(Path("model"))
    assert "announces 3 layers, and the weights hold 2" in doctor("check", "model", "-v").output
    doctor("fix", "model", "--apply")
    assert json.loads(Path("model/config.json").read_bytes())["num_nextn_predict_layers"] == 0
    doctor("undo", "model")
    assert snapshot(Path("model")) == before


def test_merged_weights_beside_their_adapter():
    native_model("llama", Path("base"))
    tuned = save_adapter(transformers.AutoModelForCausalLM.from_pretrained("base"), Path("both"))
    shutil.copytree("base", "unmerged")
    shutil.copytree("both", "unmerged", dirs_exist_ok=True)
    merged = tuned.merge_and_unload()
    merged.save_pretrained("both")
    again = transformers.AutoModelForCausalLM.from_pretrained("both")
    is_wrong = not torch.allclose(again(IDS).logits, merged(IDS).logits, atol=1e-4)
    assert found("both")["merged-beside-adapter"] == ("error" if is_wrong else "warning")
    assert "merged-beside-adapter" not in found("unmerged")
    transformers.AutoModelForCausalLM.from_pretrained("base").bfloat16().save_pretrained("unmerged")
    assert "merged-beside-adapter" not in found("unmerged")
    merged.half().save_pretrained("both")
    assert "differ from the base's" in doctor("check", "both").output


def test_a_class_that_its_file_lacks():
    folder = lay_out("glm2", Path("model"))
    assert "auto-map-class-missing" not in found(folder)
    edit(folder / "config.json", "ForConditionalGeneration", "ForOthers")
    assert found(folder)["auto-map-class-missing"] == "error"


@pytest.mark.parametrize(("release", "is_old"), [("0.4.0", True), ("0.5.0", False)])
def test_an_old_tiktoken(env, release, is_old):
    install(env.site, "tiktoken", release)
    folder = lay_out("glm4", Path("model"))
    edit(folder / "tokenization_chatglm.py", "from transformers", "import tiktoken\nfrom transformers")
    assert ("tiktoken-too-old" in env.severities(folder)) == is_old
    assert "tiktoken-too-old" not in env.severities(lay_out("glm2", Path("other")))


def test_check_says_that_it_did_not_read_a_models_values():
    assert "not read: `glm-doctor verify`" in doctor("check", lay_out("glm2", Path("model"))).output


def test_a_template_and_a_dtype_in_a_shell_script():
    command = (
        "M=THUDM/glm-4-9b-chat\nllamafactory-cli chat --model_name_or_path $M \\\n --template {} --infer_dtype {}\n"
    )
    assert found(job("chat.sh", command.format("default", "float16"))).keys() >= {
        "prompt-template-mismatch",
        "bf16-model-in-fp16",
    }
    doctor("fix", "chat.sh", "--apply", "--unsafe")
    assert Path("chat.sh").read_text() == command.format("glm4", "bfloat16")
