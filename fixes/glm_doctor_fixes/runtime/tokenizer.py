"""Keep a tokenizer's ids and text the same on every release of transformers."""

from __future__ import annotations

import copy
import importlib
import itertools
import json
from pathlib import Path
from typing import Any

from transformers import AddedToken, PreTrainedTokenizerFast

from glm_doctor_quant.any_path import load_pieces_from_any_path

from .patching import Function, after_init, wrap
from .saving import after_saving
from .special_tokens import follow_assignments

SAMPLE = "Hello world, 你好。 The 12 unlikely tokenizers\nagree."


def open_any_path() -> None:
    """On Windows, sentencepiece cannot open a path with Chinese in it."""
    # With an import statement, transformers would demand the package of every model that has this file.
    load_pieces_from_any_path(importlib.import_module("sentencepiece"))


def accept_padding_side(tokenizer_class: type) -> None:
    """From transformers 4.45, every encode passes `padding_side` to `_pad`."""

    @wrap(tokenizer_class, "_pad")
    def _(original: Function, self: Any, *args: Any, padding_side: str | None = None, **kwargs: Any) -> Any:
        if padding_side not in (None, self.padding_side):
            self = copy.copy(self)  # the model's code reads the side from the tokenizer
            self.padding_side = padding_side
        return original(self, *args, **kwargs)


def ignore_saved_settings(tokenizer_class: type, *names: str) -> None:
    """`save_pretrained` writes settings that this class fixes itself, and then cannot take back."""

    @wrap(tokenizer_class, "__init__")
    def _(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **{name: value for name, value in kwargs.items() if name not in names})


def allow_assignment(tokenizer_class: type, *names: str) -> None:
    """Loaders and training scripts assign the special tokens that this class has as fixed properties."""
    follow_assignments(tokenizer_class, names)


def list_every_id(tokenizer_class: type) -> None:
    """Special ids decode to "" and collapse into one entry of `get_vocab`, whose length gives a new token its id."""

    @wrap(tokenizer_class, "get_vocab")
    def _(original: Function, self: Any) -> dict[str, int]:
        vocabulary, pieces = original(self), self.tokenizer
        vocabulary.pop("", None)
        for index in set(range(self.vocab_size)).difference(vocabulary.values()):
            name = pieces.index_special_tokens.get(index) or pieces.sp_model.IdToPiece(index)
            # ChatGLM2's "sop" and "eop" are ordinary pieces as well.
            vocabulary[f"<{name}:{index}>" if name in vocabulary else name] = index
        return vocabulary


def decode_padding_rows(tokenizer_class: type) -> None:
    """sentencepiece raises on -100, and on the ids of the rows that pad the output layer."""

    @wrap(tokenizer_class, "_convert_id_to_token")
    def _(original: Function, self: Any, index: int) -> str:
        return original(self, index) if 0 <= index < self.vocab_size else ""


def supply_batch_encode_plus(tokenizer_class: Any) -> None:
    """transformers 5 dropped the method that `chat` and `stream_chat` encode with."""

    def batch_encode_plus(self: Any, batch: list[Any], **kwargs: Any) -> Any:
        first, second = zip(*(item if isinstance(item, tuple) else (item, None) for item in batch))
        return self(list(first), list(second) if any(second) else None, **kwargs)

    if not hasattr(tokenizer_class, "batch_encode_plus"):
        tokenizer_class.batch_encode_plus = batch_encode_plus


def keep_special_tokens_in_text(tokenizer_class: type) -> None:
    """GLM-4 joins only byte tokens, and transformers 5 no longer takes the added ones out first."""

    @wrap(tokenizer_class, "convert_tokens_to_string")
    def _(original: Function, self: Any, tokens: list[Any]) -> str:
        added, parts = self.get_added_vocab(), []
        for is_added, run in itertools.groupby(tokens, key=added.__contains__):
            group = list(run)
            parts += group if is_added else [original(self, group)]
        return " ".join(filter(None, parts))  # spaced as transformers 4 does


