"""A Markdown report leaks nothing, and still says enough."""

import base64
import json
import random
import string
import uuid

import pytest

from glm_doctor.report.pasting.code import notebook_line_shape, shape
from glm_doctor.report.pasting.sentences import public_sentence
from glm_doctor.signatures import SIGNATURES
from glm_doctor.signatures.signature import GAP
from support.models import lay_out
from support.using import doctor, doctor_json

WORDS = ["sunshine", "dragon", "horse", "battery", "staple", "swordfish", "monkey", "tiger", "letmein", "woaini"]


def secret_of(seed):
    rng = random.Random(seed)

    def letters(alphabet, least, most):
        return "".join(rng.choices(alphabet, k=rng.randint(least, most)))

    kinds = [
        "hf_" + letters(string.ascii_letters, 34, 34),
        letters("0123456789abcdef", 12, 64),
        base64.b64encode(rng.randbytes(30)).decode(),
        str(uuid.UUID(int=rng.getrandbits(128))),
        letters(string.digits, 6, 18),
        letters(string.ascii_lowercase, 6, 12),
        letters(string.ascii_letters + string.digits + "!@$%^&*()-_=+;,.?", 12, 20),
        rng.choice(WORDS),
        rng.choice(WORDS).title() + letters(string.digits, 1, 4) + "!",
        rng.choice(" -_.").join(rng.sample(WORDS, 3)),
        "Model_" + letters(string.digits, 4, 4),
        rng.choice(["芝麻开门吧朋友", "пароль-секрет", "contraseña"]),
    ]
    return kinds[seed % len(kinds)]


def leaks(secret, report):
    return any(
        secret[start : start + 6] in report for start in range(max(len(secret) - 5, 1)) if secret[start:].isprintable()
    )


def markdown(*arguments, input=None):
    return doctor(*arguments, "--format", "markdown", input=input).output


SCRIPT = '''import os, torch
from transformers import AutoModel, AdamW, TrainingArguments  # SECRET
os.environ["KEY"] = "SECRET"
args = TrainingArguments("SECRET", evaluation_strategy="steps", hub_token='SECRET')  # SECRET
more = TrainingArguments("""out
SECRET""", evaluation_strategy="steps", run_name=f"{args}SECRET", report_to=r"\\"SECRET")
model = AutoModel.from_pretrained("/mnt/SECRET/glm", load_in_8bit=True, proxies={"https": "http://me:SECRET@proxy"})
with torch.autocast("cuda", key="SECRET"):
    trainer.train()
'''
SETTINGS = {
    "args.yaml": "output_dir: out\nhub_token: SECRET\nevaluation_strategy: steps  # SECRET\nlearning_rate: 1e-4\n",
    "flow.yaml": '{output_dir: "SECRET", evaluation_strategy: "SECRET", learning_rate: 1e-4}\n',
    "args.json": '{"output_dir": "out", "hub_token": "SECRET", "evaluation_strategy": "steps", "learning_rate": 1}\n',
    "broken.yaml": "evaluation_strategy: steps\nname: [SECRET\n: : SECRET\n",
    "broken.py": "import transformers\nlogin(SECRET SECRET\n",
}
LOGS = [
    "RuntimeError: could not sign in as alice with SECRET",
    "ValueError: bad value 'SECRET'",
    "CalledProcessError: Command '['mysql', '-pSECRET', 'SECRET']' returned non-zero exit status 1.",
    "HTTPError: 401 for url: https://alice:SECRET@mirror.example/SECRET/simple?sig=SECRET",
    "ERROR: Could not install git+ssh://SECRET@host/x.git from --index-url https://host/SECRET/simple",
    "train.py: error: unrecognized arguments: --wandb SECRET KEY=SECRET",
    "run.sh: line 3: 42 Killed python train.py SECRET",
    "RuntimeError: CUDA out of memory while sending SECRET",
    'Traceback (most recent call last):\n  File "/srv/SECRET/a.py", line 1, in f\n    f("SECRET")  # SECRET\nKeyError: SECRET',
    "登录失败 RuntimeError: 无法使用SECRET登录",
]
GAPS = [
    f"{' '.join(clue.also[:1])}\nValueError: {GAP.sub('SECRET', clue.text)}"
    for signature in SIGNATURES.values()
    for clue in signature.log
    if GAP.search(clue.text)
]


