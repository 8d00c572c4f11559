"""Which language the user reads."""

import locale
import os
from contextlib import suppress

from glm_doctor_quant.common.text import Language


def default_language() -> Language:
    name = next(filter(None, map(os.environ.get, ("LC_ALL", "LC_MESSAGES", "LANG"))), "")
    with suppress(ValueError):
        name = name or locale.getlocale()[0] or ""  # Windows sets no variable, and says "Chinese (Simplified)_China"
    return "zh" if name.lower().startswith(("zh", "chinese")) else "en"
