"""Special tokens that a script assigns, on a tokenizer whose class has them as fixed properties."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from transformers import AddedToken, PreTrainedTokenizer

from .patching import Function, wrap
from .saving import after_saving

# The setting that names the assigned tokens. A value that it does not name was saved while assignments were ignored,
# so the model was not trained with it.
RECORD = "assigned_special_tokens"


def follow_assignments(tokenizer_class: Any, names: tuple[str, ...]) -> None:
    """Each of `names`, and its id, is the class's own until it is assigned."""
    fixed = [name for name in names if name in vars(tokenizer_class)]
    # From 4.47 the library goes round the setters of later ChatGLM3, and splits text at the tokens in its settings.
    bypassed = [name for name in fixed if vars(tokenizer_class)[name].fset and not hasattr(PreTrainedTokenizer, name)]
    for name in names:
        _read_assigned(tokenizer_class, name)

    @wrap(tokenizer_class, "__setattr__")
    def _(original: Function, self: Any, key: str, value: Any) -> None:
        name = key.removesuffix("_id")
        if name not in self.SPECIAL_TOKENS_ATTRIBUTES or not name.endswith("_token"):
            return original(self, key, value)
        token = value if key == name or value is None else _token_of(self, int(value))
        if name in names and "_assigned" in vars(self):
            _assign(self, name, token)
        elif name not in fixed:  # what loading assigns to the others is a saved value
            _tell_library(self, name, token)

    @wrap(tokenizer_class, "__init__")
    def _(original: Function, self: Any, *args: Any, is_loading: bool = False, **kwargs: Any) -> None:
        given = {name: kwargs[name] for name in names if name in kwargs}
        self._saved = {name: given.get(name) for name in kwargs.pop(RECORD, ()) if name in names}
        original(self, *args, **{key: value for key, value in kwargs.items() if key not in fixed})
        self._defaults = {key: getattr(self, key) for name in names for key in (name, f"{name}_id")}
        for name in bypassed:
            if str(given.get(name)) == self._defaults[name]:
                _tell_library(self, name, given[name])
                self.add_tokens([given[name]], special_tokens=True)
        if not is_loading:
            self._assigned = {}
            _add(self, given)

    load = tokenizer_class.from_pretrained.__func__

    def from_pretrained(cls: type, *args: Any, **kwargs: Any) -> Any:
        keys = [key for name in names for key in (name, f"{name}_id") if key in kwargs]
        given = {key: kwargs.pop(key) for key in keys}
        tokenizer = load(cls, *args, is_loading=True, **kwargs)
        tokenizer._assigned = {}
        for name, token in tokenizer._saved.items():
            setattr(tokenizer, name, token)
        _add(tokenizer, given)
        return tokenizer

    tokenizer_class.from_pretrained = classmethod(from_pretrained)

    def record(tokenizer: Any, folder: Path, settings: dict[str, Any]) -> None:
        if tokenizer._assigned:
            settings.update({**tokenizer._assigned, RECORD: sorted(tokenizer._assigned)})

    after_saving(tokenizer_class, "tokenizer_config.json", record)

    if hasattr(tokenizer_class, "get_command"):

        @wrap(tokenizer_class, "get_command")
        def _(original: Function, self: Any, token: str) -> int:
            """ChatGLM ends a pair of texts with `get_command("<eos>")`."""
            name = {"<eos>": "eos_token", "<pad>": "pad_token"}.get(token)
            return getattr(self, f"{name}_id") if vars(self).get("_assigned", {}).get(name) else original(self, token)


def _read_assigned(tokenizer_class: Any, name: str) -> None:
    def install(key: str, read_assigned: Function) -> None:
        own = getattr(tokenizer_class, key, None)

        def read(self: Any) -> Any:
            if name in vars(self).get("_assigned", ()):
                return read_assigned(self, self._assigned[name])
            return own.fget(self) if own else self.__getattr__(key)  # from 4.47 the library has no such properties

        setattr(tokenizer_class, key, property(read))

    install(name, lambda tokenizer, token: token)
    install(f"{name}_id", lambda tokenizer, token: _id_of(tokenizer, name, token))


def _assign(tokenizer: Any, name: str, token: Any) -> None:
    if isinstance(token, str):
        token = AddedToken(token, lstrip=False, rstrip=False, normalized=False)
    if token is not None and not isinstance(token, AddedToken):
        raise ValueError(f"{name} must be a string, not {token!r}. To give an id, assign {name}_id.")
    # A new dict, because a copy of the tokenizer shares the old one.
    tokenizer._assigned = {**tokenizer._assigned, name: None if token is None else str(token)}
    _tell_library(tokenizer, name, token)
    if _is_new(tokenizer, token) and _is_known(tokenizer, str(token)):
        tokenizer.add_tokens([token], special_tokens=True)  # so that text that holds it gives its id


def _add(tokenizer: Any, given: dict[str, Any]) -> None:
    """As with any tokenizer, a token that is given to the constructor joins the vocabulary."""
    for key, value in given.items():
        if value is None:
            continue
        setattr(tokenizer, key, value)
        if not key.endswith("_id") and _is_new(tokenizer, value):
            tokenizer.add_special_tokens({key: value})


def _tell_library(tokenizer: Any, name: str, token: Any) -> None:
    """It keeps a list of its own, for `skip_special_tokens` and chat templates."""
    if hasattr(PreTrainedTokenizer, name):
        getattr(PreTrainedTokenizer, name).fset(tokenizer, token)
    else:
        PreTrainedTokenizer.__setattr__(tokenizer, name, token)


def _is_new(tokenizer: Any, token: Any) -> bool:
    """`pad_token = eos_token` must not change how text is split."""
    return token is not None and str(token) not in tokenizer._defaults.values()


def _is_known(tokenizer: Any, token: str) -> bool:
    """sentencepiece gives any other text the id of `<unk>`, which is what no text at all gets."""
    return token == "<unk>" or tokenizer.convert_tokens_to_ids(token) != tokenizer._convert_token_to_id("")


def _id_of(tokenizer: Any, name: str, token: str | None) -> int | None:
    if token is None:
        return None
    index = tokenizer.convert_tokens_to_ids(token)
    if index != tokenizer._defaults[f"{name}_id"] and not _is_known(tokenizer, token):
        raise ValueError(
            f"The {name} {token!r} is not in the vocabulary, so it has no id. "
            f"Add it with tokenizer.add_special_tokens({{{name!r}: {token!r}}})."
        )
    return index


def _token_of(tokenizer: Any, index: int) -> str:
    """`convert_ids_to_tokens` gives "" for these tokenizers' special ids."""
    for token, candidate in tokenizer.get_vocab().items():
        if candidate == index and tokenizer.convert_tokens_to_ids(token) == index:
            return token
    raise ValueError(f"No token of this tokenizer has the id {index}.")
