"""Each old call in varied surroundings: after a safe repair, the script does the same on every path."""

import itertools
import random
import textwrap
import warnings

import pytest

from glm_doctor_fixes.context import Context
from glm_doctor_fixes.folder import Folder
from glm_doctor_fixes.plan import open_defects, plan_repairs
from support.stand_ins import lay_out_libraries, record

# `$Name` is a name of transformers, `<a|b>` a choice, and `A` and `B` are flags. `EXTRA` holds more keywords.
VALUE = "<True|False|A|not B|note(A)|(True if A else B)|(w := A)>"
LOAD = "$AutoModel.from_pretrained('m', <load_in_8bit=True|load_in_4bit=True|quantization_config=$BitsAndBytesConfig(load_in_8bit=True)><|, torch_dtype='bfloat16'|, torch_dtype='float16' if A else 'float32'|, device_map='auto'|, **EXTRA>)"
MOVE = "<half()|float()|cuda()|to('cuda:1')|to('cpu')|to(note('cuda:2'))|eval().half().cuda()|half().float()>"
EXPRESSIONS = (
    f"$AutoModel.from_pretrained('m', load_in_4bit={VALUE}<|, seed=note(1)><|, bnb_4bit_quant_type=<'nf4'|note('nf4')>><|, load_in_8bit={VALUE}><|, **EXTRA|, quantization_config=None>)",
    f"$AutoModel.from_pretrained('m', <use_auth_token|use_flash_attention_2>={VALUE}<|, **EXTRA|,>)",
    f"{LOAD}.{MOVE}",
    f"$TrainingArguments('o', <no_cuda|group_by_length|overwrite_output_dir>={VALUE}<|, seed=note(2)><|, **EXTRA>)",
    "$TrainingArguments(note('o'), <evaluation_strategy='epoch'|warmup_ratio=<0.1|0|1.0|1 if A else 0.5>|per_gpu_train_batch_size=<4|None|4 if A else None>|logging_dir=<'logs'|note('logs')|f'logs{A}'>><|, **EXTRA|, **{'seed': 3}>)",
    "$Trainer(tokenizer=note('t')<|, **EXTRA>)",
    "$AdamW(<[1]|p for p in [1]|([1])|[1], 0.1|[1], eps=note(1)|[1], **EXTRA|*[[1], 0.1, None, 0.5]>)",
)
STATEMENTS = (
    f"model = {LOAD}\n<|note(model)\n|model.eval()\n|other = model\n><model = |>model.{MOVE}\nmodel()",
    f"model = {LOAD}\n<if A:|for _ in range(A):|while B and not note(A):>\n    model = model.{MOVE}; B = False<|\nelse:\n    model.{MOVE}>\nmodel()",
    f"model = {LOAD}\nif A: model = $AutoModel.from_pretrained('n')\nmodel.{MOVE}",
    f"def load(): return {LOAD}\nload().{MOVE}()\nload()()",
    "args = $TrainingArguments('o', evaluation_strategy='no')\n<|if A: |def f(args): ><note(args.evaluation_strategy)|args.evaluation_strategy = 'steps'|note(getattr(args, 'evaluation_strategy', 0))|note(f'{args.evaluation_strategy}')|setattr(args, 'evaluation_strategy', 'steps')>\nnote(args)",
    "args = $TrainingArguments('o', no_cuda=A)\ndef show(a): note(a.no_cuda)\n<show(args)|[show(x) for x in [args]]|show(args if A else type('Own', (), {'no_cuda': 5}))>",
    "$TrainingArguments('o', logging_dir='logs')\n$TrainingArguments('p')",
    "t = $Trainer(tokenizer='t')\n<note(t.tokenizer)|t.tokenizer = 'u'; note(t)|note(getattr(t, 'tokenizer', 0))|note([t][0].tokenizer)|(lambda x: note(x.tokenizer))(t)>",
    "start_time = num_items_in_batch = 'own'\nclass Mine($Trainer):\n    def log(<self|me>, logs<|=(None)|: dict>): return <1|start_time>\n    def compute_loss(<self|me>, model, inputs):< return 2|\n        'Words.'\n        return <3|num_items_in_batch>>\n    def show(self):\n        class Inner:\n            tokenizer = 'inner'\n            def get(self): return self.tokenizer\n        return <self.tokenizer|Inner().get()>\nt = Mine(tokenizer='t'); t.train(); note(t.show())",
    "class Own:\n    def __init__(self, **options): note(options)\ndef build(<Trainer|TrainingArguments>=Own, Trainer_=0):\n    class Trainer(Own): pass\n    Trainer(tokenizer=1)\nbuild()",
    "from peft import PeftModel\nbase = $AutoModel.from_pretrained('m', device_map=<'auto'|'auto' if A else 'cuda:1'>)\n<base()|if B: base()>\nPeftModel.from_pretrained(base, 'a').merge_and_unload().save_pretrained('o')",
    "import torch as pt\ntrainer = $Trainer()\nwith pt.autocast(<'cpu'|note('cpu')><|, enabled=A|, **{}>):\n    trainer.train()\ntrainer.train()",
)
AROUND_AN_EXPRESSION = (
    "x = @",
    "note(@)",
    "x = @ if A else None",
    "x = B and @",
    "x = [@ for _ in range(2 * A)]",
    "f = lambda: @\nif B: f(); f()",
    "if A: x = @; note(3)",
    "note(4); x = @; note(5)",
    "if A: pass\nelif @: note(6)",
    "def f(x=@): return x",
    "x = (note(7),  # 注释\n     @)",
)
AROUND_STATEMENTS = (
    "@",
    "if A:\n    @",
    "if A:\n    note(8)\nelse:\n    @",
    "for _ in range(1 + B):\n    @",
    "def main(A, B):\n    @\nmain(B, A)",
    "def main(A, B, torch=1, os=2, BitsAndBytesConfig=3):\n    @\n    note((torch, os, BitsAndBytesConfig))\nmain(A, B)",
    "class Job:\n    def run(self, A, B):\n        @\nJob().run(A, B)",
    "try:\n    @\nfinally:\n    note(9)",
    "import contextlib\nwith contextlib.nullcontext():\n    @",
    "if __name__ == '__main__':\n    @",
)
NAMES = "AutoModel, BitsAndBytesConfig, Trainer, TrainingArguments"
IMPORTS = (  # with how a name is then spelled
    ("from transformers import NAMES", "{}"),
    ("from transformers import (set_seed,  # 种子\n    NAMES)", "{}"),
    ("if True: from transformers import NAMES; note(0)", "{}"),
    ("import transformers as tf", "tf.{}"),
    ("from transformers import ALIASES", "Hf{}"),
)
CLASHES = ("", "", "torch = os = 'own'", "import json as os", "def torch(): 'Own.'")
EXTRAS = ("{}", "dict(seed=1)", "{'seed': 1} if A else {}", "{'torch_dtype': 'bfloat16'}", "{'eps': 0.5} if B else {}")
SCRIPTS_A_SEED = 150


