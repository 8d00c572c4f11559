"""What to say about a name that the installed library lacks. `check` and `explain` both say it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from glm_doctor_quant.common.text import Text

from .history import Span, changes, history, owners_like
from .replacements import ATTRIBUTES, CONFIG_DEFAULTS, IMPORTS, KEYWORDS, MOVED_MODULES, Attribute, Import, Keyword

THEN = Text("{first} {second}", "{first}{second}")
WENT = Text(
    "`{name}` existed up to {library} {last}{installed}.",
    "`{name}` 只存在于 {library} {last} 及更早的版本{installed}。",
)
CAME = Text("`{name}` came in {library} {first}{installed}.", "`{name}` 从 {library} {first} 起才有{installed}。")
CAME_AND_WENT = Text(
    "`{name}` existed from {library} {first} to {last}{installed}.",
    "`{name}` 只存在于 {library} {first} 至 {last}{installed}。",
)
YOU_HAVE = Text(", and you have {version}", "，而当前安装的是 {version}")
LACKS = Text("{library} {version} has no `{name}`.", "{library} {version} 中没有 `{name}`。")
UPGRADE = Text("Upgrade {library}, or do without it.", "请升级 {library}，或不使用它。")
RENAME = Text(
    "Write `{new}` for `{old}`, once in each call, and wherever it is read.",
    "请把 `{old}` 改为 `{new}`（每个调用中只能出现一次），读取它的地方也要改。",
)
FOR_VALUE = Text("Where it is {old}, write `{new}={value}`.", "值为 {old} 时请改写为 `{new}={value}`。")
INSIDE = Text("Pass it as `{keyword}={cls}({new}=...)`.", "请改写为 `{keyword}={cls}({new}=...)`。")
REMOVE = Text("Remove it, and whatever reads it.", "请删除它，以及读取它的代码。")
NOW_AT = Text("Import `{home}` in its place.", "请改为导入 `{home}`。")
WITH_DEFAULTS = Text("Pass {defaults} unless you set them.", "未指定时请传入 {defaults}。")
SHARED = Text("Only {names} mean the same there.", "其中只有 {names} 的含义不变。")
USE = Text("Use `{new}`.", "请改用 `{new}`。")
IN_THE_CONFIG = Text("Such settings now go in `args={config}(...)`.", "这类设置现在应写在 `args={config}(...)` 中。")
# What does the job now, where no rewrite is exact.
SUCCESSORS = {
    **dict.fromkeys(("encode_plus", "batch_encode_plus", "prepare_seq2seq_batch"), "tokenizer(...)"),
    **dict.fromkeys(("greedy_search", "sample", "beam_search", "beam_sample"), "model.generate(...)"),
    **dict.fromkeys(("cached_download", "url_to_filename"), "huggingface_hub.hf_hub_download"),
    **dict.fromkeys(("load_metric", "list_metrics"), "evaluate.load"),
    "as_target_tokenizer": "tokenizer(text_target=...)",
    "max_model_input_sizes": "model_max_length",
    "AutoModelWithLMHead": "AutoModelForCausalLM",
    "is_torch_tpu_available": "is_torch_xla_available",
    "top_k_top_p_filtering": "TopKLogitsWarper, TopPLogitsWarper",
    "TRANSFORMERS_CACHE": "huggingface_hub.constants.HF_HUB_CACHE",
    "HfFolder": "huggingface_hub.get_token",
    "Repository": "huggingface_hub.HfApi",
    "DataCollatorForCompletionOnlyLM": "SFTConfig(completion_only_loss=True)",
    "list_datasets": "huggingface_hub.list_datasets",
    "use_fp16": 'mixed_precision != "no"',
}
# Where the row of the table alone would mislead.
OWN_WORDS = {
    "warmup_ratio": Text(
        "Pass the fraction as `warmup_steps`, where 1 or more counts steps.",
        "请把比例传给 `warmup_steps`（大于等于 1 时表示步数）。",
    ),
    "logging_dir": Text(
        "Set the environment variable `TENSORBOARD_LOGGING_DIR` in its place.",
        "请改为设置环境变量 `TENSORBOARD_LOGGING_DIR`。",
    ),
}


def sentences(*parts: Text | None) -> Text:
    first, *others = filter(None, parts)
    return THEN.format(first=first, second=sentences(*others)) if others else first


def when(name: str, library: str, span: Span | None, version: str | None = None) -> Text:
    """The releases that have the name. `version` is the installed one, of the span's library if there is a span."""
    if span is None or not (span.first or span.last) or (version and span.holds(version)):
        return LACKS.format(library=span.library if span else library, version=version, name=name)
    if version:
        words = WENT if span.is_before(version) else CAME
    else:
        words = CAME_AND_WENT if span.first and span.last else WENT if span.last else CAME
    return words.format(name=name, installed=YOU_HAVE.format(version=version) if version else "", **span._asdict())


