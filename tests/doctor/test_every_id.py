"""Every id is named in some test. Here are a case and a near miss for those that no other file has."""

import re
from pathlib import Path

import pytest
import transformers

from support import scripts
from support.checkpoints import native_model
from support.models import edit, lay_out, repair
from support.sites import Venv, install, isolated_venv
from support.using import doctor_json, found


@pytest.fixture
def env(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return isolated_venv(tmp_path, monkeypatch)


def test_every_id_is_named_in_a_test():
    code = "\n".join(path.read_text("utf-8") for path in Path(__file__).parents[1].rglob("*.py"))
    ids = {page["id"] for page in doctor_json("explain", "--all")["pages"]}
    assert ids - set(re.findall(r"[\w-]+", code)) == set()


RECOMPUTED = """Traceback (most recent call last):
torch.utils.checkpoint.CheckpointError: torch.utils.checkpoint: Recomputed values for the following tensors have different metadata than during the forward pass.
tensor at position 4:
saved metadata: {'shape': torch.Size([128]), 'dtype': torch.bfloat16}
"""
# id, a log in the library's own words, and a log that differs in the one thing that matters
LOGS = [
    (
        "remote-code-import-masked",
        "ImportError: This modeling file requires the following packages that were not found in your environment: icetk. Run `pip install icetk`",
        "ImportError: This example requires the following packages: icetk. Run `pip install icetk`",
    ),
    (
        "remote-code-not-trusted",
        "ValueError: Loading THUDM/chatglm2-6b requires you to execute the configuration file in that repo on your local machine. Make sure you have read the code there to avoid malicious use, then set the option `trust_remote_code=True` to remove this error.",
        "A new version of the following files was downloaded from https://huggingface.co/THUDM/chatglm2-6b:\n- configuration_chatglm.py\n. Make sure to double-check they do not contain any added malicious code.",
    ),
    (
        "zero3-modules-to-save",
        "AttributeError: 'Linear' object has no attribute 'ds_grads_remaining'",
        "AttributeError: 'Parameter' object has no attribute 'ds_numel'",
    ),
    (
        "zero3-frozen-recompute",
        RECOMPUTED + "recomputed metadata: {'shape': torch.Size([0]), 'dtype': torch.bfloat16}",
        RECOMPUTED + "recomputed metadata: {'shape': torch.Size([256]), 'dtype': torch.bfloat16}",
    ),
    (
        "norm-head-sharded",
        "AssertionError: Each distinct composable distributed API can only be applied to a module once. fully_shard has already been applied to the following module:\nNormHead()",
        "AssertionError: Each distinct composable distributed API can only be applied to a module once. fully_shard has already been applied to the following module:\nLinear(in_features=8)",
    ),
    (
        "decode-id-out-of-range",
        "IndexError: piece id is out of range.",
        "IndexError: list index out of range",
    ),
    (
        "decode-id-out-of-range",
        "    text = self._tokenizer.decode(token_ids, skip_special_tokens=skip_special_tokens)\nOverflowError: out of range integral type conversion attempted",
        'File "train.py", line 9, in <module>\n    tokenizer.enable_truncation(-1)\nOverflowError: out of range integral type conversion attempted',
    ),
    (
        "torch-dtype-is-string",
        "TypeError: empty() received an invalid combination of arguments - got (tuple, dtype=str, device=str), but expected one of:",
        "TypeError: empty() received an invalid combination of arguments - got (tuple, dtype=NoneType, device=NoneType), but expected one of:",
    ),
    (
        "cpu-kernel-build-failed",
        "AttributeError: 'NoneType' object has no attribute 'int4WeightExtractionFloat'",
        "Load kernel : /root/.cache/huggingface/modules/transformers_modules/chatglm-6b-int4/quantization_kernels_parallel.so",
    ),
    (
        "quantize-method-unusable",
        "AttributeError: 'ChatGLMForConditionalGeneration' object has no attribute 'quantize'",
        "AttributeError: 'LlamaForCausalLM' object has no attribute 'quantize'",
    ),
    (
        "quantizer-not-imported",
        "ValueError: Unknown quantization type, got glm_doctor - supported types are: ['awq', 'bitsandbytes_4bit']",
        "ValueError: Unknown quantization type, got fp8 - supported types are: ['awq', 'bitsandbytes_4bit']",
    ),
    (
        "tensors-on-two-devices",
        'File "modeling_chatglm.py", line 9, in forward\nRuntimeError: Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!',
        'File "resnet.py", line 9, in forward\nRuntimeError: Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!',
    ),
    (
        "config-names-missing",
        "AttributeError: 'ChatGLMConfig' object has no attribute 'vocab_size'",
        "AttributeError: 'CLIPConfig' object has no attribute 'vocab_size'",
    ),
    (
        "stream-generate-private-api",
        "AttributeError: 'ChatGLMForConditionalGeneration' object has no attribute '_get_logits_warper'",
        "AttributeError: 'ChatGLMForConditionalGeneration' object has no attribute 'get_logits'",
    ),
    (
        "process-response-unpack",
        'File "modeling_chatglm.py", line 1004, in process_response\n    metadata, content = response.split("\\n", maxsplit=1)\nValueError: not enough values to unpack (expected 2, got 1)',
        'File "data.py", line 9, in read\n    prompt, answer = line.split("\\t")\nValueError: not enough values to unpack (expected 2, got 1)',
    ),
]


def explained(log):
    return [finding["id"] for finding in doctor_json("explain", "-", input=log)["findings"]]


@pytest.mark.parametrize(("id", "log", "near_miss"), LOGS, ids=[id for id, *_ in LOGS])
def test_in_a_log(id, log, near_miss):
    assert explained(log) == [id]
    assert id not in explained(near_miss)


def test_the_installed_transformers_refuses_code_that_is_not_trusted(model_folder, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda question: "n")
    with pytest.raises(ValueError, match="trust_remote_code") as refusal:
        transformers.AutoConfig.from_pretrained(str(model_folder("glm2")))
    assert explained(refusal.exconly()) == ["remote-code-not-trusted"]


@pytest.mark.parametrize(
    ("id", "model", "near_miss"),
    [
        ("config-names-missing", "glm2-first", "glm2"),
        ("decode-id-out-of-range", "glm2-early", "glm2"),
        ("process-response-unpack", "glm2-early", "glm2"),
        ("stream-generate-private-api", "glm2", "baichuan"),
        ("torch-dtype-is-string", "glm2", "baichuan"),
        ("beam-cache-not-reordered", "glm2", "baichuan"),
    ],
)
def test_in_a_models_code(tmp_path, id, model, near_miss):
    assert id in found(lay_out(model, tmp_path / "case"))
    assert id not in found(lay_out(near_miss, tmp_path / "near_miss"))


@pytest.mark.parametrize("id", ["quantize-method-unusable", "remote-code-not-saved"])
def test_in_every_model_until_it_is_repaired(tmp_path, id):
    folder = lay_out("glm4", tmp_path / "model")
    assert id in found(folder)
    assert id not in found(repair(folder))


def test_a_kernel_that_is_compiled_on_a_machine_without_gcc(env, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    folder = lay_out("glm2-int4", tmp_path / "model")
    assert "cpu-kernel-build-failed" not in env.severities(folder)
    edit(
        folder / "quantization.py", "import torch\n", 'import os\nimport torch\n\nos.system("gcc -shared kernels.c")\n'
    )
    assert env.severities(folder)["cpu-kernel-build-failed"] == "error"
    for name in ("gcc", "gcc.exe"):
        (tmp_path / name).touch(mode=0o755)
    assert env.severities(folder)["cpu-kernel-build-failed"] == "info"


def test_a_cpu_kernel_that_is_given_half_precision_scales(env, tmp_path):
    folder = lay_out("glm2-int4", tmp_path / "model")
    forward = "    def forward(self, x):\n"
    edit(
        folder / "quantization.py",
        forward,
        f"{forward}        W8A16LinearCPU.apply(x, self.weight, self.weight_scale)\n",
    )
    assert env.severities(folder)["quantized-cpu-scale-misread"] == "warning"
    edit(folder / "quantization.py", "(torch.nn.Module)", "(torch.nn.Linear)")  # ChatGLM-6B's layer
    assert "quantized-cpu-scale-misread" not in env.severities(folder)


@pytest.mark.parametrize(("peft", "is_wrong"), [("0.6.2", False), ("0.7.0", True), ("0.7.1", True), ("0.8.0", False)])
def test_a_merge_of_offloaded_layers(env, peft, is_wrong):
    install(env.site, "peft", peft)
    Path("merge.py").write_text(scripts.MERGE, "utf-8")
    assert ("offloaded-merge-wrong" in env.severities("merge.py")) == is_wrong


def test_a_project_with_its_own_copy_of_the_code(tmp_path):
    (tmp_path / "train.py").write_text("import transformers\n")
    copy = tmp_path / "chatglm"
    lay_out("glm2", copy)
    for name in ("config.json", "tokenizer_config.json", "pytorch_model.bin", "tokenizer.model"):
        (copy / name).unlink()
    assert found(tmp_path)["project-carries-model-code"] == "warning"
    repair(copy)
    assert "project-carries-model-code" not in found(tmp_path)


def test_a_file_of_the_model_imported_as_a_package(env, tmp_path):
    folder = lay_out("glm2", tmp_path / "model")
    assert "remote-code-import-masked" not in env.severities(folder)
    edit(folder / "modeling_chatglm.py", "from .configuration_chatglm", "from configuration_chatglm")
    assert env.severities(folder)["remote-code-import-masked"] == "warning"


@pytest.mark.parametrize(("module", "is_skewed"), [("numpy", True), ("torch", False)])
def test_a_module_that_one_library_lacks_and_another_imports(env, module, is_skewed):
    install(env.site, "peft", "0.7.1", {"peft/__init__.py": "\nfrom safetensors.torch import load_file\n"})
    install(env.site, "safetensors", "0.3.1", {f"safetensors/{module}.py": "def load_file(): ...\n"})
    assert ("library-skew" in env.severities()) == is_skewed


@pytest.mark.parametrize(
    ("release", "takes_count", "is_summed"),
    [
        ("4.45.2", False, False),
        ("4.46.0", False, True),
        ("4.46.3", True, False),
        ("4.47.0", True, True),
        ("4.47.1", True, False),
        ("4.48.0", True, True),
        ("4.48.0", False, False),
        ("4.48.1", False, False),
    ],
)
def test_a_trainer_that_sums_the_gradients_of_a_native_model(tmp_path, release, takes_count, is_summed):
    env = Venv(tmp_path / "env", transformers=None)
    forward = f"def forward(self, labels{', **loss_kwargs' if takes_count else ''}): ...\n"
    files = {
        "transformers/models/__init__.py": "",
        "transformers/models/llama/__init__.py": "",
        "transformers/models/llama/modeling_llama.py": forward,
    }
    install(env.site, "transformers", release, files)
    native_model("llama", tmp_path / "model")
    assert ("trainer-sums-accumulated-gradients" in env.severities(tmp_path / "model")) == is_summed
