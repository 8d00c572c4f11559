"""A log to findings: `excerpt` bounds it, `text` finds clues, `ending` finds what failed, and `findings` ranks them.

`described` finds the symptoms that a person gives in words.
"""

from .excerpt import read_log
from .findings import confirm, explain_log

__all__ = ["confirm", "explain_log", "read_log"]
