"""Turn a conversation into the ids that a model sees, and mark those that it is trained on."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby, takewhile
from typing import Any, NamedTuple

from glm_doctor_quant.common.families import families_of

Message = dict[str, Any]
NEXT_QUESTION = {"role": "user", "content": "?"}


class Sample(NamedTuple):
    ids: list[int]
    scored: list[bool]  # for each id, whether the model should predict it


def conversation(*texts: str) -> list[Message]:
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


def common_start(one: Sequence[int], other: Sequence[int]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other)))


class Chat:
    def __init__(self, tokenizer: Any, config: dict[str, Any]) -> None:
        self.tokenizer = tokenizer
        self.has_template = bool(getattr(tokenizer, "chat_template", None)) and hasattr(
            tokenizer, "apply_chat_template"
        )
        prompts = [family.prompt for family in families_of(config) if hasattr(tokenizer, family.prompt.builder)]
        self.builder = getattr(tokenizer, prompts[-1].builder) if prompts else None
        stops = prompts[-1].stops if prompts else ()  # the model's own `chat` passes these to `generate`
        self.own_stops: list[int] = tokenizer.convert_tokens_to_ids([*stops])
        added = (token for token in tokenizer.get_added_vocab() if token.startswith(("<", "[")))
        tokens = (*added, *tokenizer.all_special_tokens, *stops)
        self.special = {tokenizer.convert_tokens_to_ids(token): token for token in tokens}

    @property
    def has_format(self) -> bool:
        return self.has_template or self.builder is not None

    @cached_property
    def after_an_answer(self) -> list[int]:
        """What follows an answer's text when `NEXT_QUESTION` comes after it, from the token that ends the turn on."""
        if not self.has_format:
            return []
        one, other = (self.prompt([*conversation("Hi", answer), NEXT_QUESTION]) for answer in ("yes", "no"))
        following = one[len(one) - common_start(one[::-1], other[::-1]) :]
        return next((following[place:] for place, id in enumerate(following[:4]) if id in self.special), [])

    @property
    def end(self) -> int | None:
        """The token that ends a turn."""
        return self.after_an_answer[0] if self.after_an_answer else self.tokenizer.eos_token_id

    @cached_property
    def writes_the_end(self) -> bool:
        """Whether the template ends the last answer too. GLM's leave that to the training code."""
        return self.has_template and self.end in self._by_template(conversation("Hi", "yes"), False)[-3:]

    def plain(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False)["input_ids"])

    def can_read(self, text: str) -> bool:
        """A vocabulary that was made for one task may have no tokens for a language."""
        try:
            ids = self.plain(text)
        except Exception:
            return False
        return ids.count(self.tokenizer.unk_token_id) < len(ids) / 4

    def prompt(self, messages: list[Message]) -> list[int]:
        """Up to where the model starts its answer."""
        if self.has_template:
            return self._by_template(messages, True)
        *history, last = messages
        texts = [message["content"] for message in messages]
        if self.builder is None:
            return list(self.tokenizer("\n".join(texts))["input_ids"])
        if "role" in inspect.signature(self.builder).parameters:
            return self.builder(last["content"], history, last["role"])["input_ids"][0].tolist()
        turns = [message["content"] for message in history if message["role"] != "system"]
        return list(self.tokenizer(self.builder(last["content"], [*zip(turns[::2], turns[1::2])]))["input_ids"])

    def sample(self, messages: list[Message]) -> Sample:
        """The last message is an answer. Each answer is trained with its end token; without one, only the last."""
        if not self.after_an_answer:
            prompt, answer = self.prompt(messages[:-1]), self.plain(messages[-1]["content"])
            if self.end is not None and answer[-1:] != [self.end]:
                answer.append(self.end)
            return Sample(prompt + answer, [False] * len(prompt) + [True] * len(answer))
        ids = self._through_the_answer(messages)
        scored = [False] * len(ids)
        for turn, message in enumerate(messages):
            if turn and message["role"] == "assistant":
                start = common_start(self.prompt(messages[:turn]), ids)
                stop = min(len(self._through_the_answer(messages[: turn + 1])), len(ids))
                scored[start:stop] = [True] * (stop - start)
        return Sample(ids, scored)

    def shown(self, ids: Sequence[int]) -> str:
        """With the special tokens, which some tokenizers leave out of a decoded text."""
        runs = groupby(ids, self._marker)
        return "".join(marker * len([*run]) if marker else self.tokenizer.decode([*run]) for marker, run in runs)

    def _marker(self, id: int) -> str:
        if id in self.special or self.tokenizer.decode([id]):
            return self.special.get(id, "")
        return str(self.tokenizer.convert_ids_to_tokens(id)).strip("▁")  # which is only a blank

    def _through_the_answer(self, messages: list[Message]) -> list[int]:
        ids = self.prompt([*messages, NEXT_QUESTION])
        return ids[: len(ids) - len(self.after_an_answer) + 1]

    def _by_template(self, messages: list[Message], for_an_answer: bool) -> list[int]:
        tools = {"tools": messages[0]["tools"]} if "tools" in messages[0] else {}
        text = self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=for_an_answer, **tools
        )
        return self.plain(text)
