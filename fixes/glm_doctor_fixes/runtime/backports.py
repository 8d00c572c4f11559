"""What GLM-4's tokenizer takes from transformers 4.34 and later, for the releases before."""

from __future__ import annotations

import functools
import importlib
import inspect
import json
from typing import Any

from transformers import AddedToken, PreTrainedTokenizer

from .patching import Function, wrap


def read_added_tokens(tokenizer_class: Any) -> None:
    """The special tokens and their ids are in `added_tokens_decoder`, a setting that early releases pass over."""
    if hasattr(PreTrainedTokenizer, "added_tokens_decoder"):
        return

    @wrap(tokenizer_class, "__init__")
    def _(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        for index, token in kwargs.get("added_tokens_decoder", {}).items():
            self.added_tokens_decoder[int(index)] = token["content"]
            self.added_tokens_encoder[token["content"]] = int(index)
        self.unique_no_split_tokens = sorted(self.added_tokens_encoder)
        self._create_trie(self.unique_no_split_tokens)

    load = tokenizer_class._from_pretrained.__func__

    def load_as_later_releases_do(cls: type, files: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        # added_tokens.json repeats those tokens, and this release would refuse to add them twice.
        tokenizer = load(cls, {**files, "added_tokens_file": None}, *args, **kwargs)
        # As plain strings, special tokens would swallow the line breaks beside them.
        special = map(str, tokenizer._additional_special_tokens)
        tokenizer._additional_special_tokens = [AddedToken(token, lstrip=False, rstrip=False) for token in special]
        return tokenizer

    tokenizer_class._from_pretrained = classmethod(load_as_later_releases_do)

    @wrap(tokenizer_class, "_add_tokens")
    def _(original: Function, self: Any, *args: Any, **kwargs: Any) -> int:
        self.is_adding = True
        try:
            return original(self, *args, **kwargs)
        finally:
            del self.is_adding

    @wrap(tokenizer_class, "_convert_token_to_id")
    def _(original: Function, self: Any, token: Any) -> int | None:
        try:
            return original(self, token)
        except KeyError:
            if "is_adding" in vars(self):
                return None  # how `add_tokens` tells that a token is new; elsewhere, it would end up among the ids
            raise


def supply_chat_template(tokenizer_class: Any) -> None:
    """`apply_chat_template` came in transformers 4.34, and its `return_dict` in 4.38."""
    existing = getattr(tokenizer_class, "apply_chat_template", None)
    if existing is None or "return_dict" not in inspect.signature(existing).parameters:
        tokenizer_class.apply_chat_template = apply_chat_template


def apply_chat_template(
    self: Any,
    conversation: list[dict[str, Any]],
    chat_template: str | None = None,
    add_generation_prompt: bool = False,
    tokenize: bool = True,
    return_dict: bool = False,
    **encoding_options: Any,
) -> Any:
    """Render a conversation with the tokenizer's template, and encode it unless `tokenize` is off."""
    template = chat_template or getattr(self, "chat_template", None) or self.init_kwargs.get("chat_template")
    if not template:
        raise ValueError("tokenizer_config.json has no chat_template")
    environment = importlib.import_module("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    text = environment.from_string(template).render(
        messages=conversation, add_generation_prompt=add_generation_prompt, **self.special_tokens_map
    )
    if not tokenize:
        return text
    encoded = self(text, add_special_tokens=False, **encoding_options)
    return encoded if return_dict else encoded["input_ids"]
