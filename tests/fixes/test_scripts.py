import pytest

from glm_doctor_fixes.context import Context
from glm_doctor_fixes.folder import Folder
from glm_doctor_fixes.plan import open_defects, plan_repairs
from glm_doctor_fixes.repairs.scripts import autocast
from glm_doctor_fixes.repairs.scripts.edits import Rewrite
from glm_doctor_quant.common.text import DoctorError
from support.scripts import AUTOCAST_TRAINER
from support.stand_ins import lay_out_libraries
from support.using import doctor, doctor_json

REPAIRED = AUTOCAST_TRAINER.replace("dtype=", "cache_enabled=False, dtype=")


def repaired(data, unsafe=False):
    [change] = plan_repairs({"script.py": data}, unsafe=unsafe).changes
    return change.after


@pytest.mark.parametrize(("header", "encoding"), [("", "utf-8"), ("", "utf-8-sig"), ("# coding: gbk\n", "gbk")])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_comments_line_ends_and_encoding_are_kept(header, encoding, newline):
    before, after = ((header + text).replace("\n", newline).encode(encoding) for text in (AUTOCAST_TRAINER, REPAIRED))
    assert repaired(before) == after


@pytest.mark.parametrize(
    ("call", "after"),
    [
        ("autocast()", "autocast(cache_enabled=False)"),
        ("autocast('名字',)", "autocast('名字', cache_enabled=False,)"),
        ("autocast('cuda', dtype=half)", "autocast('cuda', cache_enabled=False, dtype=half)"),
        ("autocast('cuda', cache_enabled=True)", "autocast('cuda', cache_enabled=False)"),
    ],
)
def test_a_block_with_more_than_the_training_keeps_its_shape(call, after):
    script = "with {}:\n    t = MyTrainer()\n    t.train()\n".format
    assert repaired(script(call).encode()) == script(after).encode()


def test_a_map_from_the_command_line_still_counts():
    script = """\
parser.add_argument("--device-map", default="auto")
def build():
    return Auto.from_pretrained(path, device_map=args.device_map)
Peft.from_pretrained(build(), adapter).merge_and_unload().save_pretrained(out)
"""
    kept = '={"": "cpu"} if args.device_map == "auto" else args.device_map'
    assert not plan_repairs({"script.py": script.encode()}).changes
    assert repaired(script.encode(), unsafe=True) == script.replace("=args.device_map", kept).encode()


def test_a_merge_that_goes_on_to_generate_is_told_the_edit(tmp_path):
    script = tmp_path / "serve.py"
    text = "m = Auto.from_pretrained(p, device_map='auto')\nPeft.from_pretrained(m, a).merge_and_unload().generate(x)\n"
    script.write_text(text)
    [finding] = doctor_json("fix", script, "--apply", "--unsafe")["findings"]
    assert ("a script of its own" in finding["remedy"], script.read_text()) == (True, text)


@pytest.mark.parametrize("text", ["f(a=1, a=2)\n", "return 1\n", "import os\nfrom __future__ import annotations\n"])
def test_a_script_that_parses_and_does_not_compile_is_unreadable(tmp_path, text):
    script = tmp_path / "train.py"
    script.write_text(text + AUTOCAST_TRAINER, encoding="utf-8")
    before = script.read_bytes()
    result = doctor("fix", script, "--apply")
    assert ("train.py" in result.output, "would break" in result.output, script.read_bytes()) == (True, False, before)


def test_a_result_that_does_not_compile_is_refused(monkeypatch):
    monkeypatch.setattr(
        autocast, "_without_cache", lambda script, call: Rewrite.of(script.replace(call, "f(a=1, a=2)"))
    )
    with pytest.raises(DoctorError, match="would break it"):
        plan_repairs({"twice.py": AUTOCAST_TRAINER.encode()})


