"""`explain` on a symptom in words."""

import pytest

from glm_doctor.logs import explain_log
from glm_doctor.logs.described import with_symptoms
from glm_doctor.logs.wordings import SETUPS, WORDINGS
from glm_doctor.signatures import SIGNATURES
from glm_doctor.signatures.symptoms import IN_SETUP, SYMPTOMS
from support.using import doctor, doctor_json

SAID = {
    "garbage": "输出全是感叹号|it prints !!!!|!!!!!!!!|Gibberish after a few turns|模型回答乱码|the model only outputs random characters|微调后胡言乱语|returns GGGGGGGG|回复都是！！！",
    "empty": "微调后输出为空|empty response from the model|generate returns an empty string|推理没有任何输出|it doesn't output anything",
    "repeats": "微调qwen后会循环输出|输出回答老是重复是什么情况？|Repeated output|it keeps repeating the same sentence|变成复读机了|the model gets stuck in a loop|回答带有很多重复",
    "never_stops": "it never stops|模型停不下来|微调后会不断输出内容，无中止|generation doesn’t stop|it generates until max_new_tokens|模型无法正常停止|the model does not emit eos",
    "talks_to_itself": "微调后出现自问自答|it talks to itself|the model answers its own questions|输出里带有<|user|>",
    "no_effect": "the fine-tune changed nothing|微调没有效果|lora不生效|微调后和原模型回答一样|LoRA has no effect|same answers as the base model after training|微调前后没啥区别|训练集都拟合不了|the model underfits|the adapter doesn't seem to change anything",
    "worse": "it got worse|微调效果不理想|poor results after fine-tuning|微调后效果变差|catastrophic forgetting|微调后通用能力下降|after LoRA the model forgot how to chat|灾难性遗忘|微调之后变傻了",
    "differs": "the merged model differs|合并后效果和合并前不一致|量化后效果变差|results are different after merging|GGUF gives worse answers than the original|vllm和transformers推理结果不一样|导出后微调效果没了",
    "bad_loss": "loss stays at 0|loss一直是0|loss为nan|NaN loss after 100 steps|loss=0.0|the loss is stuck at zero|训练几步后损失变成0.0|grad_norm is nan|loss突然爆炸",
    "flat_loss": "loss不下降|the loss is not decreasing|loss stuck at 2.3|loss降不下去|训练不收敛|loss doesn't go down|loss一直在2左右震荡|loss is flat at 0.69",
    "memory": "爆显存|OOM|out of memory on a 24GB card|显存不够怎么办|memory keeps growing|24G显存微调还是溢出",
    "slow": "推理速度很慢|inference is very slow|it takes forever to answer|GPU利用率很低",
    "hangs": "多卡训练卡住|training hangs at step 0|加载模型时卡死|stuck at loading checkpoint shards|运行后没有反应",
    "not_served": "ollama无法运行这个模型|vLLM fails to start with GLM-4.6|can't load the GGUF in LM Studio|用sglang部署不起来",
}  # fmt: skip
TRAINING = """\
Detected kernel version 4.18.0, which is below the recommended minimum of 5.5.0; this can cause the process to hang.
The argument `trust_remote_code` is to be used with Auto classes. It has no effect here and is ignored.
inputs: [gMASK]sop 我的电脑很慢，模型输出乱码怎么办？
模型太慢，总是卡住。
[INFO|trainer.py:1] 2024-01-01 10:00:00 >> the model is slow
{'loss': 0.52, 'grad_norm': 1.5, 'epoch': 0.1}
100%|██| 9/9 [00:01<00:00, 9it/s]
"""
REPORT = """\
### System Info
- [x] I have searched the issues, and none is about slow training
transformers 4.44, repetition_penalty 1.1
### Reproduction
```
2024-08-01 10:00:00 INFO loading the model
{'loss': 1.2, 'epoch': 3.0}
```
训练过程正常，没有出现乱码。但是微调后模型一直重复同一句话，请问是什么原因？
### Expected behavior
正常回答
"""


def kinds(text):
    return [symptom.kind for symptom in with_symptoms(explain_log(text, "en"), text, "en").symptoms]


