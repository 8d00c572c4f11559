"""LLaMA-Factory and ms-swift: their argument files, and the releases that they accept."""

from pathlib import Path

import pytest

from support.sites import install, isolated_venv

ARGUMENTS = """\
@dataclass
class TrainingArguments:
    '''
    prose: not a field
    '''
    output_dir: str = None
    learning_rate: float = 5e-5
    eval_strategy: str = "no"
    warmup_steps: float = 0
""".replace("'''", '"""')
FACTORY = {
    "llamafactory/extras/__init__.py": "",
    "llamafactory/extras/misc.py": 'def check_dependencies():\n    check_version("peft>=0.18.0,<=0.20.0")\n\n\n'
    'def other():\n    check_version("transformers<1")\n',
    "llamafactory/hparams/model_args.py": "@dataclass\nclass ModelArguments:\n"
    + "".join(
        f"    {key}: str = None\n" for key in ("model_name_or_path", "template", "lora_rank", "overwrite_output_dir")
    ),
}
SWIFT = {
    "swift/__init__.py": "",
    "swift/arguments/base/model.py": "class ModelArguments:\n    model: str = None\n    tuner_type: str = 'lora'\n",
    "swift/trainers/arguments.py": "class Mixin:\n    warmup_ratio: float = 0.\n    lora_rank: int = 8\n",
}
FACTORY_JOB = "model_name_or_path: a/b\ntemplate: default\noutput_dir: o\noverwrite_output_dir: true\nlora_rank: 8\n"
SWIFT_JOB = "model: a/b\ntuner_type: lora\noutput_dir: o\nwarmup_ratio: 0.1\nlearning: 0.1\nENV:\n  A: 1\n"
UNKNOWN, REFUSES, PIN = "framework-argument-unknown", "framework-refuses-library", "dependency-pin-violated"


@pytest.fixture
def env(tmp_path, monkeypatch):
    env = isolated_venv(tmp_path, monkeypatch)
    (env.site / "transformers/training_args.py").write_text(ARGUMENTS)
    (env.site / "transformers/__init__.py").write_text("from .training_args import TrainingArguments\n")
    install(env.site, "llamafactory", "0.9.5", FACTORY, ["gradio", "transformers>=4.38"])
    install(env.site, "ms_swift", "4.6.0", SWIFT)
    return env


def about(env, name, text):
    Path(name).write_text(text)
    findings = env.findings(".")
    Path(name).unlink()
    return {id: found for id, found in findings.items() if name in str(found["evidence"])}


def test_their_own_keys_raise_no_alarm(env):
    assert about(env, "sft.yaml", FACTORY_JOB) == about(env, "sft.yaml", SWIFT_JOB) == {}
    assert about(env, "go.sh", "swift sft --model a/b --output_dir o --warmup_ratio 0.1 --lora-rank 8\n") == {}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("sft.yaml", f"{FACTORY_JOB}lora_rnak: 8\n"),
        ("sft.yaml", f"{SWIFT_JOB}lora_rnak: 8\n"),
        ("go.sh", "CUDA_VISIBLE_DEVICES=0 swift sft --model a/b --output_dir o \\\n  --lora_rnak 8\n"),
        ("go.sh", "llamafactory-cli train --output_dir o --lora_rnak 8\n"),
    ],
)
def test_a_wrong_key_is_an_error(env, name, text):
    [(id, found)] = about(env, name, text).items()
    assert (id, found["severity"], "Did you mean `lora_rank`?" in found["remedy"]) == (UNKNOWN, "error", True)


def test_prose_is_no_field_and_another_programs_file_is_left_alone(env):
    assert [*about(env, "sft.yaml", f"{FACTORY_JOB}prose: 1\n")] == [UNKNOWN]
    assert UNKNOWN not in about(env, "own.yaml", f"{FACTORY_JOB}train_file: a\nmax_len: 8\nnpu: false\n")


def test_an_old_name_of_transformers_is_repaired(env):
    Path("sft.yaml").write_text(f"{FACTORY_JOB}evaluation_strategy: steps\n")
    env.doctor("fix", ".", "--apply")
    assert Path("sft.yaml").read_text() == f"{FACTORY_JOB}eval_strategy: steps\n"


@pytest.mark.parametrize(("peft", "is_refused"), [("0.20.0", False), ("0.22.0", True)])
def test_the_range_that_it_enforces(env, peft, is_refused):
    install(env.site, "peft", peft)
    assert (REFUSES in about(env, "sft.yaml", FACTORY_JOB)) == is_refused
    assert env.severities().get(PIN) == ("warning" if is_refused else None)


def test_the_range_that_it_declares(env):
    install(env.site, "ms_swift", "4.6.0", SWIFT, ["transformers<4.38"])
    assert "ms_swift 4.6.0" in env.findings()[PIN]["evidence"][0]
