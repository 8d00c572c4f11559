"""Scripts from 2023 on today's libraries and the reverse. A rewritten one must run, and mean what it meant."""

import ast
import json
import runpy
import textwrap
from contextlib import suppress

import pytest
import torch
import transformers
import yaml

from glm_doctor.diagnose import diagnose
from glm_doctor.facts import Facts
from glm_doctor_fixes.context import Context
from glm_doctor_fixes.folder import Folder
from glm_doctor_fixes.plan import open_defects, plan_repairs
from support.machines import card, machine
from support.models import lay_out
from support.native import native_model
from support.stand_ins import lay_out_libraries
from support.targets import probe_target
from support.using import bitsandbytes_runs_on_cpu, doctor, doctor_json, found, installed

OF_THIS_MACHINE = {"script-needs-gpu", "torch-cannot-use-gpu"}
START = """\
import torch  # 深度学习
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
"""


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return native_model(tmp_path_factory.mktemp("base"))


@pytest.fixture
def script(tmp_path, monkeypatch, base):
    """`script(text)` writes train.py, in which MODEL is a small Llama."""
    monkeypatch.chdir(tmp_path)

    def write(text, start=START):
        path = tmp_path / "train.py"
        path.write_text(start + textwrap.dedent(text).replace("MODEL", repr(str(base))), encoding="utf-8")
        return path

    return write


def run_after_fix(path, id, *options, left=()):
    """The script's variables. `check` must have reported `id` as an error exactly if the script failed."""
    failed, comments = True, [line.partition("#")[2] for line in path.read_text("utf-8").splitlines() if "#" in line]
    with suppress(Exception):
        failed = runpy.run_path(str(path)) is None
    assert (found(path).get(id) == "error") == failed
    assert doctor("fix", path, "--apply", *options).exit_code == 0
    assert all(comment in path.read_text("utf-8") for comment in comments)
    assert found(path) == dict.fromkeys(left, "warning")
    return runpy.run_path(str(path))


def rewritten(path, *others):
    doctor("fix", *others, path, "--apply")
    return path.read_text("utf-8").removeprefix(START)


@pytest.mark.parametrize(
    "imports",
    [
        "from transformers import AdamW",
        "from transformers import set_seed, AdamW, get_scheduler  # 优化器",
        "from transformers import (\n    set_seed,  # first\n    AdamW,  # 优化器\n    get_scheduler,\n)",
        "from transformers.optimization import get_scheduler, AdamW",
    ],
)
def test_adamw_keeps_its_old_defaults(script, imports):
    path = script(f"{imports}\nplain = AdamW([torch.ones(1)])\ndecayed = AdamW([torch.ones(1)], weight_decay=0.1)\n")
    after = run_after_fix(path, "removed-import")
    assert [(after[name].defaults["eps"], after[name].defaults["weight_decay"]) for name in ("plain", "decayed")] == [
        (1e-6, 0),
        (1e-6, 0.1),
    ]


def test_moved_and_renamed_imports(script):
    path = script("""
        import transformers
        from peft import TaskType, prepare_model_for_int8_training as prepare
        from transformers.deepspeed import is_deepspeed_zero3_enabled
        model = prepare(AutoModelForCausalLM.from_pretrained(MODEL))
        optimizer = transformers.AdamW(model.parameters(), lr=0.5)
    """)
    after = run_after_fix(path, "removed-import")
    assert not after["is_deepspeed_zero3_enabled"]()
    assert not any(parameter.requires_grad for parameter in after["model"].parameters())
    assert after["optimizer"].defaults["eps"] == 1e-6


def test_an_import_with_no_equivalent_is_reported_and_left(script):
    path = script(
        "from transformers import NoSuchName\nfrom transformers import AdamW\nAdamW([], correct_bias=False)\n"
    )
    before = path.read_bytes()
    assert (doctor("fix", path, "--apply", "--unsafe").exit_code, path.read_bytes()) == (1, before)