def choose(text, dice):
    while (start := text.rfind("<")) >= 0:
        end = text.index(">", start)
        text = text[:start] + dice.choice(text[start + 1 : end].split("|")) + text[end + 1 :]
    return text


def put(inner, around):
    line = next(line for line in around.splitlines() if "@" in line)
    return around.replace(line, textwrap.indent(inner, line.partition("@")[0]))


def make_script(dice):
    if dice.random() < 0.5:
        body = choose(dice.choice(STATEMENTS), dice)
    else:
        body = dice.choice(AROUND_AN_EXPRESSION).replace("@", choose(dice.choice(EXPRESSIONS), dice))
    imports, spelling = dice.choice(IMPORTS)
    names = [name for name in (*NAMES.split(", "), "AdamW") if f"${name}" in body]
    for name in sorted(names, reverse=True):
        body = body.replace(f"${name}", spelling.format(name))
    names = names or ["Trainer"]
    imports = imports.replace("NAMES", ", ".join(names)).replace("ALIASES", ", ".join(f"{n} as Hf{n}" for n in names))
    parts = [imports, f"EXTRA = {dice.choice(EXTRAS)}", body]
    for _ in range(dice.randrange(3)):
        start = dice.randrange(len(parts))
        parts[start:] = [put("\n".join(parts[start:]), dice.choice(AROUND_STATEMENTS))]
    if clash := dice.choice(CLASHES):
        parts.insert(dice.choice((0, len(parts))), clash)
        parts.append(f"note({'os' if 'os' in clash else 'torch'} == 'own')")
    return "\n".join([dice.choice(("", '"""Words."""\nfrom __future__ import annotations')), *parts, ""])


def compiled(text):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return compile(text, "script.py", "exec")


def repaired(text, context, unsafe=False):
    changes = plan_repairs({"script.py": text.encode()}, context=context, unsafe=unsafe).changes
    return changes[0].after.decode() if changes else text


def verdict(text, context):
    """Asserts that the repair is right, and says how far it went."""
    try:
        before = compiled(text)
    except SyntaxError:  # `:=` may not stand everywhere
        return "unreadable"
    after = repaired(text, context)
    compiled(repaired(text, context, unsafe=True))
    assert repaired(after, context) == after
    assert after.count("#") >= text.count("#")
    is_clean = not open_defects(Folder({"script.py": after.encode()}, context))
    for a, b in itertools.product((False, True), repeat=2):
        meant = record(before, True, A=a, B=b)
        if any(isinstance(event, Exception) for event in meant):
            continue  # it never worked on this path
        assert record(compiled(after), True, A=a, B=b) == meant, f"{text}\nbecame\n{after}"
        if is_clean and after != text:  # no fault is left, so nothing may be half renamed
            now = record(compiled(after), False, A=a, B=b)
            # A cast of a model that is quantized on some paths alone is not reported.
            assert now == meant or "ValueError('not supported')" in map(repr, now), f"{text}\nbecame\n{after}"
    return "left" if after == text else "repaired" if is_clean else "partly"


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    return Context(lay_out_libraries(tmp_path_factory.mktemp("site")))


@pytest.mark.parametrize("seed", range(6))
def test_a_safe_repair_keeps_the_meaning(context, seed):
    dice = random.Random(seed)
    verdicts = [verdict(make_script(dice), context) for _ in range(SCRIPTS_A_SEED)]
    assert verdicts.count("repaired") > SCRIPTS_A_SEED / 4  # doing nothing would keep the meaning too