def split_inside_words(tokenizer_class: type) -> None:
    """Baichuan marks its special tokens `single_word`, which transformers ignored until 4.34.

    From then until 5, `text + eos_token` ends in the pieces of "</s>", and a model trained on that never stops.
    """

    def drop_the_mark(tokenizer: Any) -> None:
        added = vars(tokenizer).get("_added_tokens_decoder", {})
        for index, token in added.items():
            if token.single_word and token.content in tokenizer.all_special_tokens:
                added[index] = AddedToken(**{**token.__getstate__(), "single_word": False})

    after_init(tokenizer_class, drop_the_mark)


def encode_from_copies(tokenizer_class: type) -> None:
    """Early ChatGLM-6B appends its markers to the caller's list, which transformers 5 passes twice."""

    @wrap(tokenizer_class, "build_inputs_with_special_tokens")
    def _(original: Function, self: Any, token_ids_0: list[int], token_ids_1: list[int] | None = None) -> list[int]:
        return original(self, list(token_ids_0), token_ids_1 and list(token_ids_1))


def take_markers_back(tokenizer_class: type, *names: str) -> None:
    """transformers 5 gathers `*_token` settings for its base class, and keeps them from the constructor."""

    @wrap(tokenizer_class, "__init__")
    def _(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
        gathered = kwargs.get("model_specific_special_tokens") or {}
        kwargs.update({name: str(gathered.pop(name)) for name in names if name in gathered})
        original(self, *args, **kwargs)


def save_own_settings(tokenizer_class: type, *names: str) -> None:
    """Saving leaves out what the base constructor was not given, and on transformers 5 `add_bos_token` too.

    The saved tokenizer would fall back to the class's defaults, and silently give other ids.
    """

    @wrap(tokenizer_class, "__init__")
    def _(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        self.own_settings = {name: kwargs[name] for name in names if name in kwargs}

    def record(tokenizer: Any, folder: Path, settings: dict[str, Any]) -> None:
        settings.update({name: getattr(tokenizer, name, value) for name, value in tokenizer.own_settings.items()})

    after_saving(tokenizer_class, "tokenizer_config.json", record)


def keep_token_types(tokenizer_class: Any) -> None:
    """transformers 5 took `token_type_ids` out of the default, and some models add an embedding for them."""
    tokenizer_class.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]


def keep_pipeline(tokenizer_class: Any, *settings: str) -> None:
    """transformers 5 hands a class with its own constructor a bare vocabulary, so that text is split otherwise."""
    convert = getattr(PreTrainedTokenizerFast, "convert_to_native_format", None)
    if convert is None:
        return

    slow_class, load = vars(tokenizer_class).get("slow_tokenizer_class"), tokenizer_class.from_pretrained.__func__

    def convert_whole(**kwargs: Any) -> dict[str, Any]:
        if not kwargs.get("tokenizer_file"):
            return {**kwargs, **convert(**kwargs), "is_converted": True}
        # Beside a tokenizer.json, the library also keeps these settings from the constructor.
        path = Path(kwargs["tokenizer_file"]).with_name("tokenizer_config.json")
        saved = json.loads(path.read_bytes()) if path.exists() else {}
        return {name: saved[name] for name in settings if name in saved} | kwargs

    tokenizer_class.convert_to_native_format = staticmethod(convert_whole)

    def fast_if_right(cls: type, *args: Any, **kwargs: Any) -> Any:
        """Early releases of 5 convert a sentencepiece model wrongly, whichever class asks."""
        fast = load(cls, *args, **kwargs)
        if not fast.init_kwargs.pop("is_converted", False) or slow_class is None:
            return fast
        slow = slow_class.from_pretrained(*args, **{"padding_side": fast.padding_side, **kwargs})
        return fast if fast.encode(SAMPLE) == slow.encode(SAMPLE) else slow

    tokenizer_class.from_pretrained = classmethod(fast_if_right)


def remember_vocab_file(tokenizer_class: type) -> None:
    """`save_vocabulary` copies `self.vocab_file`, which ChatGLM2's first revisions do not set."""

    @wrap(tokenizer_class, "__init__")
    def _(original: Function, self: Any, vocab_file: str, *args: Any, **kwargs: Any) -> None:
        original(self, vocab_file, *args, **kwargs)
        self.vocab_file = vocab_file