@pytest.mark.parametrize("strategy", ["evaluation_strategy", "eval_strategy"])
def test_training_arguments_keep_their_meaning(script, monkeypatch, strategy):
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", "")
    path = script(f"""
        args = TrainingArguments(
            "out",
            {strategy}="epoch",  # 每轮评估
            warmup_ratio=0.25, overwrite_output_dir=True,
            group_by_length=True,  # faster
            save_safetensors=True,  # as usual
            logging_dir="my logs",
            no_cuda=True
        )
        import os
        logs = os.environ["TENSORBOARD_LOGGING_DIR"]
    """)
    after = run_after_fix(path, "trainer-api-changed")
    args = vars(after["args"])
    assert (args.get("eval_strategy") or args["evaluation_strategy"]) == "epoch"
    assert args.get("group_by_length") or args["train_sampling_strategy"] == "group_by_length"
    assert (after["args"].get_warmup_steps(100), args.get("logging_dir") or after["logs"]) == (25, "my logs")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "gbk", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "args.json",
            '{\r\n\t"output_dir": "输出",\r\n\t"warmup_ratio": 0.25,\r\n\t"eval_strategy": "epoch",\r\n\t"overwrite_output_dir": true\r\n}',
        ),
        (
            "args.yaml",
            "training_args:  # 参数\n  overwrite_output_dir: true\n  output_dir: 输出\n  warmup_ratio: 0.25\n  evaluation_strategy: epoch  # 每轮\n",
        ),
        (
            "args.yml",
            "training_args: {output_dir: 输出, warmup_ratio: 0.25, evaluation_strategy: epoch, overwrite_output_dir: true}",
        ),
    ],
    ids=["json", "yaml", "flow"],
)
def test_arguments_in_files(tmp_path, monkeypatch, name, text, encoding):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert doctor("fix", name, "--apply").exit_code == 0
    after = (tmp_path / name).read_bytes().decode(encoding)
    settings = json.loads(after) if name.endswith("json") else yaml.safe_load(after)["training_args"]
    args = transformers.TrainingArguments(**settings)
    assert (args.output_dir, args.get_warmup_steps(100)) == ("输出", 25)
    assert (vars(args).get("eval_strategy") or args.evaluation_strategy) == "epoch"
    assert (after.count("#"), "\r\n" in after) == (text.count("#"), "\r\n" in text)


def test_a_frameworks_own_argument_is_not_dropped(tmp_path):
    path = tmp_path / "sft.yaml"
    path.write_text("stage: sft\noutput_dir: out\noverwrite_output_dir: true\n")
    assert doctor("fix", path, "--apply").exit_code == 0
    assert "overwrite_output_dir" in path.read_text()


@pytest.mark.parametrize(
    ("more", "reader", "is_repaired"),
    [
        ("", "TrainingArguments(**settings)", True),
        ("", "print(settings['evaluation_strategy'])", False),
        ("", "def main(evaluation_strategy, **rest): ...", False),
        ("other:\n  <<: *base\n  evaluation_strategy: steps\n", "", False),
        ("saving: ${args.evaluation_strategy}\n", "", False),
    ],
)
def test_a_key_is_not_renamed_under_those_who_read_it(tmp_path, more, reader, is_repaired):
    files = {
        "a.yaml": f"args: &base\n  output_dir: o\n  evaluation_strategy: epoch\n{more}".encode(),
        "a.py": reader.encode(),
    }
    context = Context(lay_out_libraries(tmp_path))
    assert bool(plan_repairs(files, unsafe=True, context=context).changes) == is_repaired


@pytest.mark.parametrize(
    ("rest", "other", "how"),
    [
        ("print(settings['no_cuda'], args.no_cuda)", "", {"safe"}),
        ("replace(args, no_cuda=False)", "", {"by hand"}),
        ("saved = args.to_dict()\nsaved.get('no_cuda')", "", {"by hand"}),
        ("vars(args)['no_cuda']", "", {"by hand"}),
        ("", "def show(args): print(args.no_cuda)", {"unsafe"}),
    ],
)
def test_a_rename_is_whole_or_not_made(tmp_path, rest, other, how):
    text = f"from transformers import *\nargs = TrainingArguments('o', no_cuda=True)\n{rest}\n"
    folder = Folder({"a.py": text.encode(), "b.py": other.encode()}, Context(lay_out_libraries(tmp_path)))
    assert {"by hand" if not d.edits else "safe" if d.safe else "unsafe" for _, d in open_defects(folder)} == how