def _paths(library: str, owner: str) -> set[str]:
    """The owner and its bases, as the table of replacements spells them."""
    return {f"{home}.{name.removesuffix('()')}" for home, name in owners_like(library, owner)}


def keyword_row(library: str, owner: str, name: str) -> Keyword | None:
    rows = [row for row in KEYWORDS if row.old == name]
    return next((row for row in rows if _paths(library, owner).intersection(row.owners)), None)


def attribute_row(library: str, cls: str, name: str) -> Attribute | None:
    return next((row for row in ATTRIBUTES if row.old == name and row.owner in _paths(library, cls)), None)


def import_row(library: str, name: str) -> Import | None:
    return next((row for row in IMPORTS if (row.library, row.old) == (library, name)), None)


def _upgrade(span: Span | None, version: str | None) -> Text | None:
    is_too_old = span and (span.is_after(version) if version else span.first and not span.last)
    return UPGRADE.format(library=span.library) if span and is_too_old else None


def instead_of_keyword(library: str, owner: str, name: str, version: str | None = None) -> Text | None:
    if not (row := keyword_row(library, owner, name)):
        span = changes(library, owner).get(name)
        if library == "trl" and owner.endswith("Trainer()") and span and span.last and not _upgrade(span, version):
            return IN_THE_CONFIG.format(config=owner.replace("Trainer()", "Config"))
        return _upgrade(span, version)
    if name in OWN_WORDS and "transformers.TrainingArguments" in row.owners:
        return OWN_WORDS[name]
    if row.inside:
        return INSIDE.format(keyword=row.inside[0], cls=row.inside[1].rpartition(".")[2], new=row.new)
    if row.values:
        return sentences(*(FOR_VALUE.format(old=old, new=row.new, value=repr(new)) for old, new in row.values.items()))
    return RENAME.format(old=name, new=row.new) if row.new else REMOVE


def instead_of_attribute(library: str, cls: str, name: str, version: str | None = None) -> Text | None:
    if row := attribute_row(library, cls, name):
        return RENAME.format(old=name, new=row.new)
    if cls.lower() == "pretrainedconfig" and name in CONFIG_DEFAULTS:
        return USE.format(new=f"model.generation_config.{name}")
    if keyword_row(library, f"{cls}()", name):
        return instead_of_keyword(library, f"{cls}()", name, version)
    return _upgrade(changes(library, cls).get(name), version) or _successor(name)


def instead_of_import(path: str, home: str | None, span: Span | None, version: str | None = None) -> Text | None:
    """`home` is the dotted path of what does the same job."""
    name = path.rpartition(".")[2]
    if home is None:
        return _upgrade(span, version) or _successor(name)
    row = import_row(path.partition(".")[0], name)
    if not (row and row.shared):
        return NOW_AT.format(home=home)
    defaults = WITH_DEFAULTS.format(defaults=quoted(spelled_defaults(row).values())) if row.defaults else None
    return sentences(NOW_AT.format(home=home), defaults, SHARED.format(names=quoted(row.shared)))


def spelled_defaults(row: Import) -> dict[str, str]:
    return {name: re.sub(r"(?<=e-)0", "", f"{name}={value!r}") for name, value in row.defaults.items()}


def known_homes(module: str, name: str) -> Iterator[str]:
    """Where the table says that a name or a submodule may be now."""
    if row := import_row(module.partition(".")[0], name):
        yield row.new
    if moved := MOVED_MODULES.get(f"{module}.{name}"):
        yield moved
    if moved := MOVED_MODULES.get(module):
        yield f"{moved}.{name}"


def recorded_homes(module: str, name: str, version: str | None = None) -> list[str]:
    """The other modules that have a name of this spelling, in that release or else in the newest."""
    record = history(module.partition(".")[0])
    homes = record.homes(name).items()
    return [f"{home}.{name}" for home, span in homes if home != module and span.holds(version or record.releases[-1])]


def _successor(name: str) -> Text | None:
    return USE.format(new=SUCCESSORS[name]) if name in SUCCESSORS else None


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
