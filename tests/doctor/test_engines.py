"""Serving engines: what their installed files list, and what their logs say."""

import json
import os

import pytest

from glm_doctor.logs import explain_log
from support.sites import install, isolated_venv
from support.using import doctor, doctor_json

MOE = {"model_type": "glm4_moe", "architectures": ["Glm4MoeForCausalLM"]}
FALLBACK = "TransformersForCausalLM"


@pytest.fixture
def env(tmp_path, monkeypatch):
    env = isolated_venv(tmp_path, monkeypatch)
    monkeypatch.setenv("PATH", str(tmp_path / "programs"))
    return env


def check(tmp_path, env, config=MOE):
    (tmp_path / "model").mkdir(exist_ok=True)
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    report = doctor_json("check", tmp_path / "model", "--python", env.python)
    found = [found for found in report["findings"] if found["id"] == "engine-too-old"]
    return found[0] if found else "passed" if "engine-too-old" in report["passed"] else "skipped"


def vllm(*architectures, parser="glm45", file="registry.py"):
    table = "".join(f'    "{name}": ("module", "{name}"),\n' for name in ("LlamaForCausalLM", *architectures))
    return {
        "vllm/__init__.py": "raise SystemExit('imported')",
        f"vllm/model_executor/models/{file}": f"_MODELS = {{\n{table}}}\n",
        "vllm/reasoning/moe.py": f'@ReasoningParserManager.register_module("{parser}")\nclass Parser: ...\n',
    }


def sglang(*architectures):
    return {
        "sglang/srt/models/llama.py": "class Glm4MoeForCausalLM: ...\nEntryClass = LlamaForCausalLM\n",
        "sglang/srt/models/other.py": "\nEntryClass = [\n    {},\n]\n".format(",\n    ".join(architectures)),
        "sglang/srt/parser/reasoning_parser.py": 'MAP = {"glm45": Detector}\n',
    }


@pytest.mark.parametrize(
    ("package", "old", "new", "advice"),
    [
        ("vllm", vllm(), vllm("Glm4MoeForCausalLM"), "vLLM 0.10.0"),
        ("vllm", vllm(file="__init__.py"), vllm("Glm4MoeForCausalLM", file="__init__.py"), "vLLM 0.10.0"),
        ("vllm", vllm("Glm4MoeForCausalLM", parser="glm4_moe"), vllm("Glm4MoeForCausalLM"), "glm45 is in vLLM 0.10.1"),
        ("sglang", sglang("Glm4MoeForCausalLMNextN"), sglang("A", "Glm4MoeForCausalLM"), "SGLang 0.4.9.post5"),
        ("mlx_lm", {"mlx_lm/models/glm4.py": ""}, {"mlx_lm/models/glm4_moe.py": ""}, "mlx-lm 0.27.1"),
        (
            "llama_cpp",
            {"llama_cpp/lib/libllama.so": b"\0starcoder\0glm4\0"},
            {"llama_cpp/lib/libllama.so": b"\0starcoder\0glm4moe\0"},
            "llama.cpp b6085",
        ),
    ],
)
def test_the_engines_own_list_decides_whatever_its_version(tmp_path, env, package, old, new, advice):
    assert check(tmp_path, env) == "skipped"
    install(env.site, package, "1.0", old)
    found = check(tmp_path, env)
    assert found["severity"] == "warning"
    assert advice in found["remedy"]
    install(env.site, package, "1.0", new)
    assert check(tmp_path, env) == "passed"


def test_ollama_is_read_and_not_run(tmp_path, env):
    program = tmp_path / "programs" / ("ollama.exe" if os.name == "nt" else "ollama")
    program.parent.mkdir()
    program.touch(0o755)
    assert check(tmp_path, env) == "skipped"
    program.write_bytes(b"\0starcoder\0")
    assert "Ollama 0.11.5" in check(tmp_path, env)["remedy"]


def test_an_engine_that_can_use_transformers_gets_only_a_note(tmp_path, env):
    install(env.site, "vllm", "0.9.2", vllm(FALLBACK))
    assert check(tmp_path, env)["severity"] == "warning"
    types = {"transformers/models/auto/configuration_auto.py": '("glm4_moe", "Glm4MoeConfig")'}
    install(env.site, "transformers", "4.54.0", types)
    assert check(tmp_path, env)["severity"] == "info"


def test_a_later_model_is_reported_but_not_one_that_no_engine_would_serve(tmp_path, env):
    install(env.site, "vllm", "0.9.2", vllm())
    assert "no release" in check(tmp_path, env, {"model_type": "glm9", "architectures": ["Glm9ForCausalLM"]})["remedy"]
    assert check(tmp_path, env, {"model_type": "bert", "architectures": ["BertForMaskedLM"]}) == "passed"


