"""What goes into a model, and what comes out."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import Tensor

from ...any_path import load_pieces_from_any_path
from ...import_hook import when_imported

ROWS_AT_ONCE = 64  # of logits, each as long as the vocabulary


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    import transformers

    when_imported("sentencepiece", load_pieces_from_any_path)  # our scratch folders may have Chinese in their paths
    return transformers.AutoTokenizer.from_pretrained(
        str(folder), trust_remote_code=trust_remote_code, local_files_only=True
    )


def marks_round_a_text(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before every text, and those that it puts after."""
    bare, marked = (tokenizer("a", add_special_tokens=marks)["input_ids"] for marks in (False, True))
    at = next((at for at in range(len(marked)) if marked[at : at + len(bare)] == bare), 0)
    return marked[:at], marked[at + len(bare) :]


def divergences(exact: Tensor, approximate: Tensor) -> list[float]:
    """The KL of each row of logits, in nats."""
    found = []
    for one, other in zip(exact.split(ROWS_AT_ONCE), approximate.split(ROWS_AT_ONCE)):
        one, other = one.log_softmax(-1), other.log_softmax(-1)
        found += (one.exp() * (one - other)).sum(-1).tolist()
    return found