@pytest.mark.parametrize("seed", range(24))
def test_no_secret_of_a_project_is_printed(tmp_path, monkeypatch, seed):
    monkeypatch.chdir(tmp_path)
    secret = secret_of(seed)
    for name, text in {"train.py": SCRIPT, **SETTINGS}.items():
        (tmp_path / name).write_text(text.replace("SECRET", secret), encoding="utf-8")
    assert secret in doctor("check", "-v").output
    for command in (
        ["check", "-v"],
        ["fix", "--unsafe", "-v"],
        ["fix", "--apply"],
        ["check", f"https://me:{secret}@hub/m"],
    ):
        assert not leaks(secret, markdown(*command))


@pytest.mark.parametrize("seed", range(24))
def test_no_secret_of_a_log_is_printed(tmp_path, monkeypatch, seed):
    monkeypatch.chdir(tmp_path)
    secret = secret_of(seed)
    for log in LOGS + GAPS[seed % 6 :: 6]:
        report = markdown("explain", "-", "--lang", ("en", "zh")[seed % 2], input=log.replace("SECRET", secret))
        assert not leaks(secret, report.replace("Model_", "")), log


@pytest.mark.parametrize(
    "sentence",
    [
        "the password is gradient",
        "DB=gradient",
        "mysql -p gradient",
        "--api-key gradient",
        "{'token': 'gradient'}",
        "alice:gradient@host",
        "Authorization: Bearer gradient",
        "with 'the gradient is large'",
        "密码是 gradient",
        "['--api-key', 'the', 'gradient']",
    ],
)
def test_a_public_word_is_left_out_where_a_value_stands(sentence):
    assert public_sentence("gradient") == "gradient"
    assert "gradient" not in public_sentence(sentence)


@pytest.mark.parametrize(
    "sentence",
    [
        "KeyError: 'vocab_size'",
        "ModuleNotFoundError: No module named 'gradio'",
        "TypeError: 'NoneType' object is not subscriptable",
        "AttributeError: 'LoraModel' object has no attribute 'hf_quantizer'",
        "RuntimeError: The size of tensor a (1024) must match the size of tensor b (2459) at non-singleton dimension 3",
        "size mismatch for transformer.encoder.layers.27.mlp.weight: torch.Size([128259, 4096])",
        "OSError: [Errno 28] No space left on device: 'pytorch_model-00003-of-00007.bin'",
        "torch 2.1.2+cu118 needs 12.5 GiB on cuda:0 with use_cache=True",
        "Run `glm-doctor fix --apply --unsafe`.",
        "Nothing was written. Add --apply to make these changes.",
        "unrecognized arguments: ['--bits', '128']",
    ],
)
def test_an_ordinary_message_stays_whole(sentence):
    assert public_sentence(sentence) == sentence


@pytest.mark.parametrize(
    "error",
    [
        "AttributeError: 'NAME' object has no attribute 'NAME_too'. Did you mean: 'NAME_also'?",
        "AttributeError: module 'torch.NAME' has no attribute 'NAME'",
        "ImportError: cannot import name 'NAME' from 'transformers.NAME'",
        "NameError: name 'NAME' is not defined",
        "TypeError: NAME.__init__() got an unexpected keyword argument 'NAME'",
        "TypeError: NAME() missing 1 required positional argument: 'NAME_too'",
    ],
)
def test_the_code_that_python_names_is_kept(error):
    def report(error, name):
        return markdown("explain", "-", input=error.replace("NAME", name))

    for name in ("zebra_crossing", "Zebra2VLForCrossing"):
        assert error.replace("NAME", name) in report(error, name)
        assert name not in report("KeyError: 'NAME'", name)
    for secret in (secret_of(0), "a" + secret_of(1)):
        assert not leaks(secret, report(error, secret))
    assert "swordfish" not in report(error.replace("NAME_", ""), "swordfish")


