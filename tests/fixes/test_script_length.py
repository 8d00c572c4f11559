"""The work of `check` and `fix` grows in step with a script's length, whatever its shape."""

import sys

import pytest

from glm_doctor.probes.target.surroundings import Surroundings
from glm_doctor_fixes.context import Context
from glm_doctor_fixes.plan import open_defects, plan_repairs
from glm_doctor_fixes.survey import Survey
from support.stand_ins import lay_out_libraries

START = """\
import torch, transformers
from peft import LoraConfig, PeftModel
from transformers import AdamW, AutoModel, Trainer, TrainingArguments
m0 = model = AutoModel.from_pretrained("THUDM/chatglm3-6b", load_in_8bit=True, device_map="auto")  # LOCAL_RANK
C0 = Trainer
"""
# Each is repeated, with `{n}` counting up and `{k}` one behind.
SHAPES = {
    "functions": "def f{n}(x, device):\n    x = x.to(device)\n    y = x.float()\n    return y.to(device).half()\n",
    "one variable": "model = model.half()\n",
    "branches": "if a{n}:\n    model = model.to(d)\n",
    "loops": "for x in y:\n    model = model.cuda()\n",
    "chain": "m{n} = m{k}\nm{n}.half()\nm{n}.merge_and_unload()\n",
    "loads": "model = AutoModel.from_pretrained('./a/{n}', load_in_4bit=True).half()\nmodel.save_pretrained('b{n}')\n",
    "merges": "def g{n}(d='auto'):\n    return AutoModel.from_pretrained(p, device_map=d)\nPeftModel.from_pretrained(g{n}(), a).merge_and_unload().save_pretrained(o)\n",
    "calls": "def h{n}(m):\n    h{k}(m)\n    for x in m:\n        x.backward(); o.step()\nwith torch.autocast('cpu'):\n    h{n}(model)\n",
    "arguments": "args = TrainingArguments('o', no_cuda=a, warmup_ratio=r, **kw)\nprint(args.no_cuda)\nr = 0.1\n",
    "imports": "from transformers import AdamW\nAdamW(p)\ntransformers.AdamW(p)\n",
    "classes": "class C{n}(C{k}):\n    def log(self, logs):\n        self.tokenizer\nC{n}(tokenizer=t)\n",
    "lora": "LoraConfig(target_modules=['q_proj'])\nLoraConfig()\nold = model.state_dict\nmodel.state_dict = lambda: get_peft_model_state_dict(old())\n",
    "guards": "v{n} = v{k}\nif v{n}:\n    Trainer(tokenizer=t)\n",
    "one line": "TrainingArguments('o', overwrite_output_dir=True, no_cuda=True); AutoModel.from_pretrained(p, load_in_4bit=a); ",
    "settings": "- {{output_dir: o, evaluation_strategy: epoch, overwrite_output_dir: true}}\n",
}


def lines_run(shape, count, directory, libraries):
    text = "".join(SHAPES[shape].format(n=n + 1, k=n) for n in range(count))
    files = {"a.yaml": text.encode()} if shape == "settings" else {"a.py": f"{START}{text}\n".encode()}
    lines = 0

    def count_line(*_):
        nonlocal lines
        lines += 1
        return count_line

    earlier = sys.gettrace()
    sys.settrace(count_line)
    try:
        context = Surroundings(directory, None).added_to(Context(libraries), Survey(files).loads)
        folder = Survey(files, context)
        assert open_defects(folder)
        folder.bits_loaded, plan_repairs(files, context=context, unsafe=True)
    finally:
        sys.settrace(earlier)
    return lines


@pytest.mark.parametrize("shape", SHAPES)
def test_each_further_part_costs_the_same(tmp_path, shape):
    libraries = lay_out_libraries(tmp_path / "site")
    _, short, middle, long = (lines_run(shape, count, tmp_path, libraries) for count in (1, 10, 40, 160))
    assert (long - middle) / 120 < 1.05 * (middle - short) / 30
