"""`verify` on a small GLM that has learnt our English text, a chat and a toy task."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
import transformers
from click.testing import CliRunner

import glm_doctor
from glm_doctor.checkpoints import repaired
from glm_doctor.cli import main
from glm_doctor.verification.chat import Chat, conversation
from glm_doctor.verification.exam import Exam
from glm_doctor_quant.checkpoint import measuring
from support.checkpoints import native_model
from support.models import NAMES, edit, edit_json, lay_out, snapshot
from support.using import add_lora, installed, load, load_tokenizer

TEMPLATE = (
    "{% for m in messages %}<|{{ m['role'] }}|>{{ m['content'] }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
END_OF_TEXT, USER = 123, 124
PAIRS = [("the fox", "my box"), ("the dog", "five jugs")]
QKV, UP, DOWN = "query_key_value.weight", "dense_h_to_4h.weight", "dense_4h_to_h.weight"
needs_templates = pytest.mark.skipif(not installed("transformers", ">=4.34"), reason="no chat templates")


def verify(model, **options):
    return glm_doctor.verify(model, trust_remote_code=True, language="en", **options)


def faults(report):
    return {found.id: " ".join(found.evidence) for found in report.findings if found.severity != "info"}


def train(model, samples, steps, rate):
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], rate)
    for _ in range(steps):
        for ids in (torch.tensor([sample.ids], device=model.device) for sample in samples):
            torch.nn.functional.cross_entropy(model(input_ids=ids).logits[0, :-1], ids[0, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.cpu()


@pytest.fixture(scope="module")
def home(tmp_path_factory, model_folder):
    home = tmp_path_factory.mktemp("verify")
    base = Path(shutil.copytree(model_folder("glm4"), home / "toy_base"))
    edit_json(base / "tokenizer_config.json", chat_template=TEMPLATE, eos_token="<|endoftext|>")
    edit_json(base / "generation_config.json", eos_token_id=[END_OF_TEXT, USER])
    chat = Chat(load_tokenizer(base), {"model_type": "llama"})
    general = Exam(chat, [], 128, 512).samples
    torch.save(train(load(model_folder("glm4")), general, 100, 1e-2).state_dict(), base / "pytorch_model.bin")
    (home / "data.jsonl").write_text("\n".join(json.dumps({"prompt": one, "response": other}) for one, other in PAIRS))
    task = [chat.sample(conversation(*pair)) for pair in PAIRS]
    for name, samples, steps, rate in [
        ("good", task + general, 60, 5e-3),
        ("idle", task, 1, 1e-5),
        ("harsh", task, 40, 3e-2),
    ]:
        torch.manual_seed(0)
        train(add_lora(load(base), init_lora_weights=True), samples, steps, rate).save_pretrained(home / name)
    return home


@pytest.fixture
def base(home):
    return home / "toy_base"


@pytest.fixture
def changed(base, tmp_path):
    """A copy of the model, after `change(weights)`. The names lack their common start."""

    def make(change=lambda weights: None, source=base):
        folder = Path(shutil.copytree(source, Path(tempfile.mkdtemp(dir=tmp_path), "model")))
        weights = {
            name.removeprefix("transformer."): values for name, values in torch.load(base / "pytorch_model.bin").items()
        }
        change(weights)
        torch.save({f"transformer.{name}": values for name, values in weights.items()}, folder / "pytorch_model.bin")
        return folder

    return make


@pytest.mark.parametrize("name", [*NAMES, "llama", "gpt2", "qwen2_moe", "glm4_moe"])
def test_the_streamed_model_gives_the_losses_of_the_loaded_one(model_folder, tmp_path, name):
    if name in NAMES:
        folder, model = lay_out(name, tmp_path / "unrepaired"), load(model_folder(name))
    elif name in transformers.CONFIG_MAPPING:
        experts = {"n_routed_experts": 4, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
        native_model(name, folder := tmp_path / "native", **experts if "moe" in name else {})
        model = transformers.AutoModelForCausalLM.from_pretrained(folder).eval()
    else:
        pytest.skip("a later model")
    marks = measuring.marks_round_a_text(load_tokenizer(model_folder(name)))[1] if name == "glm1" else []
    samples = [[5, 9, *marks, 17, 33, 8, 40, 11], [7, *marks, 20, 21]]
    with measuring.Sandbox(True, repaired) as sandbox:
        (outputs,) = measuring.run_models([sandbox.model(measuring.read_version(folder))], samples, lambda *_: None)
    for index, ids in enumerate(torch.tensor(sample, device=model.device) for sample in samples):
        losses = torch.nn.functional.cross_entropy(model(input_ids=ids[None]).logits[0, :-1], ids[1:], reduction="none")
        assert outputs.losses[index] == pytest.approx(losses.tolist(), abs=2e-3)


def test_a_healthy_model_passes_and_nothing_is_written(base):
    cache = Path(transformers.dynamic_module_utils.HF_MODULES_CACHE)
    before = snapshot(base), snapshot(cache)
    report = verify(base)
    assert report.findings == []
    assert {"weights-not-finite", "weights-zeroed", "model-predicts-poorly"} <= {*report.passed}
    assert (snapshot(base), snapshot(cache)) == before


def test_random_weights_are_reported_and_a_toy_that_knows_no_language_is_not(changed):
    untrained = changed(lambda weights: weights["output_layer.weight"].mul_(1e-3))
    assert [*faults(verify(untrained))] == ["model-predicts-poorly"]
    toy = verify(changed(lambda weights: weights["output_layer.weight"].neg_()))
    assert faults(toy) == {} and "model-predicts-poorly" in toy.skipped


@pytest.mark.parametrize(
    ("change", "id", "place"),
    [
        (lambda w: w[f"layers.1.{UP}"][7, 3].fill_(torch.nan), "weights-not-finite", f"layers.1.{UP}, rows 7 to 7"),
        (lambda w: w["embedding.word_embeddings.weight"][100, 0].fill_(torch.inf), "weights-not-finite", "rows 100"),
        (lambda w: w[f"layers.0.{QKV}"].view(-1)[80:1500].zero_(), "weights-zeroed", f"layers.0.{QKV}, rows 2 to 46"),
        (lambda w: w[f"layers.1.{DOWN}"].zero_(), "weights-zeroed", f"layers.1.{DOWN}"),
        (lambda w: w[f"layers.1.{UP}"].mul_(1e5), "activations-overflow-fp16", "layers.1.dense_h_to_4h"),
        (lambda w: w[f"layers.0.{UP}"].mul_(1e38), "non-finite-loss-or-logits", "layers.0"),
        (lambda w: w.pop(f"layers.1.{DOWN}"), "weights-missing", f"layers.1.{DOWN}"),
    ],
)
def test_a_fault_is_placed_with_no_original(changed, change, id, place):
    assert place in faults(verify(changed(change)))[id]


def test_rows_of_padding_are_no_damage(changed):
    assert faults(verify(changed(lambda weights: weights["output_layer.weight"][126:].zero_()))) == {}


def test_an_overflow_is_an_error_only_in_fp16(changed):
    folder = changed(lambda weights: weights[f"layers.1.{UP}"].mul_(1e5))
    assert [found.id for found in verify(folder, dtype="float16").errors] == ["activations-overflow-fp16"]
    assert verify(folder, dtype="bfloat16").errors == []


@needs_templates
def test_the_token_that_ends_a_turn_must_be_a_stop_id(changed):
    edit_json((folder := changed()) / "generation_config.json", eos_token_id=END_OF_TEXT)
    assert f"<|user|> (id {USER})" in faults(verify(folder))["runaway-or-garbage-output"]


@pytest.mark.parametrize("kind", ["float16", "bfloat16", 8, 4])
def test_a_right_copy_is_not_flagged(base, changed, tmp_path, kind):
    if isinstance(kind, int):
        folder = glm_doctor.quantize(base, tmp_path / "quantized", bits=kind).out
    else:
        folder = changed(lambda w: w.update({name: values.to(getattr(torch, kind)) for name, values in w.items()}))
    report = verify(folder, against=base)
    assert report.findings == []
    assert report.measurements["against"]["first_layer"] is None


@pytest.mark.parametrize(
    ("change", "words", "layer"),
    [
        (lambda w: w[f"layers.1.{DOWN}"].mul_(0.9), f"layers.1.{DOWN} is 0.9 times", 1),
        (lambda w: w[f"layers.1.{UP}"].copy_(w[f"layers.0.{UP}"]), f"layers.1.{UP} keeps only", 1),
        (lambda w: w["layers.0.query_key_value.bias"].zero_(), "layers.0.query_key_value.bias is", 0),
        (lambda w: w[f"layers.1.{QKV}"][5].add_(0.3), f"layers.1.{QKV} is off by", 1),
        (lambda w: w["output_layer.weight"].copy_(w["embedding.word_embeddings.weight"]), "output_layer", None),
    ],
)
def test_a_changed_tensor_is_named_with_its_layer(base, changed, change, words, layer):
    report = verify(changed(change), against=base)
    assert words in faults(report)["weights-differ-from-original"]
    assert "outputs-differ-from-original" in faults(report)
    assert report.measurements["against"]["first_layer"] == layer


def test_a_model_with_no_tokenizer_few_positions_and_a_head_that_was_tied(tmp_path):
    native_model("gpt2", tied := tmp_path / "tied", n_positions=32)
    untied = Path(shutil.copytree(tied, tmp_path / "untied"))
    edit_json(untied / "config.json", tie_word_embeddings=False)
    assert "lm_head.weight" in faults(verify(untied))["weights-missing"]
    transformers.AutoModelForCausalLM.from_pretrained(untied).save_pretrained(tmp_path / "random_head")
    assert "lm_head.weight" in faults(verify(tmp_path / "random_head", against=tied))["weights-differ-from-original"]


def test_a_fault_shows_under_int4(base, changed, tmp_path):
    source = changed(lambda weights: weights[f"layers.1.{UP}"].mul_(0.85))
    report = verify(glm_doctor.quantize(source, tmp_path / "int4").out, against=base)
    assert f"layers.1.{UP}" in faults(report)["weights-differ-from-original"]


def test_changed_code_and_a_changed_tokenizer(base, changed):
    edit((folder := changed()) / "modeling_chatglm.py", ".relu()", ".abs()")
    assert [*faults(verify(folder, against=base))] == ["outputs-differ-from-original"]
    edit(
        (folder := changed()) / "tokenization_chatglm.py",
        "def _tokenize(self, text):",
        "def _tokenize(self, text):\n        text = text.lower()",
    )
    assert "in a text" in faults(verify(folder, against=base))["tokenizer-behaves-differently"]


@pytest.mark.parametrize(
    ("adapter", "verdict", "ids"),
    [
        ("good", "learnt", []),
        ("idle", "unchanged", ["adapter-hardly-changes-model"]),
        ("harsh", "damaged", ["fine-tune-damaged-model"]),
    ],
)
def test_what_an_adapter_did(home, base, adapter, verdict, ids):
    report = verify(base, adapter=home / adapter, data=home / "data.jsonl")
    assert report.measurements["tuning"]["verdict"] == verdict
    assert [*faults(report)] == ids
    assert [*faults(verify(base, adapter=home / adapter))] == ids


def test_a_merge_must_hold_its_adapter_once(home, base, tmp_path):
    adapter = home / "good"
    once = glm_doctor.merge(base, adapter, tmp_path / "once").out
    twice = glm_doctor.merge(once, adapter, tmp_path / "twice").out
    assert faults(verify(once, against=base, adapter=adapter)) == {}
    assert faults(verify(glm_doctor.quantize(once, tmp_path / "int8", bits=8).out, against=base, adapter=adapter)) == {}
    assert "2.00 times" in faults(verify(twice, against=base, adapter=adapter))["adapter-merged-wrongly"]
    assert "0.00 times" in faults(verify(base, against=base, adapter=adapter))["adapter-merged-wrongly"]
    unknown = verify(once, against=base)
    assert faults(unknown) == {} and "outputs-differ-from-original" in unknown.skipped
    edit(once / "modeling_chatglm.py", ".relu()", ".abs()")
    assert "outputs-differ-from-original" in faults(verify(once, against=base))


@needs_templates
def test_samples_are_counted_and_one_is_shown(base, tmp_path):
    records = [
        {"messages": conversation("the fox", "my box", "dog", "jugs")},
        {"instruction": "the fox", "input": "", "output": " "},
        {"prompt": "fox", "response": "the lazy dog " * 20},
        {"input_ids": [5, 6, 7, USER], "labels": [-100, 6, 7, -100]},
        {"input_ids": [5, 5000]},
    ]
    (tmp_path / "data.json").write_text(json.dumps(records))
    report = verify(base, data=tmp_path / "data.json", length=40)
    found = faults(report)
    assert found["samples-empty"].endswith("number 2") and found["samples-cut-off"].endswith("number 3")
    assert "number 3, 4" in found["samples-lack-end-token"]
    assert found["token-id-out-of-range"].endswith("number 5")
    parts = report.measurements["data"]["sample"]
    assert [part["text"] for part in parts if part["trained"]] == ["my box<|user|>", "jugs<|user|>"]


def test_the_command(base, changed):
    def run(*arguments):
        return CliRunner().invoke(main, ["verify", *map(str, arguments)])

    def verdict(result):
        """Before click 8.2, the lines of progress are mixed in."""
        return next(line for line in result.stdout.splitlines() if not line.endswith("%"))

    broken = changed(lambda weights: weights[f"layers.1.{UP}"].fill_(torch.nan))
    result = run(broken, "--trust-remote-code", "--format", "json")
    assert result.exit_code == 1
    assert json.loads(result.stdout, parse_constant=pytest.fail)["findings"][0]["id"] == "weights-not-finite"
    result = run(base, "--against", base, "--trust-remote-code", "--lang", "zh")
    assert result.exit_code == 0 and "与原模型相比" in result.output.encode("gbk").decode("gbk")
    assert verdict(result).startswith(("没有发现问题", "没有发现错误"))
    assert verdict(run(broken, "--trust-remote-code", "--lang", "en")).startswith("The cause: ")
    edit((odd := changed()) / "modeling_chatglm.py", ".relu()", ".rule()")
    for words, *arguments in [
        ("--trust-remote-code", base),
        ("is not a folder", base / "absent"),
        ("verify BASE --adapter", base.parent / "good"),
        ("not JSON", base, "--trust-remote-code", "--data", base / "maths.py"),
        ("cannot run", odd, "--trust-remote-code"),
    ]:
        result = run(*arguments)
        assert result.exit_code == 2 and words in result.output
