"""Code for the libraries of 2023. Run as a script, it tries each case and prints the tracebacks of those that fail."""

import dataclasses
import importlib.util
import inspect
import json
import os
import pickle
import sys
import traceback
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers import HfArgumentParser, Trainer, TrainingArguments

from support.training import ROWS, native, trainer
from support.using import installed

IS_5 = installed("transformers", ">=5")


@dataclasses.dataclass
class OwnArguments(TrainingArguments):
    rank: int = 8


def strategy(arguments):
    return getattr(arguments, "eval_strategy", None) or arguments.evaluation_strategy


def case_moved_imports():
    import transformers.deepspeed
    from peft import prepare_model_for_int8_training
    from transformers.deepspeed import HfDeepSpeedConfig, is_deepspeed_zero3_enabled
    from transformers.tokenization_utils import BatchEncoding

    assert BatchEncoding is transformers.BatchEncoding
    assert is_deepspeed_zero3_enabled() is False
    assert transformers.deepspeed.HfDeepSpeedConfig is HfDeepSpeedConfig
    assert not any(weight.requires_grad for weight in prepare_model_for_int8_training(native()).parameters())


def case_adamw_keeps_its_defaults():
    from transformers.optimization import AdamW

    optimizer = AdamW([torch.nn.Parameter(torch.ones(1))], lr=0.1)
    assert (optimizer.defaults["eps"], optimizer.defaults["weight_decay"]) == (1e-6, 0.0)
    assert b"glm_doctor" not in pickle.dumps(optimizer)
    if IS_5:
        with pytest.raises(TypeError):
            AdamW(optimizer.param_groups, correct_bias=False)


def case_feature_tests_hear_the_truth():
    if not IS_5:
        return
    case_moved_imports()
    made = trainer(native(), "out")
    assert made.tokenizer is None
    assert not hasattr(made, "tokenizer") and not hasattr(Trainer, "tokenizer")
    assert not hasattr(transformers, "AdamW") and not hasattr(transformers, "deepspeed")
    assert getattr(made.args, "evaluation_strategy", "gone") == getattr(made.model.config, "top_k", "gone") == "gone"
    assert importlib.util.find_spec("transformers.deepspeed") is None
    OwnArguments("out", evaluation_strategy="no")
    for cls in (TrainingArguments, OwnArguments):
        assert [*inspect.signature(cls).parameters] == [field.name for field in dataclasses.fields(cls) if field.init]
    assert "tokenizer" not in inspect.signature(Trainer.__init__).parameters
    absent = []
    try:
        from transformers import AdamW  # noqa: F401
    except ImportError:
        absent.append("name")
    try:
        from transformers.deepspeed import HfDeepSpeedConfig  # noqa: F401
    except ImportError:
        absent.append("module")
    try:
        absent.append(made.tokenizer)
    except AttributeError:
        absent.append("attribute")
    assert absent == ["name", "module", "attribute"]


def case_keywords_in_a_dict():
    old = {"evaluation_strategy": "steps", "warmup_ratio": 0.1, "overwrite_output_dir": True, "logging_dir": "logs"}
    for cls in (TrainingArguments, OwnArguments):
        made = cls("out", **old)
        assert (strategy(made), made.get_warmup_steps(200)) == ("steps", 20)
        assert (made.overwrite_output_dir, made.warmup_ratio, made.logging_dir) == (True, 0.1, "logs")
        assert b"glm_doctor_fixes" not in pickle.dumps(made)
        assert pickle.loads(pickle.dumps(made)).overwrite_output_dir is True
    assert not IS_5 or os.environ["TENSORBOARD_LOGGING_DIR"] == "logs"
    assert TrainingArguments("out").overwrite_output_dir is False
    assert TrainingArguments("out", warmup_ratio=0.5, warmup_steps=3).get_warmup_steps(200) == 3


def case_what_has_no_equivalent_still_fails():
    inexact = [{"warmup_ratio": 1.0}, {"save_safetensors": False}, {"adafactor": True, "optim": "sgd"}]
    for given in [{"no_such_argument": 1}, *(inexact if IS_5 else ())]:
        with pytest.raises(TypeError, match=next(iter(given))):
            TrainingArguments("out", **given)


def case_a_subclass_keeps_its_own_field():
    @dataclasses.dataclass
    class Declares(TrainingArguments):
        warmup_ratio: float = 0.0

    made = Declares("out", warmup_ratio=0.5)
    assert (made.warmup_ratio, made.warmup_steps) == (0.5, 0)


def case_setting_an_old_argument():
    made = TrainingArguments("out", evaluation_strategy="steps")
    made.evaluation_strategy = "no"
    made.warmup_ratio = 0.25
    assert (made.evaluation_strategy, made.get_warmup_steps(200)) == ("no", 50)
    assert not IS_5 or made.eval_strategy == "no"