def test_an_old_trainer_subclass_keeps_the_scale_of_its_loss(script):
    path = script("""
        class Mine(Trainer):
            def compute_loss(self, model, inputs, return_outputs=False):
                \"\"\"Only the loss.\"\"\"
                return model(**inputs).loss  # a mean

            def training_step(self, model, inputs):
                return super().training_step(model, inputs)

            def log(self, logs):
                super().log(logs)

        args = TrainingArguments("out", max_steps=2, learning_rate=0, gradient_accumulation_steps=4, per_device_train_batch_size=1, report_to=[])
        model, rows = AutoModelForCausalLM.from_pretrained(MODEL), torch.tensor([[5, 6, 7, n] for n in range(8)])
        trainer = Mine(model, args, train_dataset=[{"input_ids": row, "labels": row} for row in rows.tolist()], tokenizer=None)
        losses = trainer.train().training_loss, model(rows, labels=rows).loss.item()
    """)
    # These releases divide only the loss that they log, so a warning must stay.
    left = ["trainer-api-changed"] if installed("transformers", ">=4.46,<4.48") else []
    logged, mean = run_after_fix(path, "trainer-api-changed", left=left)["losses"]
    assert logged == pytest.approx(mean, rel=1e-4)


@pytest.mark.skipif(installed("transformers", "<4.46"), reason="it calls the step as it was written")
def test_an_old_training_step_keeps_the_scale_of_its_gradient(script):
    path = script("""
        class Mine(Trainer):
            def training_step(self, model, inputs):
                loss = self.compute_loss(model, self._prepare_inputs(inputs))
                self.accelerator.backward(loss)
                return loss.detach() / self.args.gradient_accumulation_steps

        args = TrainingArguments("out", max_steps=1, learning_rate=0, logging_steps=1, gradient_accumulation_steps=4, per_device_train_batch_size=1, report_to=[])
        model, rows = AutoModelForCausalLM.from_pretrained(MODEL), torch.tensor([[5, 6, 7, n] for n in range(4)])
        trainer = Mine(model, args, train_dataset=[{"input_ids": row, "labels": row} for row in rows.tolist()])
        trainer.train()
        model(rows, labels=rows).loss.backward()
        norms = trainer.state.log_history[0]["grad_norm"], torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9).item()
    """)
    accumulated, whole = run_after_fix(path, "trainer-api-changed")["norms"]
    assert accumulated == pytest.approx(whole, rel=1e-4)


@pytest.mark.skipif(not bitsandbytes_runs_on_cpu(), reason="needs bitsandbytes for CPUs")
@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ('load_in_4bit=True,  # 量化\n    bnb_4bit_quant_type="nf4"', "nf4"),
        ('load_in_8bit=False, load_in_4bit=BITS == 4, device_map="cpu"', "fp4"),
        ("load_in_4bit=BITS == 8", None),
        ("load_in_8bit=False, use_auth_token=False", None),
        ("load_in_4bit=True, quantization_config=CONFIG", "nf4"),
    ],
)
def test_bitsandbytes_switches_become_a_config(script, options, kind):
    path = script(
        "import transformers as tf\nBITS = 4\n"
        + f'CONFIG = tf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")\nmodel = AutoModelForCausalLM.from_pretrained(\n    MODEL,\n    {options}\n)\n'
    )
    weight = run_after_fix(path, "load-in-kbit-kwarg")["model"].model.layers[0].mlp.up_proj.weight
    assert getattr(weight, "quant_type", None) == kind


