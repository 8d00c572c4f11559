"""The ids that llama.cpp makes of a text or a conversation, from a file's own vocabulary and template."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from gguf import TokenType

from ....common.families import BYTE_LEVEL_KIND, SENTENCEPIECE_KIND
from ...files.tensors import DamagedError
from .llama_cpp import CUTTINGS, DEFAULT_IDS, ENDING_ROLES, ENDING_TOKENS

PREFIX = "tokenizer.ggml."
FOUND_IN_RAW_TEXT = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
TRAINING_TAG = re.compile(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})")  # a block that prints its content


class GgufTokenizer:
    """It has the few methods of transformers' tokenizers that `verify` calls."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.stated = {name.removeprefix(PREFIX): settings[name] for name in settings if name.startswith(PREFIX)}
        self.kind, self.pre = str(self.stated.get("model")), str(self.stated.get("pre", ""))
        self.tokens: list[str] = self._listed("tokens", str, [])
        self.types: list[int] = self._listed("token_type", int, [TokenType.NORMAL] * len(self))
        self.scores: list[float] = self._listed("scores", (int, float), [0.0] * len(self))
        self.merges: list[str] = self._listed("merges", str, [])
        self.chat_template = settings.get("tokenizer.chat_template")
        self.ids = {token: id for id, token in enumerate(self.tokens)}
        self.cutting = CUTTINGS.get(self.pre) if self.kind == BYTE_LEVEL_KIND else None
        self.bos_token_id, self.eos_token_id, self.unk_token_id = map(self._id_for, ("bos", "eos", "unknown"))
        marked = (token for token, kind in zip(self.tokens, self.types) if kind in FOUND_IN_RAW_TEXT)
        self.all_special_tokens = [*filter(None, marked), *(token for token in ENDING_TOKENS if token in self.ids)]

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def is_known(self) -> bool:
        """Whether its way to cut a text is one of those here."""
        return self.kind == SENTENCEPIECE_KIND or self.cutting is not None

    @property
    def named_stops(self) -> set[int]:
        return {id for id in map(self._id_for, ENDING_ROLES) if id is not None}

    @property
    def stops(self) -> set[int]:
        return self.named_stops | {self.ids[token] for token in ENDING_TOKENS if token in self.ids}

    @property
    def marks(self) -> tuple[list[int], list[int]]:
        """The ids before and after every text."""
        by_default = self.cutting.adds_bos if self.cutting else self.kind == SENTENCEPIECE_KIND
        before = [self.bos_token_id] if self.stated.get("add_bos_token", by_default) else []
        after = [self.eos_token_id] if self.stated.get("add_eos_token") else []
        return [id for id in before if id is not None], [id for id in after if id is not None]

    def __call__(self, text: str, add_special_tokens: bool = True) -> dict[str, list[int]]:
        before, after = self.marks if add_special_tokens else ([], [])
        ids: list[int] = []
        for place, part in enumerate(self._special.split(text)):
            if place % 2:
                ids.append(self.ids[part])
            elif part:
                ids += self._by_scores(part) if self.kind == SENTENCEPIECE_KIND else self._by_merges(part)
        return {"input_ids": before + ids + after}

    def apply_chat_template(self, messages: list[dict[str, Any]], tokenize: bool = False, **values: Any) -> str:
        for role, id in (("bos", self.bos_token_id), ("eos", self.eos_token_id)):
            values[f"{role}_token"] = "" if id is None else self.tokens[id]
        return str(self._template.render(messages=messages, **values))

    def get_added_vocab(self) -> dict[str, int]:
        return {token: self.ids[token] for token in self.all_special_tokens}

    def convert_tokens_to_ids(self, tokens: Any) -> Any:
        return self.ids.get(tokens) if isinstance(tokens, str) else [*map(self.ids.get, tokens)]

    def decode(self, ids: Sequence[int]) -> str:
        from tokenizers import decoders

        pieces = [self.tokens[id] for id in ids]
        return (
            str(decoders.ByteLevel().decode(pieces))
            if self.kind == BYTE_LEVEL_KIND
            else "".join(pieces).replace("▁", " ")
        )

    def makes(self, token: str) -> bool:
        """Whether its merges join this token's letters into it."""
        return token in self.ids and self._merged(token) == [token]

    def _listed(self, name: str, kind: Any, default: list[Any]) -> list[Any]:
        values = self.stated.get(name) or default
        if (
            not isinstance(values, list)
            or len(values) < len(default)
            or not all(isinstance(one, kind) for one in values[:1])
        ):
            raise DamagedError(f"{PREFIX}{name} is too short, or of another type", f"{PREFIX}{name} 太短或类型有误")
        return values

    def _id_for(self, role: str) -> int | None:
        ids = self.stated.get(f"{role}_token_id"), DEFAULT_IDS.get(self.kind, {}).get(role)
        return next((id for id in ids if isinstance(id, int) and 0 <= id < len(self)), None)

    @cached_property
    def _special(self) -> re.Pattern[str]:
        longest_first = sorted(self.all_special_tokens, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    @cached_property
    def _ranks(self) -> dict[str, int]:
        return {merge: rank for rank, merge in reversed([*enumerate(self.merges)])}

    def _rank(self, left: str, right: str) -> float:
        if self.kind == BYTE_LEVEL_KIND:
            return self._ranks.get(f"{left} {right}", math.inf)
        return -self.scores[self.ids[left + right]] if left + right in self.ids else math.inf

    def _merged(self, word: str) -> list[str]:
        """Join the best pair of neighbours, the first among equals, until none is left."""
        parts = [*word]
        while ranks := [*map(self._rank, parts, parts[1:])]:
            if (best := min(ranks)) == math.inf:
                break
            place = ranks.index(best)
            parts[place : place + 2] = [parts[place] + parts[place + 1]]
        return parts

    def _by_scores(self, text: str) -> Iterator[int]:
        start = " " if self.stated.get("add_space_prefix", True) else ""
        for part in self._merged((start + text).replace(" ", "▁")):
            pieces = [part] if part in self.ids else [f"<0x{byte:02X}>" for byte in part.encode()]
            yield from (self.ids[piece] for piece in pieces if piece in self.ids)

    def _by_merges(self, text: str) -> Iterator[int]:
        from tokenizers import Regex, pre_tokenizers

        assert self.cutting
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.cutting.patterns]
        in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        for word, _ in pre_tokenizers.Sequence([*steps, in_bytes]).pre_tokenize_str(text):
            parts = [word] if self.cutting.takes_whole_words and word in self.ids else self._merged(word)
            pieces = (piece for part in parts for piece in ([part] if part in self.ids else part))
            yield from (self.ids[piece] for piece in pieces if piece in self.ids)

    @cached_property
    def _template(self) -> Any:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        jinja.globals |= {"raise_exception": _refuse, "strftime_now": datetime.now().strftime}
        return jinja.from_string(TRAINING_TAG.sub(r"\1with\2", str(self.chat_template)))


def _refuse(why: str) -> NoReturn:
    raise ValueError(why)