@pytest.mark.parametrize(
    ("start", "block", "is_found"),
    [
        ("from mine import autocast", "autocast()", False),
        ("def autocast(): ...", "autocast()", False),
        ("", "accelerator.autocast()", True),
        ("import torch", "torch.autocast('cuda', cache_enabled=args.cache)", True),
        ("import torch\n@torch.cuda.amp.autocast()\ndef forward(): ...", "torch.autocast('cuda')", True),
    ],
)
def test_an_autocast_that_a_keyword_would_not_repair_is_left(start, block, is_found):
    text = f"{start}\nwith {block}:\n    for x in data:\n        forward().backward(); optimizer.step()\n"
    files = {"script.py": text.encode()}
    assert (bool(open_defects(Folder(files))), plan_repairs(files, unsafe=True).changes) == (is_found, ())


@pytest.mark.parametrize(
    "script",
    [
        "@autocast({})\ndef main():\n    for x in data:\n        model(x).backward()\n        optimizer.step()\n",
        "def one(x):\n    model(x).backward()\n    optimizer.step()\ndef loop():\n    while True: one(x)\nwith autocast({}):\n    loop()\n",
    ],
)
def test_autocast_is_followed_into_the_scripts_own_functions(script):
    assert repaired(script.format("").encode()) == script.format("cache_enabled=False").encode()


@pytest.mark.parametrize(
    ("rest", "how"),
    [
        ("model.half().save_pretrained(out)", "safe"),
        ("def keep(m):\n    m.quantize(4).save_pretrained(out)\nif __name__ == '__main__':\n    keep(model)", "safe"),
        ("model.save_pretrained(out)\nevaluate(model=model.eval())", "unsafe"),
        ("model.save_pretrained(out)\nkept['model'] = model", "unsafe"),
        ("if out:\n    model.save_pretrained(out)", "unsafe"),
        ("if type(tokenizer).__name__ == 'A':\n    model.save_pretrained(out)", "unsafe"),
        ("tokenizer.save_pretrained(out)", "unsafe"),
        ("model.save_pretrained(out)\nprint(model(ids.cuda()))", "by hand"),
        ("model.save_pretrained(out)\ndef ask(m):\n    return m.chat(q)\nask(model)", "by hand"),
        ("model.save_pretrained(out)\nTrainer(model).train()", "by hand"),
    ],
)
def test_a_merge_moves_to_the_cpu_by_default_only_if_its_result_is_just_saved(rest, how):
    script = f"model = Peft.from_pretrained(Auto.from_pretrained(p, device_map='auto'), a).merge_and_unload()\n{rest}\n"
    [(_, defect)] = open_defects(Folder({"script.py": script.encode()}))
    assert ("by hand" if not defect.edits else "safe" if defect.safe else "unsafe") == how


def test_a_merge_into_a_quantized_base_is_reported(tmp_path):
    script = tmp_path / "merge.py"
    script.write_text("m = Auto.from_pretrained(p, load_in_8bit=True)\nPeft.from_pretrained(m, a).merge_and_unload()\n")
    [finding] = doctor_json("check", script)["findings"]
    assert (finding["id"], finding["repair"]) == ("merge-into-quantized-base", None)


ARGUMENTS = "from functools import partial\nfrom transformers import TrainingArguments\n"
FILLED = "kw = dict(output_dir='o')\n{}\nTrainingArguments(**kw)"
SUBCLASS = "class Mine(TrainingArguments):\n    "
LOSS = "class Mine(Trainer):\n    def compute_loss(self, model, inputs, {}):\n        {}\n"
EVENT = "class Show(TrainerCallback):\n    def on_save(self, args, state, control, {}):\n        {}\n"


def advice_for(tmp_path, text):
    folder = Folder({"a.py": text.encode()}, Context(lay_out_libraries(tmp_path)))
    return " ".join(defect.advice.en for _, defect in open_defects(folder))


