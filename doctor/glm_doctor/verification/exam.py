"""The samples that every model is run on, and the scores that a model gets on them."""

from __future__ import annotations

import math
from statistics import fmean

from glm_doctor_quant.checkpoint.measuring import Outputs, marks_round_a_text

from .chat import Chat, Sample, conversation

TEXTS = {
    "english": (
        "When the rain stopped, Anna opened the window and looked out at the street. A few children were playing in "
        "the park on the other side of the road, and an old man was walking his dog. She made a cup of tea, sat down "
        "at the kitchen table, and began to write a letter to her brother."
    ),
    "chinese": (
        "今天早上，我和几个朋友一起去公园散步。天气很好，有的人在跑步，有的人在打太极拳。中午，我们在附近的一家饭店吃了"
        "午饭。大家都觉得，虽然平时工作很忙，但是也应该多锻炼身体。下午，我们坐地铁回家，约好下个星期再见面。"
    ),
}
CHAT = conversation("What is the capital of France? Answer in one short sentence.", "The capital of France is Paris.")
TEXT_TOKENS = 64
CONTEXT = 6  # tokens at the start, which nothing can predict
REPEATED = 14  # tokens of the English text, which come again after it
# In bits a byte of these texts, so that the size of a vocabulary does not count. GPT-2 needs 0.7 for the English one.
FLUENT = 1.3


class Exam:
    def __init__(self, chat: Chat | None, data: list[Sample], vocabulary: int, positions: int) -> None:
        self.chat = chat
        self.text_tokens = min(TEXT_TOKENS, positions // 2)  # with its marks and its repetition, it fits a toy
        self.samples: list[Sample] = []
        self.parts: dict[str, list[int]] = {}  # the indices of each part's samples
        self.bytes: dict[str, int] = {}  # that the scored tokens of each text stand for
        for name, text in TEXTS.items():
            if chat and chat.can_read(text):
                self._add_text(chat, name, text)
        if chat and chat.has_format and self.parts and len((sample := chat.sample(CHAT)).ids) <= positions:
            self._add("chat", sample)
        if not self.parts:  # any ids show overflow and drift
            ids = [vocabulary * place // self.text_tokens for place in range(1, self.text_tokens)]
            self._add("ids", Sample(ids, [True] * len(ids)))
        self.general = [*self.parts]
        self._add(
            "data", *(Sample(ids[:positions], scored[:positions]) for ids, scored in data if any(scored[1:positions]))
        )

    def scored(self, values: dict[int, list[float]], *parts: str) -> list[float]:
        """Of a value for each token after the first, those of the tokens that count."""
        indices = (index for part in parts for index in self.parts[part])
        return [
            value for index in indices for value, counts in zip(values[index], self.samples[index].scored[1:]) if counts
        ]

    def loss(self, outputs: Outputs, part: str) -> float:
        return fmean(self.scored(outputs.losses, part))

    def bits_a_byte(self, outputs: Outputs) -> dict[str, float]:
        return {name: sum(self.scored(outputs.losses, name)) / math.log(2) / size for name, size in self.bytes.items()}

    def best_language(self, outputs: Outputs) -> str | None:
        """None for a model that is fluent in neither."""
        bits = self.bits_a_byte(outputs)
        return min((name for name in bits if bits[name] < FLUENT), key=bits.__getitem__, default=None)

    def copies(self, outputs: Outputs) -> bool:
        """Whether it predicts a text that it has just seen, as a trained model does in any language."""
        losses = outputs.losses[self.parts["english"][0]][-(REPEATED - 4) :]
        return fmean(losses) < fmean(self.scored(outputs.losses, "english")) / 3

    def chance_of_ending(self, outputs: Outputs) -> float:
        """After a complete answer."""
        return math.exp(-outputs.losses[self.parts["chat"][0]][-1])

    def _add(self, part: str, *samples: Sample) -> None:
        self.parts[part] = [*range(len(self.samples), len(self.samples) + len(samples))]
        self.samples += samples

    def _add_text(self, chat: Chat, name: str, text: str) -> None:
        before, after = marks_round_a_text(chat.tokenizer)
        ids = chat.plain(text)[: self.text_tokens]
        # Marks after a text, other than its end, are ChatGLM-6B's: its answer begins there.
        start = before + ids[:CONTEXT] + [id for id in after if id != chat.tokenizer.eos_token_id]
        rest, again = ids[CONTEXT:], ids[CONTEXT:][:REPEATED] if name == "english" else []
        scored = [False] * len(start) + [True] * len(rest) + [False] * len(again)
        self._add(name, Sample(start + rest + again, scored))
        self.bytes[name] = len(chat.tokenizer.decode(rest).encode())