@pytest.mark.parametrize(
    "use", [").half()", ").half().eval()", ")\nmodel = model.half()", ")\nmodel.eval()\nmodel.to(torch.float16)"]
)
def test_a_cast_of_a_quantized_model_moves_into_the_load(script, use):
    path = script(
        f"from transformers import BitsAndBytesConfig\nconfig = BitsAndBytesConfig(load_in_4bit=True)\nmodel = AutoModelForCausalLM.from_pretrained(MODEL, quantization_config=config{use}\n"
    )
    assert "quantized-model-moved" in found(path)
    if bitsandbytes_runs_on_cpu():
        with pytest.raises(ValueError, match=r"not supported|cannot cast"):
            runpy.run_path(str(path))
    assert "torch_dtype=torch.float16" in rewritten(path)
    assert found(path).keys() <= OF_THIS_MACHINE
    if bitsandbytes_runs_on_cpu():
        assert runpy.run_path(str(path))["model"].dtype == torch.float16


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("move", ["cuda()", "to('cuda:1')", "half()", "float()", "bfloat16()", "to(torch.bfloat16)"])
def test_a_move_is_reported_only_if_the_library_refuses_it(script, monkeypatch, bits, move):
    model = transformers.PreTrainedModel(transformers.PretrainedConfig())  # marked as a load marks it
    monkeypatch.setattr(transformers.PreTrainedModel, "device", "cuda")  # which an error message names
    model.is_quantized, model.quantization_method = True, "bitsandbytes"
    model.is_loaded_in_4bit, model.is_loaded_in_8bit = bits == 4, bits == 8
    is_refused = True
    with suppress(ValueError):
        eval(f"model.{move}")
        is_refused = False
    config = f"BitsAndBytesConfig(load_in_{bits}bit=True)"
    path = script(f"AutoModelForCausalLM.from_pretrained(MODEL, quantization_config={config}).{move}\n")
    assert ("quantized-model-moved" in found(path)) == is_refused
    after = rewritten(path)
    assert (move in after, "device_map={\"\": 'cuda:1'}" in after) == (not is_refused, is_refused and "1'" in move)


def test_the_override_that_saves_an_empty_adapter(script, tmp_path):
    path = script("""
        from peft import get_peft_model_state_dict
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), LoraConfig(r=2, lora_alpha=2, lora_dropout=0.0))
        old_state_dict = model.state_dict
        model.state_dict = (
            lambda self, *_, **__: get_peft_model_state_dict(self, old_state_dict())
        ).__get__(model, type(model))
        model.save_pretrained("adapter")  # 保存
    """)
    runpy.run_path(str(path))
    bites = "adapter-weights-empty" in found(tmp_path / "adapter")
    assert found(path) == {"adapter-weights-empty": "error" if bites else "info"}
    assert "old_state_dict" not in rewritten(path, *([] if bites else ["--unsafe"]))
    runpy.run_path(str(path))
    assert doctor_json("check", tmp_path / "adapter")["facts"]["targets"][0]["weights"]["tensors"] == 8


def test_lora_is_aimed_at_the_models_own_layers(script):
    path = script("""
        targets = ["query_key_value", "dense_4h_to_h"]  # ChatGLM 的层
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), LoraConfig(r=2, lora_alpha=2, lora_dropout=0.0, target_modules=targets))
    """)
    assert run_after_fix(path, "target-modules-not-found", "--unsafe")["targets"] == [
        "q_proj",
        "k_proj",
        "v_proj",
        "down_proj",
    ]


@pytest.mark.parametrize(
    ("name", "targets", "severity", "after"),
    [
        ("THUDM/chatglm3-6b", '["q_proj", "v_proj"]', "error", '["query_key_value"]'),
        ("baichuan-inc/Baichuan2-7B-Chat", '["q_proj", "o_proj"]', "warning", '["W_pack", "o_proj"]'),
        ("baichuan-inc/Baichuan2-7B-Chat", None, "error", '["W_pack"]'),
        ("zai-org/GLM-4-9B-0414", None, "error", '["q_proj", "v_proj"]'),
        ("THUDM/chatglm3-6b", '["q_proj", "query_key_value"]', None, '["q_proj", "query_key_value"]'),
        ("someone/chatglm3-like", '["q_proj"]', None, '["q_proj"]'),
    ],
)
def test_lora_targets_of_a_published_model(script, name, targets, severity, after):
    path = script(
        f"AutoModelForCausalLM.from_pretrained({name!r})\nLoraConfig({f'target_modules={targets}' if targets else ''})\n"
    )
    assert found(path).get("target-modules-not-found") == severity
    assert path.read_text("utf-8").removeprefix(START) == rewritten(path)
    assert f"target_modules={after}" in rewritten(path, "--unsafe")


def test_an_automatic_map_under_a_launcher(script, tmp_path, monkeypatch):
    path = script('model = AutoModelForCausalLM.from_pretrained(MODEL, device_map="auto")\nTrainer(model).train()\n')
    assert found(path) == {}
    (tmp_path / "run.sh").write_text("torchrun --nproc_per_node=1 train.py\n")
    assert found(path) == {}
    (tmp_path / "run.sh").write_text("torchrun --nproc_per_node 2 \\\n  train.py --lr 1e-4\n")
    assert found(path) == {"device-map-under-distributed": "error"}
    [argument] = (node for node in ast.walk(ast.parse(rewritten(path, "--unsafe"))) if isinstance(node, ast.keyword))
    code = f"import os; device_map = {ast.unparse(argument.value)}"
    for environment, expected in (
        ({}, "auto"),
        ({"LOCAL_RANK": "0"}, "auto"),
        ({"LOCAL_RANK": "1", "WORLD_SIZE": "2"}, {"": 1}),
    ):
        monkeypatch.setattr("os.environ", environment)
        exec(code, names := {})
        assert names["device_map"] == expected