@pytest.mark.parametrize(
    ("text", "replacement"),
    [
        (FILLED.format("kw['evaluation_strategy'] = options.evaluation_strategy"), "`eval_strategy`"),
        (FILLED.format("kw.update(no_cuda=True)"), "`use_cpu`"),
        (FILLED.format("kw.setdefault('no_cuda', True)"), "`use_cpu`"),
        (FILLED.format("kw |= {'warmup_ratio': 0.1}"), "`warmup_steps`"),
        ("partial(TrainingArguments, evaluation_strategy='steps')('o')", "`eval_strategy`"),
        ("import trl\ntrl.SFTConfig('o', evaluation_strategy='steps')", "`eval_strategy`"),
        (SUBCLASS + "warmup_ratio: float = 0.1", "`warmup_steps`"),
        (SUBCLASS + "optim: str = field(default='adamw_hf')", "adamw_torch"),
        ("TrainingArguments('o', optim='adamw_hf')", "adamw_torch"),
        ("from transformers import *\nAdamW([])", "torch.optim.AdamW"),
        ("from peft import *\nprepare_model_for_int8_training(model)", "prepare_model_for_kbit_training"),
        ("import transformers\ntransformers.trainer.AdamW([])", "transformers.trainer.AdamW"),
        (FILLED.format("parser.add_argument('--no_cuda')\nkw['use_cpu'] = options.no_cuda"), None),
        (FILLED.format("own = {'no_cuda': True}\nkw['use_cpu'] = own['no_cuda']"), None),
        (FILLED.format("def fill(no_cuda): kw['use_cpu'] = no_cuda\nfill(no_cuda=True)"), None),
        (FILLED.format("if version < 5:\n    kw['no_cuda'] = True"), None),
        (FILLED.format("import wandb\nwandb.init(config=dict(warmup_ratio=0.1))"), None),
        (FILLED.format("kw['accelerator_config'] = {'split_batches': True}"), None),
        ("TrainingArguments('o')\nnotes = {'warmup_ratio': 0.1}", None),
        (SUBCLASS + "warmup_ratio: float = 0.1\nschedule(Mine().warmup_ratio)", None),
        (SUBCLASS + "overwrite_output_dir: bool = False", None),
        ("TrainingArguments('o')\nassert name not in ('adamw_hf', 'sgd')", None),
        ("from transformers import *\nfrom torch.optim import *\nAdamW([])", None),
        ("import transformers\ntransformers.trainer.own = 1\ntransformers.trainer.own, transformers.Trainer.x", None),
    ],
)
def test_a_removed_name_that_cannot_be_followed(tmp_path, text, replacement):
    advice = advice_for(tmp_path, ARGUMENTS + text)
    assert replacement in advice if replacement else not advice


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (EVENT.format("tokenizer=None, **kw", "tokenizer.save()"), "its callbacks"),
        (EVENT.format("**kw", "kw['tokenizer'].save()"), "its callbacks"),
        (EVENT.format("tokenizer, **kw", "pass"), "its callbacks"),
        (EVENT.format("tokenizer=None, **kw", "pass"), None),
        (EVENT.format("**kw", "kw.get('processing_class') or kw['tokenizer']"), None),
        (EVENT.format("tokenizer=None, **kw", "(tokenizer or self.tokenizer).save()"), None),
        (EVENT.format("**kw", "kw['model'].save(join(out, 'tokenizer'))"), None),
        (LOSS.format("**kw", "return model(**inputs).loss"), "multiplies"),
        (LOSS.format("num_items_in_batch=None", "return super().compute_loss(model, inputs)"), "multiplies"),
        (LOSS.format("**kw", "return super().compute_loss(model, inputs, **kw)"), None),
        (LOSS.format("num_items_in_batch=None", "return total / num_items_in_batch"), None),
        (LOSS.format("**kw", "return mean / self.args.gradient_accumulation_steps"), None),
        (LOSS.format("**kw", "self.model_accepts_loss_kwargs = False; return mean"), None),
        (LOSS.format("**kw", "return mean") + "TrainingArguments('o')", None),
        (LOSS.format("", "return mean").replace("(Trainer)", "") + "class Both(Mine, Trainer): ...", "must take"),
        (LOSS.format("", "return mean").replace("(Trainer)", "") + "class Both(Trainer, Mine): ...", None),
    ],
)
def test_what_trainer_hands_to_callbacks_and_overrides(tmp_path, text, words):
    advice = advice_for(tmp_path, "from transformers import *\n" + text)
    assert words in advice if words else not advice
