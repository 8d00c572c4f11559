"""The rehearsal's process. It works in the folder that holds the twin, and answers through files there."""

from __future__ import annotations

import gc
import json
import sys
import traceback
from pathlib import Path

from glm_doctor_quant import load_pieces_from_any_path, when_imported
from glm_doctor_quant.common.text import DoctorError, Language
from glm_doctor_quant.common.towers import tower_config

from .checks import NotTestableError, WrongResultError

STAGES = ("tokenize", "load", "generate", "lora", "image", "p-tuning", "merge", "quantize", "save-reload")


def stages_of(twin: Path) -> list[str]:
    takes_images = tower_config(json.loads((twin / "config.json").read_text()))
    return [name for name in STAGES if name != "image" or takes_images]


def main(language: Language, trust_remote_code: bool, is_path_on_trial: bool) -> None:
    gc.disable()  # collecting takes a fifth of the time that the libraries need to import
    if not is_path_on_trial:  # the model is not to blame for Chinese in the twin's path
        when_imported("sentencepiece", load_pieces_from_any_path)
    from . import stages
    from .image_stage import image
    from .tokenizer_stage import tokenize
    from .twin_model import Twin

    twin = Twin(Path("twin").absolute(), trust_remote_code)
    functions = {**vars(stages), "tokenize": tokenize, "image": image}
    loads = True
    for name in stages_of(twin.folder):
        try:
            if not loads:
                raise NotTestableError("the model does not load", "模型无法加载")
            compared = functions[name.replace("-", "_")](twin)
            outcome = {"status": "passed", "note": compared(language)}
        except NotTestableError as reason:
            outcome = {"status": "not-testable", "note": reason.text(language)}
        except WrongResultError as wrong:
            outcome = {"status": "failed", "note": wrong.text(language), "id": wrong.id}
        except DoctorError as refusal:
            Path("refusal").write_text(json.dumps([refusal.text.en, refusal.text.zh]))
            return
        except Exception as error:
            note = f"{type(error).__name__}: {error}".splitlines()[0]
            outcome = {"status": "failed", "note": note, "traceback": traceback.format_exc()}
            loads = name != "load"
        with Path("outcomes").open("a") as outcomes:
            print(json.dumps(outcome), file=outcomes)
        gc.collect()
        gc.freeze()


if __name__ == "__main__":
    main("zh" if sys.argv[1] == "zh" else "en", "trust" in sys.argv[2:], "path" in sys.argv[2:])