@pytest.mark.parametrize(
    ("log", "advice"),
    [
        ("ValueError: Model architectures ['Glm4ForCausalLM'] are not supported for now. Supported: []", "vLLM 0.8.4"),
        (
            "ValueError: Glm4MoeForCausalLM has no SGlang implementation and the Transformers implementation is not compatible with SGLang.",
            "SGLang 0.4.9.post5",
        ),
        ("vllm serve: error: argument --reasoning-parser: invalid choice: 'glm47' (choose from 'glm45')", "0.14.0"),
        ("KeyError: 'invalid tool call parser: glm47 (chose from { hermes,glm45 })'", "vLLM 0.14.0"),
        ("llama_model_load: error loading model architecture: unknown model architecture: 'glm4moe'", "b6085"),
        ("INFO:hf-to-gguf:Loading model: m\nERROR:hf-to-gguf:Model Glm4MoeForCausalLM is not supported", "b6085"),
        ("Error: pull model manifest: 412:\nThe model requires a newer version of Ollama.", "upgrade"),
        ('Error: unsupported architecture "Glm4ForCausalLM"', "GGUF"),
        ("ValueError: Model type glm4_moe_lite not supported.", "mlx-lm 0.30.4"),
        ("ValueError: Model type chatglm not supported.", "no release"),
    ],
)
def test_an_engines_log_gets_the_release_that_has_the_model(log, advice):
    (found,) = explain_log(log, "en").findings
    assert (found.id, found.severity) == ("engine-too-old", "error")
    assert advice in found.remedy


@pytest.mark.parametrize(
    "log",
    [
        "vllm serve: error: argument --tool-call-parser: invalid choice: 'glm4.5' (choose from 'glm45', 'hermes')",
        "launch_server.py: error: argument --tool-call-parser: invalid choice: 'glm45' (choose from 'glm', 'glm47')",
        "WARNING GlmForCausalLM has no vLLM implementation, falling back to Transformers implementation.",
        "ValueError: Model architecture BaichuanForCausalLM was supported in vLLM until v0.23.0, and is not supported anymore.",
        'File "export.py", line 3, in <module>\nValueError: Model type glm4 not supported.',
        "nvcc fatal: Unsupported gpu architecture 'compute_89'",
    ],
)
def test_other_refusals_are_not_blamed_on_age(log):
    assert explain_log(log, "en").findings == []


@pytest.mark.parametrize(
    ("log", "program", "line"),
    [
        ("usage: vllm serve\nvllm serve: error: unrecognized arguments: --x", "vLLM", "unrecognized arguments: --x"),
        ("usage: train.py\ntrain.py: error: unrecognized arguments: --x", "train.py", "unrecognized arguments"),
        ("thread 'main' panicked at src/lib.rs:1:2:\nno entry found for key", "Rust", "no entry found for key"),
        ("thread '' panicked at /io/tokenizers/src/a.rs:1:2:\nbad split", "tokenizers", "bad split"),
        ("ggml_new_object: not enough space in the pool\nSegmentation fault (core dumped)", "ggml", "not enough space"),
        ("llama_model_load: error loading model: wrong number of tensors", "llama.cpp", "wrong number of tensors"),
        ("Error: llama runner process has terminated: exit status 2", "Ollama", "exit status 2"),
        ('time=1 level=ERROR source=sched.go:4 msg="no runner"', "Ollama", "no runner"),
        ("RuntimeError: call aclnnMatmul failed, detail:EZ1001: bad shape", "Ascend", "aclnnMatmul failed"),
        ('  File "/e/site-packages/sglang/srt/a.py", line 1, in f\n    x\nAssertionError: odd', "SGLang", "odd"),
    ],
)
def test_a_failure_that_is_not_ours_names_the_program_and_shows_the_line(log, program, line):
    result = doctor("explain", "-", "--lang", "en", input=log)
    assert result.exit_code == 0
    assert line in result.stdout
    assert program in result.stdout.partition("The error comes from")[2]


def test_a_bare_crash_and_a_scripts_own_error_name_no_program():
    assert "faulthandler" in doctor("explain", "-", "--lang", "en", input="Segmentation fault (core dumped)").stdout
    log = 'vllm.engine is ready\nTraceback (most recent call last):\n  File "a.py", line 1, in <module>\nKeyError: 3'
    assert explain_log(log, "en").failure[0].program is None