@pytest.mark.parametrize(
    ("line", "id"),
    [
        ("model.chat(tokenizer, 'hi')", "model-chat-method-missing"),
        ("tokenizer.build_prompt('hi')", "script-model-generation-mismatch"),
        ("model.lm_head.float()", "script-model-generation-mismatch"),
        ("model.transformer.prefix_encoder.float()", "prefix-encoder-missing"),
        ("ids.index(130004)", "special-token-not-in-list"),
        ("device_map[f'transformer.encoder.layers.{n}'] = 0", "device-map-wrong-module-names"),
        ("tokenizer.padding_side = 'right'", "tokenizer-right-padding-assert"),
        ("from transformers import AutoModel; AutoModel.from_pretrained(path)", "auto-map-entry-missing"),
        ("AutoModelForCausalLM.from_pretrained('/no/such/model')", "model-path-or-hub-unreachable"),
        ("PeftModel.from_pretrained(model, '.')", "adapter-config-missing"),
        ("model.stream_generate(tokenizer.build_chat_input('hi')); bot.chat(); ids.index(7)", None),
        ("device_map[f'transformer.layers.{n}'] = 0; tokenizer.padding_side = 'left'", None),
        ("model.save_pretrained('./a/b'); AutoModelForCausalLM.from_pretrained('./a/b')", None),
    ],
)
def test_a_script_against_the_model_named_beside_it(script, model_folder, line, id):
    path = script(f"model = AutoModelForCausalLM.from_pretrained(path)\n{line}\n")
    assert [*found("--ignore", "remote-code-not-trusted", model_folder("glm2"), path)] == [id] * bool(id)


@pytest.mark.parametrize(
    "text",
    [
        "try:\n    from transformers import AdamW\nexcept ImportError:\n    from torch.optim import AdamW",
        "if transformers_version < '4.41':\n    TrainingArguments('out', evaluation_strategy='no')\nelse:\n    TrainingArguments('out', eval_strategy='no')",
        "try:\n    TrainingArguments('out', eval_strategy='no')\nexcept TypeError:\n    TrainingArguments('out', evaluation_strategy='no')",
        "IS_NEW = parse(transformers.__version__) >= parse('4.41')\ndef make():\n    if IS_NEW:\n        return TrainingArguments('out', eval_strategy='no')\n    return TrainingArguments('out', evaluation_strategy='no')",
        "def make(TrainingArguments):\n    return TrainingArguments(evaluation_strategy='no', eval_strategy='no')\nclass Trainer: ...\nTrainer(tokenizer=1, processing_class=2)",
        "from mine import TrainingArguments as Own, Fast\nOwn(evaluation_strategy='no')\nFast.from_pretrained(p, load_in_4bit=True)",
        "class Own(Trainer):\n    def __init__(self, tokenizer, **options):\n        self.tokenizer = tokenizer\n    def compute_loss(self, model, inputs, **options): ...\nOwn(tokenizer=1)",
        "AutoModelForCausalLM.from_pretrained(p).quantize(4).half().cuda()",
        "model = AutoModelForCausalLM.from_pretrained(p, quantization_config=chosen)\nmodel.half()",
        "model = AutoModelForCausalLM.from_pretrained(p, quantization_config=BitsAndBytesConfig(load_in_8bit=True))\nmodel.lm_head.float()\nmodel(x).float()\nmodel = AutoModelForCausalLM.from_pretrained(p)\nmodel.half()",
        "device_map = 'auto'\nif WORLD_SIZE > 1:\n    device_map = {'': local_rank}\nTrainer(AutoModelForCausalLM.from_pretrained(p, device_map=device_map))",
        "from peft import get_peft_model_state_dict\nstate_dict = get_peft_model_state_dict(model)",
    ],
)
def test_near_misses(script, text):
    assert found(script(text + "\n")).keys() <= OF_THIS_MACHINE