def case_flags_and_files():
    parser = HfArgumentParser(OwnArguments)
    flags = "--overwrite_output_dir --output_dir out --evaluation_strategy=epoch --warmup_ratio 1e-1 --no_cuda True"
    settings = {"overwrite_output_dir": True, "output_dir": "out", "evaluation_strategy": "epoch", "warmup_ratio": 0.1}
    for [made] in (parser.parse_args_into_dataclasses(flags.split()), parser.parse_dict(settings | {"no_cuda": True})):
        assert (strategy(made), made.get_warmup_steps(200), made.device.type) == ("epoch", 20, "cpu")
        assert made.overwrite_output_dir is True
    with pytest.raises(ValueError, match="--typo"):
        parser.parse_args_into_dataclasses([*flags.split(), "--typo"])


def case_tokenizer_of_a_trainer():
    class Base(Trainer):
        def __init__(self, *args, extra=None, **kwargs):
            super().__init__(*args, **kwargs)

    class Leaf(Base):
        def own(self):
            return self.tokenizer

    class Listens(transformers.TrainerCallback):
        def on_init_end(self, args, state, control, tokenizer=None, **kwargs):
            self.heard = tokenizer

    tokenizer, listens = object(), Listens()
    made = Leaf(native(), TrainingArguments("out", report_to=[]), tokenizer=tokenizer, callbacks=[listens])
    assert made.own() is listens.heard is tokenizer


def case_special_tokens_of_a_tokenizer():
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({"a": 0, "<x>": 1}, unk_token="a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, additional_special_tokens=["<x>"])
    assert (tokenizer.additional_special_tokens, tokenizer.additional_special_tokens_ids) == (["<x>"], [1])
    assert hasattr(tokenizer, "additional_special_tokens") != IS_5


def case_old_overrides_give_the_gradient_of_one_large_batch():
    class Old(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False):
            return model(**inputs).loss

        def training_step(self, model, inputs):
            return super().training_step(model, inputs)

        def log(self, logs):
            super().log(logs)

        def _get_train_sampler(self):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    settings = {"max_steps": 1, "optim": "sgd", "max_grad_norm": 0, "gradient_accumulation_steps": 4}
    model, reference = native(), native()
    if installed("transformers", ">=4.46,<4.48"):  # which would multiply the gradient
        with pytest.raises(TypeError):
            trainer(model, "out", kind=Old, **settings).train()
        return
    trainer(model, "out", kind=Old, **settings).train()
    ids = torch.stack([row["input_ids"] for row in ROWS]).to(reference.device)
    reference(ids, labels=ids).loss.backward()
    head = reference.lm_head.weight
    assert torch.allclose((head - model.lm_head.weight) / 1e-2, head.grad, atol=1e-4)


def case_evaluation_without_labels():
    arguments = transformers.Seq2SeqTrainingArguments("out", predict_with_generate=True, report_to=[])
    batch = {"input_ids": ROWS[0]["input_ids"][None], "labels": None}
    made = transformers.Seq2SeqTrainer(native(), arguments)
    made._gen_kwargs = {"max_new_tokens": 2, "num_beams": 1}
    loss, tokens, labels = made.prediction_step(made.model, batch, False)
    assert (loss, labels, tokens[0, :12].tolist()) == (None, None, batch["input_ids"][0].tolist())


def case_generation_settings_of_a_config():
    native().save_pretrained("saved")
    file = Path("saved/config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"num_beams": 4}))
    config = transformers.AutoModelForCausalLM.from_pretrained("saved", use_auth_token=False).config
    assert (config.num_beams, config.top_k, native().config.num_beams) == (4, 50, 1)


def case_an_adapter_beside_its_merge():
    if installed("transformers", ">=5.4"):  # the test looks for the one warning
        from peft import LoraConfig, get_peft_model

        native().save_pretrained("base")
        load = transformers.AutoModelForCausalLM.from_pretrained
        tuned = get_peft_model(load("base"), LoraConfig(init_lora_weights=False))
        tuned.save_pretrained("tuned")
        load("tuned")
        tuned.merge_and_unload().save_pretrained("tuned")
        load("tuned")


def case_weights_read_by_their_old_name():
    Path("prefix").mkdir()
    save_file({"weight": torch.ones(2)}, "prefix/model.safetensors")
    assert torch.load("prefix/pytorch_model.bin", map_location="cpu")["weight"].tolist() == [1, 1]
    with pytest.raises(FileNotFoundError):
        torch.load("prefix/adapter_model.bin")
    torch.save({"own": 1}, "prefix/pytorch_model.bin")
    assert torch.load("prefix/pytorch_model.bin") == {"own": 1}


CASES = {name.removeprefix("case_"): case for name, case in globals().items() if name.startswith("case_")}

if __name__ == "__main__":
    failures = {}
    for name, case in CASES.items():
        try:
            case()
        except BaseException:
            failures[name] = traceback.format_exc()
    Path(sys.argv[1]).write_text(json.dumps(failures))