@pytest.mark.parametrize("kind", SYMPTOMS)
def test_each_symptom_is_known_in_many_wordings(kind):
    texts = SAID[kind].replace("<|user|>", "USER").split("|")
    assert [text for text in texts if kinds(text.replace("USER", "<|user|>"))[:1] != [kind]] == []


def test_each_symptom_has_wordings_and_its_causes_exist():
    assert WORDINGS.keys() == SYMPTOMS.keys()
    assert SETUPS.keys() == IN_SETUP.keys()
    tables = (SYMPTOMS, *IN_SETUP.values())
    assert {cause.id for table in tables for symptom in table.values() for cause in symptom.causes} <= {
        None,
        *SIGNATURES,
    }


@pytest.mark.parametrize(
    "text",
    [
        TRAINING,
        "loss is 0.52",
        "loss fell to 0.03 with ZeRO-3",
        "没有乱码，也不会卡住",
        "the model does not hang",
        "how do I set repetition_penalty?",
        "Using a slow tokenizer.",
        "how do I merge an adapter?",
        "可以用ollama运行吗？",
        "step 10 loss 0.5\nstep 20 loss 0.4\ndone",
        "!!!!!!!! Check the licence !!!!!!!!",
    ],
)
def test_ordinary_text_is_no_symptom(text):
    assert kinds(text) == []


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("ollama 输出乱码", "The engine is older"),
        ("my GGUF never stops", "The GGUF file or the Modelfile"),
        ("llama.cpp is very slow", "Part of the model"),
        ("the int4 model prints garbage on my CPU", "ChatGLM's own CPU kernel"),
        ("the int4 model prints garbage", "A model trained in bf16"),
        ("it prints garbage, without ollama", "A model trained in bf16"),
    ],
)
def test_the_causes_are_those_of_the_set_up_that_is_named(text, first):
    assert with_symptoms(explain_log(text, "en"), text, "en").symptoms[0].causes[0][0].startswith(first)


def test_an_engines_own_error_replaces_guesses_at_why_it_does_not_start():
    assert kinds("My vLLM fails to start, why?\nTraceback (most recent call last):\nKeyError: 3") == []


def test_a_pasted_report_is_read_for_what_its_author_says():
    assert kinds(REPORT) == ["repeats"]
    assert kinds("the loss is stuck at 0") == ["bad_loss"]


def test_a_known_error_is_the_better_answer_and_an_unknown_one_gets_no_guesses():
    said = "My model is slow, why?\nTraceback (most recent call last):\n"
    assert kinds(said + "RuntimeError: Distributed package doesn't have NCCL built in") == []
    report = doctor_json("explain", "-", input=said + "KeyError: 3")
    assert (report["findings"], report["unexplained"], report["symptoms"][0]["kind"]) == ([], "KeyError: 3", "slow")


def test_the_answer_is_the_same_from_arguments_and_from_standard_input():
    result = doctor("explain", "loss", "stays", "at", "0", "--lang", "en")
    assert result.exit_code == 0
    assert "1. A model trained in bf16 overflows" in result.stdout
    assert "`glm-doctor verify MODEL --data DATA_FILE --dtype float16`" in result.stdout
    assert result.stdout == doctor("explain", "-", "--lang", "en", input="损失一直为0".encode("gbk")).stdout
    assert doctor_json("explain", "loss stays at 0")["findings"][0]["id"] == "non-finite-loss-or-logits"


def test_a_typed_sentence_in_unknown_words_gets_the_answer_of_its_topic():
    words = "merge_and_unload changes the predictions"
    assert doctor_json("explain", words)["symptoms"][0]["kind"] == "differs"
    assert doctor_json("explain", "-", input=words)["symptoms"] == []


def test_markdown_holds_none_of_the_users_words():
    text = doctor("explain", "acme-secret prints garbage", "--format", "markdown", "--lang", "en").stdout
    assert "glm-doctor verify MODEL" in text
    assert "acme" not in text


@pytest.mark.parametrize(
    "name", ["oom.log", "输出乱码.txt", "logs/slow", "./out of memory", "cuda-oom2", "hello", "x " * 3000]
)
def test_a_mistyped_name_is_an_error(name):
    result = doctor("explain", name, "--lang", "en")
    assert result.exit_code == 2
    assert "neither a file nor the id" in result.output
