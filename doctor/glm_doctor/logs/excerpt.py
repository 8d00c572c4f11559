"""Read a log of any length in fixed memory, keeping its start, its end, and what lies around each clue."""

from __future__ import annotations

import re
from collections import defaultdict, deque
from typing import IO

from glm_doctor_quant.common.decoding import decode

from ..signatures import SIGNATURES
from .errors import HEADER
from .text import anchor, squeeze

BLOCK = 32 << 10
WHOLE_BLOCKS = 16  # at each end
WORD_BYTES = 8
ESCAPE = re.compile(rb"\x1b\[[0-9;?]{0,30}[A-Za-z]")


def read_log(stream: IO[bytes]) -> str:
    kept = dict(enumerate(stream.read(BLOCK) for _ in range(WHOLE_BLOCKS)))
    recent = deque(kept.items(), maxlen=WHOLE_BLOCKS)
    first: dict[bytes, list[tuple[int, bytes]]] = {}
    last: dict[bytes, list[tuple[int, bytes]]] = {}
    seen: set[bytes] = set()
    sieve = None  # a short log needs none
    while block := stream.read(BLOCK):
        sieve = sieve or _Sieve()
        previous = recent[-1]
        recent.append((previous[0] + 1, block))
        for text in seen:
            last[text].append(recent[-1])
        seen = sieve.anchors_in(previous[1][-1024:] + block)
        for text in seen:
            last[text] = [previous, recent[-1]]
            first.setdefault(text, last[text])
    for blocks in (recent, *first.values(), *last.values()):
        kept.update(blocks)
    data = b"".join(_without_seams(number, kept) for number in sorted(kept))
    try:
        return decode(data)
    except UnicodeError:  # ranks that write at once cut characters in half, and charset-normalizer allows no damage
        return data.decode(errors="replace")


def _without_seams(number: int, kept: dict[int, bytes]) -> bytes:
    """The block, less any line that a gap cuts through: half a character would spoil the decoding."""
    block = kept[number]
    start = block.find(b"\n") + 1 if number > 0 and number - 1 not in kept else 0
    end = block.rfind(b"\n") + 1 if number + 1 not in kept and number < max(kept) else 0
    return block[start : end or None]


class _Sieve:
    """Looks for hundreds of texts in one pass: wherever a text of 15 bytes lies, it covers one aligned word of 8."""

    def __init__(self) -> None:
        anchors = {
            squeeze(HEADER.pattern),
            *(anchor(clue) for signature in SIGNATURES.values() for clue in signature.log),
        }
        self.short = {text for text in anchors if len(text) < 2 * WORD_BYTES - 1}
        self.by_word: dict[int, set[bytes]] = defaultdict(set)
        for text in anchors - self.short:
            for shift in range(WORD_BYTES):
                self.by_word[_words(text[-WORD_BYTES - shift :])[0]].add(text)
        self.words = frozenset(self.by_word)

    def anchors_in(self, block: bytes) -> set[bytes]:
        letters = squeeze(ESCAPE.sub(b"", block))
        suspects = self.short.union(*(self.by_word[word] for word in self.words.intersection(_words(letters))))
        return {text for text in suspects if text in letters}


def _words(data: bytes) -> memoryview:
    return memoryview(data)[: len(data) // WORD_BYTES * WORD_BYTES].cast("Q")
