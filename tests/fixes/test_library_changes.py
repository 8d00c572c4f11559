"""Any call, attribute, override or import is held against the installed source, and advised from the history."""

import re
from types import SimpleNamespace

import pytest

from glm_doctor_fixes.context import Context
from glm_doctor_fixes.folder import Folder
from glm_doctor_fixes.libraries import eras
from glm_doctor_fixes.plan import open_defects, plan_repairs
from support.sites import install
from support.stand_ins import TRANSFORMERS

SOURCES = {
    ("transformers", "5.0.0"): TRANSFORMERS
    | {
        "transformers/__init__.py": TRANSFORMERS["transformers/__init__.py"]
        + "from .rest import *\nfrom .modeling_utils import PreTrainedModel\nAutoConfig = AutoTokenizer = None\n",
        "transformers/trainer.py": TRANSFORMERS["transformers/trainer.py"]
        + """\
    def save_model(self):
        self._save_checkpoint(self.model, None)
    def _save_checkpoint(self, model, trial):
        pass
""",
        "transformers/rest.py": """\
class PreTrainedTokenizerBase:
    SPECIAL = ["pad_token", "extra_special_tokens"]
    def __getattr__(self, name): ...
    def from_pretrained(cls, path, **kwargs): ...
class PreTrainedTokenizer(PreTrainedTokenizerBase):
    pass
class PretrainedConfig:
    pass
""",
        "transformers/pytorch_utils.py": "def apply_chunking_to_forward(): ...\n",
    },
    ("datasets", "4.0.0"): {
        "datasets/__init__.py": "from .load import load_dataset, Dataset\n",
        "datasets/load.py": """\
class Dataset:
    def save_to_disk(self, path): ...
def load_dataset(path, token=None, verification_mode=None, **config_kwargs) -> "Dataset":
    return build(**config_kwargs)
""",
    },
    ("accelerate", "0.20.3"): {
        "accelerate/__init__.py": "class Accelerator:\n    def __init__(self, cpu=False, project_dir=None): ...\n"
    },
    ("trl", "0.25.0"): {
        "trl/__init__.py": """\
from transformers import Trainer, TrainingArguments
@dataclass
class SFTConfig(TrainingArguments):
    max_length: int = 1024
class SFTTrainer(Trainer):
    def __init__(self, model, args=None, processing_class=None): ...
"""
    },
}
START = (
    "import accelerate, datasets, trl\nfrom transformers import AutoModel, AutoTokenizer, Trainer, TrainingArguments\n"
)
TOKENIZER = "tok = AutoTokenizer.from_pretrained(p)\n"


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    for (name, version), files in SOURCES.items():
        install(site, name, version, files)
    return Context((str(site),))


def defects(context, text, **others):
    files = {"a.py": (START + text).encode(), **{f"{name}.py": code.encode() for name, code in others.items()}}
    return [defect for _, defect in open_defects(Folder(files, context))]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("datasets.load_dataset('json', use_auth_token=key)", "datasets.load_dataset('json', token=key)"),
        (
            "datasets.load_dataset('j', ignore_verifications=True)",
            "datasets.load_dataset('j', verification_mode=\"no_checks\")",
        ),
        ("AutoModel.from_pretrained(p, resume_download=True)", "AutoModel.from_pretrained(p)"),
        ("accelerate.Accelerator(logging_dir='l')", "accelerate.Accelerator(project_dir='l')"),
        ("trl.SFTConfig('o', max_seq_length=8, no_cuda=True)", "trl.SFTConfig('o', max_length=8, use_cpu=True)"),
        ("trl.SFTTrainer(m, tokenizer=t).tokenizer", "trl.SFTTrainer(m, processing_class=t).processing_class"),
        (TOKENIZER + "tok.additional_special_tokens", TOKENIZER + "tok.extra_special_tokens"),
    ],
)
def test_what_the_table_knows_is_rewritten(context, before, after):
    [change] = plan_repairs({"a.py": (START + before).encode()}, context=context).changes
    assert change.after.decode() == START + after


@pytest.mark.parametrize(
    ("text", "severity", "words"),
    [
        (
            TOKENIZER + "tok.batch_encode_plus([])",
            "error",
            "up to transformers 4.57, and you have 5.0.0. Use `tokenizer(",
        ),
        ("def cut(tokenizer): tokenizer.encode_plus('')", "warning", "up to transformers 4.57"),
        ("AutoModel.from_pretrained(p).half().config.num_beams", "error", "`model.generation_config.num_beams`"),
        ("AutoTokenizer.from_pretrained(p, use_auth_token=key)", "warning", "now ignored"),
        ("datasets.load_dataset('j').save_to_disk('d', fs=fs)", "error", "up to datasets 2.21"),
        ("options = {'use_auth_token': 1}\ndatasets.load_dataset('j', **options)", "error", "`token`"),
        (
            "accelerate.Accelerator(dataloader_config=c)",
            "error",
            "came in accelerate 0.28, and you have 0.20.3. Upgrade",
        ),
        ("accelerate.Accelerator(gpu=True)", "error", "accelerate 0.20.3 has no `Accelerator(gpu=...)`"),
        ("accelerate.Accelerator(1, 2, 3)", "error", "takes only (cpu, project_dir)"),
        ("trl.SFTTrainer(args=1)", "error", "also needs `model`"),
        ("trl.SFTTrainer(m, packing=True)", "error", "`args=SFTConfig(...)`"),
        ("Trainer(m).trian()", "error", "has no `Trainer.trian`"),
        ("t = Trainer(m)\nif fast:\n    t.use_apex", "warning", "up to transformers 4.57"),
        ("class T(Trainer):\n    def _save_checkpoint(self, model, trial, metrics): ...", "error", "without `metrics`"),
        ("class T(Trainer):\n    def _save_checkpoint(self, model): ...", "error", "with `trial`"),
        ("class T(Trainer):\n    def keep(self): super()._save_checkpoint(1, 2, metrics=3)", "error", "metrics"),
        ("from datasets import load_metric", None, "up to datasets 2.21, and you have 4.0.0. Use `evaluate.load`"),
        ("from transformers.trainer import apply_chunking_to_forward", None, "`transformers.pytorch_utils.apply_"),
        ("def f(a):\n    if a:\n        from datasets import load_metric", "warning", "up to datasets 2.21"),
    ],
)
def test_what_is_said(context, text, severity, words):
    [defect] = defects(context, text)
    assert defect.severity == severity
    assert words in defect.advice.en