@pytest.mark.parametrize("secret", [*map(secret_of, (0, 1, 3, 12, 13, 15)), "AKIAIOSFODNN7EXAMPLE"])
def test_a_key_in_the_name_of_a_file(tmp_path, monkeypatch, secret):
    monkeypatch.chdir(tmp_path)
    for name in (secret, "zebra-6b_v2-20240506"):
        (tmp_path / f"{name}.py").write_text(SCRIPT)
    log = f'Traceback (most recent call last):\n  File "{secret}.py", line 1, in f\n    f()\nKeyError: 1'
    for report in (markdown("check"), markdown("fix"), markdown("explain", "-", input=log)):
        assert not leaks(secret, report)
    assert "zebra-6b_v2-20240506.py" in markdown("check")


@pytest.mark.parametrize("sentence", ["['--pin', '4821']", "--code 4821", "--otp=4821", '["-p","4821"]', "PIN: '4821'"])
def test_a_short_number_after_an_option(sentence):
    assert ("4821" in public_sentence(sentence), public_sentence("line 4821")) == (False, "line 4821")


def test_our_own_remedies_stay_whole():
    texts = [signature.remedy(language) for signature in SIGNATURES.values() for language in ("en", "zh")]
    assert [public_sentence(text) for text in texts if public_sentence(text) != text] == []


def test_the_shape_of_code_and_settings():
    code = 'args = f("out", r=8, seed=20240506, names=["query_key_value"])  # note\ntext = """a\nb"""'
    assert shape(code, True) == 'args = f("…", r=8, seed=…, names=["query_key_value"])\ntext = """…\n…"""'
    assert shape("run_name: gradient # note\nfp16: true", False) == "run_name: …\nfp16: true"
    assert notebook_line_shape("  " + json.dumps("model.to('gradient')\n") + ",") == "model.to('…')"


def test_a_diff_has_the_changed_lines_alone(tmp_path):
    folder = lay_out("glm2", tmp_path / "zebra crossing")
    report = markdown("fix", folder)
    diff = report.partition("~~~~diff\n")[2].partition("\n~~~~")[0].splitlines()
    assert ({line[0] for line in diff}, "+++ b/modeling_chatglm.py" in diff) == ({"-", "+", "@"}, True)
    assert "zebra crossing" in report


def test_what_was_not_read_is_named_as_discreetly(tmp_path):
    folder = lay_out("glm2", tmp_path / "model")
    config = json.loads((folder / "config.json").read_bytes())
    config["auto_map"]["AutoModel"] = "me:swordfish@hub/m--modeling_elsewhere.Model"
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "zebra.ipynb").write_text("{}")
    assert "swordfish" in json.dumps(doctor_json("check", folder)["unread"])
    report = markdown("check", folder)
    assert ("swordfish" in report, "`zebra.ipynb`" in report.partition("Not examined")[2]) == (False, True)


def test_an_unforeseen_error_is_as_discreet(monkeypatch):
    monkeypatch.setattr("glm_doctor.commands.explain.explain_log", lambda log, language: int(log))
    result = doctor("explain", "-", "--format", "markdown", input="swordfish")
    assert (result.exit_code, "ValueError" in result.output, "swordfish" in result.output) == (2, True, False)


def test_a_usage_error_quotes_no_secret():
    result = doctor("check", "--timeout", "Xq7LEAKz9", "--format", "markdown")
    assert (result.exit_code, "--timeout" in result.output, "LEAK" in result.output) == (2, True, False)
