"""The rehearsal's process. It works in the folder that holds the twin, and answers through files there."""

from __future__ import annotations

import gc
import json
import sys
import traceback
from dataclasses import asdict
from pathlib import Path

from glm_doctor_quant.common.text import DoctorError, Language

from .checks import NotTestableError, WrongResultError
from .outcome import STAGES, Outcome


def main(language: Language, trust_remote_code: bool) -> None:
    gc.disable()  # collecting takes a fifth of the time that the libraries need to import
    from .stages import BY_NAME
    from .twin_model import Twin

    twin = Twin(Path("twin").absolute(), trust_remote_code)
    loads = True
    for name in STAGES:
        try:
            if not loads:
                raise NotTestableError("the model does not load", "模型无法加载")
            outcome = Outcome(name, "passed", BY_NAME[name](twin)(language))
        except NotTestableError as reason:
            outcome = Outcome(name, "not-testable", reason.text(language))
        except WrongResultError as wrong:
            outcome = Outcome(name, "failed", wrong.text(language), id=wrong.id)
        except DoctorError as refusal:
            Path("refusal").write_text(json.dumps([refusal.text.en, refusal.text.zh]))
            return
        except Exception as error:
            outcome = Outcome(
                name, "failed", f"{type(error).__name__}: {error}".splitlines()[0], traceback.format_exc()
            )
            loads = name != "load"
        with Path("outcomes").open("a") as outcomes:
            print(json.dumps(asdict(outcome)), file=outcomes)
        gc.collect()
        gc.freeze()


if __name__ == "__main__":
    main("zh" if sys.argv[1] == "zh" else "en", "trust" in sys.argv[2:])
