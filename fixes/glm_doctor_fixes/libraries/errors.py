"""Read an exception's words against the history: is the name that it misses one that came or went?

Each function takes the words from the log, and gives the advice, or None for a name of which the history knows nothing.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from glm_doctor_quant.common.text import Text

from . import advice
from .definitions import LIBRARIES
from .history import changes, history, like, span_of_import
from .replacements import CONFIG_DEFAULTS, HANDED_ON

FLAGS_OF = (("transformers", "Seq2SeqTrainingArguments()"), ("trl", "SFTConfig()"))
DELETE_FLAG = Text(
    "Delete `{flag}` from the command line or the file of arguments.", "请从命令行或参数文件中删除 `{flag}`。"
)
RENAME_FLAG = Text("Write `{new}` for `{flag}`.", "请把 `{flag}` 改为 `{new}`。")
NOT_THERE = Text("`{path}` is not there in this release.", "当前版本中没有 `{path}`。")
# datasets hands the keywords that `load_dataset` does not know to one of these.
BUILDER = re.compile(r"(?:Builder|Json|Csv|Text|Parquet|Arrow|Pandas|Xml|WebDataset|\w+Folder)Config")


def about_import(module: str, name: str) -> Text | None:
    path, library = f"{module}.{name}", module.partition(".")[0]
    if library not in LIBRARIES or not re.fullmatch(r"[\w.]+", path):
        return None
    span = span_of_import(path)
    home = next(iter((*advice.known_homes(module, name), *advice.recorded_homes(module, name))), None)
    if span and (span.first or span.last):
        home = home if span.last or advice.import_row(library, name) else None
        return advice.sentences(advice.when(path, library, span), advice.instead_of_import(path, home, span))
    if span or module == library:
        return None
    # A module also offers what it imports, which the history leaves out. So it goes by where the name was defined.
    spans = [*history(library).homes(name).values()]
    if home:
        return advice.sentences(NOT_THERE.format(path=path), advice.instead_of_import(path, home, None))
    return (
        advice.sentences(advice.when(name, library, spans[0]), advice.instead_of_import(path, None, spans[0]))
        if spans
        else None
    )


def about_keyword(function: str, name: str) -> Text | None:
    """`function` is as Python names it: `load_dataset`, `Trainer.__init__`."""
    for library, owner in _callees(function):
        span = changes(library, owner).get(name)
        if span:
            cause = advice.when(f"{owner[:-1]}{name}=...)", library, span)
            return advice.sentences(cause, advice.instead_of_keyword(library, owner, name))
    return None


def about_attribute(cls: str, name: str) -> Text | None:
    if any(name in changes("transformers", base) for base in like(cls)) and like(cls) == ("PretrainedConfig",):
        # Any library may have a config, and a model's has whatever its own class gives it.
        is_of_a_model = not any(cls in history(library).names(library) for library in LIBRARIES[1:])
        if not is_of_a_model or name not in CONFIG_DEFAULTS:
            return None
    for library, owner in _classes(cls):
        if span := changes(library, owner).get(name):
            cause = advice.when(f"{owner}.{name}", library, span)
            return advice.sentences(cause, advice.instead_of_attribute(library, owner, name))
    return None


def about_flags(listed: str) -> Text | None:
    """Of the flags, or the keys of a file, that HfArgumentParser did not use."""
    parts = []
    for dashes, word in dict.fromkeys(re.findall(r"(?<![\w/.=-])(--)?(\w[\w-]*)", listed)):
        if "--" in listed and not dashes:  # a flag's value
            continue
        name, flag = word.replace("-", "_"), dashes + word
        for library, owner in FLAGS_OF:
            if span := changes(library, owner).get(name):
                row, instead = advice.keyword_row(library, owner, name), advice.instead_of_keyword(library, owner, name)
                if instead is advice.REMOVE:
                    instead = DELETE_FLAG.format(flag=flag)
                elif row and row.new and not row.values and name not in advice.OWN_WORDS:
                    instead = RENAME_FLAG.format(new=dashes + row.new, flag=flag)
                parts.append(advice.sentences(advice.when(flag, library, span), instead))
                break
    return advice.sentences(*parts) if parts else None


def _classes(cls: str) -> Iterator[tuple[str, str]]:
    """The libraries' classes of this name, or else those that it is like."""
    own = [(library, cls) for library in LIBRARIES if changes(library, cls) or changes(library, f"{cls}()")]
    yield from own
    if not own and not any(cls in history(library).names(library) for library in LIBRARIES[1:]):
        yield from (("transformers", base) for base in like(cls))


def _callees(function: str) -> Iterator[tuple[str, str]]:
    cls, _, name = function.rpartition(".")
    cls = cls.rpartition(".")[2]
    if not cls:
        yield from ((library, f"{name}()") for library in LIBRARIES)
    elif name != "__init__":
        yield from ((library, f"{owner}.{name}()") for library, owner in _classes(cls))
    elif BUILDER.fullmatch(cls):
        yield "datasets", HANDED_ON[1]
    elif "PreTrainedModel" in like(cls) and not any(changes(library, f"{cls}()") for library in LIBRARIES):
        yield "transformers", HANDED_ON[0]
    else:
        # A model's config takes anything, so another that refuses a keyword is not one. And Python names a
        # subclass of Trainer only if the subclass's own constructor refused.
        others = {"PretrainedConfig", "Trainer"} - {cls}
        yield from ((library, f"{owner}()") for library, owner in _classes(cls) if owner not in others)