@pytest.mark.parametrize(
    "text",
    [
        "datasets.load_dataset('csv', sep=';', anything=1)",
        "AutoModel.from_pretrained(p, num_labels=2).chat(history=[]); AutoTokenizer.from_pretrained(p, use_auth_token=None)",
        TOKENIZER + "tok.pad_token_id, tok.build_prompt('')",
        TOKENIZER + "if hasattr(tok, 'encode_plus'):\n    tok.encode_plus('')",
        TOKENIZER + "if own:\n    tok = Own()\ntok.encode_plus('')",
        "AutoModel.from_pretrained(p).config.pad_token_id",
        "try:\n    accelerate.Accelerator(gpu=True)\nexcept TypeError:\n    pass",
        "t = Trainer(m)\nt.report = print\nt.report()",
        "class T(Trainer):\n    def __init__(self, rank, **more):\n        super().__init__(**more)\nT(rank=1, model=2)",
        "class T(Trainer):\n    def __init__(self, **more):\n        self.rank = more.pop('rank')\n        super().__init__(**more)\nT(rank=1)",
        "class T(Unknown, Trainer): ...\nT(rank=1).use_apex",
        "class T(Trainer):\n    use_apex = False\nT().use_apex",
        "class T(Trainer):\n    def _save_checkpoint(self, *given, **more): ...",
        "@dataclass\nclass A(TrainingArguments):\n    rank: int = 1\nA('o', rank=2).rank",
        "from mine import load_dataset\nload_dataset('j', use_auth_token=1)",
    ],
)
def test_near_misses(context, text):
    assert defects(context, text) == []


def test_a_subclass_is_followed_across_files(context):
    files = {
        "base.py": b"import transformers\nclass Root(transformers.Trainer): ...\n",
        "leaf.py": b"from base import Root\nclass Leaf(Root):\n    def size(self): return len(self.tokenizer)\n",
        "go.py": b"from leaf import Leaf\nLeaf(tokenizer=t)\n",
    }
    changes = {change.name: change.after for change in plan_repairs(files, context=context).changes}
    assert changes == {name: files[name].replace(b"tokenizer", b"processing_class") for name in ("go.py", "leaf.py")}


def test_a_flag_of_trl(context):
    files = {"fit.py": b"import trl\ntrl.TrlParser([trl.SFTConfig])\n", "go.sh": b"python fit.py --max_seq_length 64\n"}
    assert [change.after for change in plan_repairs(files, context=context).changes] == [
        b"python fit.py --max_length 64\n"
    ]


COPY = b"""\
import jieba, own
from transformers.deepspeed import deepspeed_init
from transformers.integrations import default_hp_search_backend
from transformers.trainer_utils import ShardedDDPOption
class Trainer:
    def train(self): ...
    def training_step(self, model, inputs): ...
"""


@pytest.mark.parametrize(
    ("requirements", "packages"),
    [
        (
            None,
            '"transformers==4.30.2" "torch==2.0.*" "numpy==1.26.*" "setuptools==80.*" "protobuf==3.20.*" "accelerate==0.20.*" jieba',
        ),
        (
            "transformers==4.27.1\r\ntorch==1.13.1  # 旧\r\nnumpy<1.24\r\njieba".encode("utf-16"),
            '"transformers==4.27.1" "setuptools==80.*" "protobuf==3.20.*" "accelerate==0.20.*" -r requirements.txt',
        ),
    ],
)
def test_a_copied_trainer_gets_an_environment_of_its_time(context, requirements, packages):
    files = {"job/loop.py": COPY} | ({"requirements.txt": requirements} if requirements else {})
    [(_, defect)] = open_defects(Folder(files, context))
    assert (defect.id, defect.edits) == ("trainer-copied", ())
    assert "copy of an old Trainer, from transformers 4.26-4.30" in defect.advice.en
    assert re.search(r"pip install ([^`]*)", defect.advice.en)[1] == packages


def test_a_trainer_of_the_projects_own_is_no_copy(context):
    own = COPY.replace(b"class Trainer", b"class Loop")
    assert {defect.id for _, defect in open_defects(Folder({"a.py": own}, context))} == {"removed-import"}


def test_the_commands_on_windows(monkeypatch):
    monkeypatch.setattr(eras, "os", SimpleNamespace(name="nt"))
    _, (make, enter, install) = eras.environment_commands("4.46.3", ["trl"], "a b; c.txt", {})
    assert (make, enter) == ("py -3.11 -m venv .venv-old", r".venv-old\Scripts\activate")
    assert install.endswith('"trl==0.12.*" "accelerate==1.1.*"')
