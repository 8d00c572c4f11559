"""The one table of exact replacements for names that the libraries moved, renamed or removed.

The rewrites, the advice and `run` all read it. It names no release: a row applies where the installed library lacks
the old name and has the new one. So a few rows lead backwards, for a script that is newer than its libraries.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

# Whatever was in the first module is in the second.
MOVED_MODULES = {
    "transformers.deepspeed": "transformers.integrations.deepspeed",
    "transformers.integrations.deepspeed": "transformers.deepspeed",
    "transformers.generation_utils": "transformers.generation.utils",
    "transformers.generation_logits_process": "transformers.generation.logits_process",
    "transformers.generation_stopping_criteria": "transformers.generation.stopping_criteria",
    "transformers.tokenization_utils": "transformers.tokenization_utils_base",
    "transformers.file_utils": "transformers.utils",
    "peft.utils.config": "peft.config",
    "huggingface_hub.utils._errors": "huggingface_hub.errors",
}


class Import(NamedTuple):
    """A name of a library, from whichever of its modules it is imported."""

    library: str
    old: str
    new: str  # a dotted path
    # For a successor that is called in another way. The first `positional` of `shared` have kept their places.
    shared: tuple[str, ...] = ()  # the parameters that mean the same in both; empty if all do
    positional: int = 0
    defaults: Mapping[str, Any] = {}  # the old defaults, where the successor's differ


IMPORTS = (
    Import(
        "transformers",
        "AdamW",
        "torch.optim.AdamW",
        shared=("params", "lr", "betas", "eps", "weight_decay"),
        positional=3,
        defaults={"eps": 1e-6, "weight_decay": 0.0},
    ),
    Import("transformers", "AutoModelForVision2Seq", "transformers.AutoModelForImageTextToText"),
    Import("transformers", "LogitsWarper", "transformers.LogitsProcessor"),
    Import("transformers", "PreTrainedConfig", "transformers.PretrainedConfig"),
    Import(
        "peft",
        "prepare_model_for_int8_training",
        "peft.prepare_model_for_kbit_training",
        shared=("model", "use_gradient_checkpointing"),
        positional=1,
    ),
)


class Keyword(NamedTuple):
    """A parameter. That of a dataclass is also its attribute, its flag in a command, and its key in a file."""

    owners: tuple[str, ...]  # functions, methods and classes; a class stands for its subclasses too
    old: str
    new: str | None = None
    idle: tuple[Any, ...] = ()  # the values that say the same as leaving it out; `...` is any value
    values: Mapping[Any, Any] = {}  # what each value is for `new`; empty if `new` takes the same values
    is_same: Callable[[Any], bool] | None = None  # for a `new` that reads some values in another way
    inside: tuple[str, str] | None = None  # the parameter that now takes `new`, and the class that it goes in

    def is_idle(self, value: Any) -> bool:
        """A value of `...` is one that is not known."""
        return any(idle is ... or (isinstance(value, PLAIN) and value == idle) for idle in self.idle)

    def replacement(self, value: Any) -> dict[str, Any] | None:
        """The keywords that say the same as `old=value`, or None if there are none. Mind `inside`."""
        if self.is_idle(value):
            return {}
        if self.new is None or (self.is_same and not self.is_same(value)):
            return None
        if not self.values:
            return {self.new: value}
        return {self.new: self.values[value]} if isinstance(value, PLAIN) and value in self.values else None


def _is_fraction(value: Any) -> bool:
    return isinstance(value, float) and 0 < value < 1


def _is_count(value: Any) -> bool:
    return isinstance(value, int)


PLAIN = (str, int, float, type(None))
ANY = (...,)
OFF = (False, None)
ARGUMENTS = ("transformers.TrainingArguments",)
TRAINER = ("transformers.Trainer",)
TOKENIZER = "transformers.PreTrainedTokenizerBase"
MODEL_LOAD = ("transformers.PreTrainedModel.from_pretrained",)
# The Auto classes hand their keywords on to these.
LOADS = (
    *MODEL_LOAD,
    f"{TOKENIZER}.from_pretrained",
    "transformers.PretrainedConfig.from_pretrained",
)
DATASET_LOADS = ("datasets.load_dataset", "datasets.load_dataset_builder")
DOWNLOADS = ("huggingface_hub.hf_hub_download", "huggingface_hub.snapshot_download")
ACCELERATOR = ("accelerate.Accelerator",)
SFT_CONFIG = ("trl.SFTConfig",)
# These take any keyword, and hand what they do not know to a constructor that refuses it. As the history names them.
HANDED_ON = ("PreTrainedModel.from_pretrained()", "load_dataset()", "load_dataset_builder()")
IN_BITSANDBYTES = ("quantization_config", "transformers.BitsAndBytesConfig")
IN_DATALOADER = ("dataloader_config", "accelerate.DataLoaderConfiguration")

KEYWORDS = (
    Keyword(ARGUMENTS, "evaluation_strategy", "eval_strategy"),
    Keyword(ARGUMENTS, "eval_strategy", "evaluation_strategy"),
    Keyword(ARGUMENTS, "no_cuda", "use_cpu"),
    Keyword(ARGUMENTS, "use_cpu", "no_cuda"),
    Keyword(ARGUMENTS, "per_gpu_train_batch_size", "per_device_train_batch_size", OFF, is_same=_is_count),
    Keyword(ARGUMENTS, "per_gpu_eval_batch_size", "per_device_eval_batch_size", OFF, is_same=_is_count),
    Keyword(ARGUMENTS, "push_to_hub_token", "hub_token"),
    # As `warmup_steps`, 1 would be one step. Where both are given, a number of steps has always overruled the ratio.
    Keyword(ARGUMENTS, "warmup_ratio", "warmup_steps", OFF, is_same=_is_fraction),
    # The successor counts the tokens for another log.
    Keyword(ARGUMENTS, "include_tokens_per_second", "include_num_input_tokens_seen", OFF, is_same=lambda _: False),
    Keyword(ARGUMENTS, "group_by_length", "train_sampling_strategy", OFF, {True: "group_by_length"}),
    Keyword(ARGUMENTS, "adafactor", "optim", OFF, {True: "adafactor"}),
    Keyword(ARGUMENTS, "include_inputs_for_metrics", "include_for_metrics", OFF, {True: ["inputs"]}),
    Keyword(ARGUMENTS, "overwrite_output_dir", idle=ANY),  # Trainer itself never read it
    Keyword(ARGUMENTS, "save_safetensors", idle=(True,)),
    Keyword(ARGUMENTS, "half_precision_backend", idle=("auto",)),
    Keyword(ARGUMENTS, "fp16_backend", idle=("auto",)),
    Keyword(ARGUMENTS, "fp16_opt_level", idle=("O1",)),
    Keyword(ARGUMENTS, "past_index", idle=(-1,)),
    Keyword(ARGUMENTS, "ray_scope", idle=("last",)),
    *(
        Keyword(ARGUMENTS, name, idle=(*OFF, ""))
        for name in (
            *("dispatch_batches", "fsdp_min_num_params", "fsdp_transformer_layer_cls_to_wrap", "jit_mode_eval"),
            *("logging_dir", "mp_parameters", "push_to_hub_model_id", "push_to_hub_organization", "sharded_ddp"),
            *("split_batches", "torchdynamo", "tpu_metrics_debug", "tpu_num_cores", "use_ipex"),
            *("use_legacy_prediction_loop", "use_mps_device", "xpu_backend"),
        )
    ),
    Keyword(TRAINER, "tokenizer", "processing_class"),
    Keyword(TRAINER, "processing_class", "tokenizer"),
    Keyword(("transformers.Trainer.train",), "model_path", "resume_from_checkpoint"),
    Keyword((*LOADS, *DATASET_LOADS, *DOWNLOADS, "transformers.pipeline"), "use_auth_token", "token"),
    Keyword((*LOADS, *DOWNLOADS), "resume_download", idle=ANY),  # downloads always resume
    Keyword(("transformers.PreTrainedModel.save_pretrained",), "safe_serialization", idle=(True,)),
    Keyword((f"{TOKENIZER}.add_special_tokens",), "replace_additional_special_tokens", "replace_extra_special_tokens"),
    Keyword(MODEL_LOAD, "dtype", "torch_dtype"),
    Keyword(MODEL_LOAD, "use_flash_attention_2", "attn_implementation", OFF, {True: "flash_attention_2"}),
    Keyword(MODEL_LOAD, "load_in_4bit", "load_in_4bit", OFF, inside=IN_BITSANDBYTES),
    Keyword(MODEL_LOAD, "load_in_8bit", "load_in_8bit", OFF, inside=IN_BITSANDBYTES),
    *(
        Keyword(MODEL_LOAD, name, name, inside=IN_BITSANDBYTES)
        for name in (
            *("bnb_4bit_compute_dtype", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant", "bnb_4bit_quant_storage"),
            *("llm_int8_threshold", "llm_int8_skip_modules", "llm_int8_enable_fp32_cpu_offload"),
            "llm_int8_has_fp16_weight",
        )
    ),
    Keyword(DATASET_LOADS, "ignore_verifications", "verification_mode", (), {True: "no_checks", False: "all_checks"}),
    Keyword(DATASET_LOADS, "task", idle=(None,)),
    Keyword(("huggingface_hub.login",), "write_permission", idle=ANY),
    Keyword(("huggingface_hub.login",), "new_session", "skip_if_logged_in", (), {True: False, False: True}),
    Keyword(ACCELERATOR, "logging_dir", "project_dir"),
    *(
        Keyword(ACCELERATOR, name, name, idle, inside=IN_DATALOADER)
        for name, idle in (("dispatch_batches", (None,)), ("even_batches", (True,)), ("use_seedable_sampler", OFF))
    ),
    Keyword(SFT_CONFIG, "max_seq_length", "max_length", is_same=_is_count),  # None was 1024, and is now no limit
    Keyword(SFT_CONFIG, "use_liger", "use_liger_kernel"),
)
# Where the successor is set too, it has always won.
OVERRULED = ("warmup_ratio",)
IN_ENVIRONMENT = {"logging_dir": "TENSORBOARD_LOGGING_DIR"}
# What a removed training argument was when nobody set it.
OLD_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("overwrite_output_dir", "group_by_length", "adafactor", "include_inputs_for_metrics"), False),
    **dict.fromkeys(("use_legacy_prediction_loop", "jit_mode_eval", "use_ipex", "tpu_metrics_debug"), False),
    **dict.fromkeys(("per_gpu_train_batch_size", "per_gpu_eval_batch_size", "tpu_num_cores", "torchdynamo")),
    **{"save_safetensors": True, "past_index": -1, "warmup_ratio": 0.0, "half_precision_backend": "auto"},
}
# The settings for generation that every config had before transformers 5, unless config.json gave others.
CONFIG_DEFAULTS: dict[str, Any] = {
    **{"max_length": 20, "min_length": 0, "num_beams": 1, "num_beam_groups": 1, "num_return_sequences": 1, "top_k": 50},
    **dict.fromkeys(("temperature", "top_p", "typical_p", "repetition_penalty", "length_penalty"), 1.0),
    **{"do_sample": False, "early_stopping": False, "no_repeat_ngram_size": 0, "diversity_penalty": 0.0},
}


class Attribute(NamedTuple):
    """An attribute or a method, of a class and its subclasses."""

    owner: str
    old: str
    new: str


ATTRIBUTES = (
    Attribute("transformers.Trainer", "tokenizer", "processing_class"),
    Attribute("transformers.Trainer", "processing_class", "tokenizer"),
    Attribute(TOKENIZER, "additional_special_tokens", "extra_special_tokens"),
    Attribute(TOKENIZER, "additional_special_tokens_ids", "extra_special_tokens_ids"),
    Attribute("transformers.PretrainedConfig", "dtype", "torch_dtype"),
    *(
        Attribute(ARGUMENTS[0], row.old, row.new)
        for row in KEYWORDS
        if row.owners == ARGUMENTS and row.new and not (row.values or row.is_same)
    ),
)


def keywords_of(*owners: str) -> dict[str, Keyword]:
    """The rows of any of these owners, by their old names."""
    return {row.old: row for row in KEYWORDS if any(owner in row.owners for owner in owners)}