def test_a_move_to_a_gpu_that_is_not_there(script):
    def ids(environment, text):
        return {
            finding.id for finding in diagnose(Facts(environment, (probe_target(str(script(text))),)), "en").findings
        }

    assert "script-needs-gpu" in ids(machine(), "model.half().cuda()")
    assert "script-needs-gpu" not in ids(machine(nvidia=card()), "model.half().cuda()")
    assert "script-needs-gpu" not in ids(machine(), "if use_gpu:\n    model.cuda()\nmodel.to('cpu')")


@pytest.mark.parametrize(
    ("second", "ids"),
    [
        ("student = AutoModelForCausalLM.from_pretrained(sys.argv[1])", {}),
        (
            "model.save_pretrained(out)\nAutoModelForCausalLM.from_pretrained(out)",
            {"target-modules-not-found": "error"},
        ),
    ],
)
def test_targets_may_be_meant_for_a_second_model(script, second, ids):
    path = script(
        f"model = AutoModelForCausalLM.from_pretrained(MODEL)\n{second}\nLoraConfig(target_modules=['W_pack'])\n"
    )
    assert found(path) == ids


def test_one_scripts_model_is_not_taken_for_anothers(script, tmp_path):
    script("AutoModelForCausalLM.from_pretrained(MODEL)").rename("first.py")
    script("AutoModelForCausalLM.from_pretrained(sys.argv[1])\nLoraConfig(target_modules=['W_pack'])")
    assert found(tmp_path) == {}


def test_a_fraction_of_warm_up_on_any_release(script, tmp_path):
    path = script('args = TrainingArguments("out", warmup_steps=0.25)')
    (tmp_path / "args.json").write_text('{"output_dir": "out", "warmup_steps": 0.25}')
    assert doctor("fix", path, "args.json", "--apply").exit_code == 0
    from_file = transformers.TrainingArguments(**json.loads((tmp_path / "args.json").read_text()))
    assert [args.get_warmup_steps(100) for args in (runpy.run_path(str(path))["args"], from_file)] == [25, 25]
    assert found(script('TrainingArguments("out", warmup_steps=25)')) == {}


def test_a_warm_up_over_the_whole_run_does_not_become_one_step(script):
    text = 'parser.add_argument("--share", default=1.0)\nTrainingArguments("out", warmup_ratio=options.share)'
    assert rewritten(script(text)) == text


@pytest.mark.parametrize(
    ("making", "is_reported"),
    [
        ('args = TrainingArguments("out")', True),
        (
            "parser = HfArgumentParser((Data, TrainingArguments))\ndata, args = parser.parse_args_into_dataclasses()",
            True,
        ),
        ("args, data = HfArgumentParser((Data, TrainingArguments)).parse_args_into_dataclasses()", False),
        ('args = parser.parse_args()\nif args.train:\n    args = TrainingArguments("out")', False),
    ],
)
def test_a_removed_argument_that_is_read_back(script, making, is_reported):
    absent = "no_cuda" if hasattr(transformers.TrainingArguments, "use_cpu") else "use_cpu"
    absent = "evaluation_strategy" if hasattr(transformers.TrainingArguments, absent) else absent
    if hasattr(transformers.TrainingArguments, absent):
        pytest.skip("this release has the old names and the new")
    assert ("trainer-api-changed" in found(script(f"{making}\nprint(args.{absent})"))) == is_reported


def test_a_common_library_that_is_not_installed(script, tmp_path):
    path = script("import rouge_chinese, my_helpers")
    assert found(path) == found(tmp_path) == {"library-missing": "warning"}
    (tmp_path / "rouge_chinese.py").touch()
    assert found(path) == found(tmp_path) == {}


def test_a_padding_chatglm2_script_gets_neither_a_pad_token_nor_llamas_targets(script, tmp_path):
    model = lay_out("glm2", tmp_path / "glm2")
    text = 'tokenizer(texts, padding=True)\nLoraConfig(target_modules=["query_key_value"])'
    assert rewritten(script(text), model) == text
    advice = doctor(
        "explain", "-", input="AttributeError: can't set attribute 'pad_token'\ntokenization_chatglm"
    ).output
    assert "tokenizer-special-token-no-setter" in advice
