"""Words for users, in both languages, and the error that carries them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Language = Literal["en", "zh"]


@dataclass(frozen=True)
class Text:
    en: str
    zh: str

    def __call__(self, language: Language) -> str:
        return self.zh if language == "zh" else self.en

    def format(self, **values: object) -> Text:
        """Fill in both languages. A value that is a Text gives each its own."""

        def fill(language: Language) -> str:
            filled = {name: value(language) if isinstance(value, Text) else value for name, value in values.items()}
            return self(language).format(**filled)

        return Text(fill("en"), fill("zh"))


def verbatim(words: object) -> Text:
    """Code, names and numbers, which read the same in both languages."""
    return Text(str(words), str(words))


class DoctorError(Exception):
    """glm-doctor cannot do its job. The message names the file and the cause."""

    def __init__(self, en: str, zh: str) -> None:
        super().__init__(en)
        self.text = Text(en, zh)
