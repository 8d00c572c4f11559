"""Write glm_doctor/report/pasting/library_words.txt, which a Markdown report may quote besides glm-doctor's own words.

    python tools/record_words.py

Run it on the `current` stack. It takes the words that several error messages of Python and of the libraries share, the
system's error messages, the modules that are imported, and the names that many files use.
"""

import errno
import os
import re
import signal
import sysconfig
import textwrap
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

from glm_doctor.knowledge.libraries import LIBRARIES
from glm_doctor.report.pasting.vocabulary import LIBRARY_WORDS, WORD, is_identifier

QUOTED_LIBRARIES = (*LIBRARIES, "huggingface_hub", "safetensors", "numpy")
RAISE = re.compile(r"""(?:raise [\w.]+|\.error)\(\s*((?:f?(?:"[^"\n]*"|'[^'\n]*')\s*)+)""")
IMPORT = re.compile(r"^ *(?:import (?=[\w.]+(?: as \w+)?$)|from (?=[\w.]+ import ))(\w+)", re.M)
FILES_WITH_A_WORD = 3
FILES_WITH_A_NAME = {"peft": 3, "accelerate": 4, "bitsandbytes": 4, "transformers": 15, "torch": 30}
FILES_OF_SETTINGS = ("training_args.py", "configuration_utils.py", "quantization_config.py")
# Printed by C code, which is not read here.
NATIVE = """subscriptable iterable callable unhashable operand concatenate positional indentation indent unindent codec
ordinal division recursion exceeded dumped core segmentation aborted illegal instruction unrecognized choice singleton
multiplied triggered asynchronously peer watchdog collective unpack unterminated literal delimiter
expecting multibyte"""

# Packages that GLM's demos and trainers import, and the libraries do not.
PACKAGES = """gradio streamlit fastapi uvicorn modelscope vllm sglang langchain llamafactory swift jieba mdtex2html
loguru typer sse_starlette rouge_chinese xformers unsloth ollama openai zhipuai swanlab"""


def main() -> None:
    words = {*NATIVE.split(), *PACKAGES.split()}
    words.update(WORD.findall(" ".join(map(os.strerror, errno.errorcode)).lower()))
    words.update(name.name for name in signal.Signals)
    in_messages = Counter()
    folders = {name: Path(find_spec(name).origin).parent.rglob("*.py") for name in QUOTED_LIBRARIES}
    for library, files in {**folders, "python": Path(sysconfig.get_path("stdlib")).glob("*.py")}.items():
        names = Counter()
        for file in files:
            source = file.read_text(encoding="utf-8", errors="replace")
            messages = re.sub(r"\{[^}]*\}|\\.", " ", " ".join(RAISE.findall(source)))
            in_messages.update({word if is_identifier(word) else word.lower() for word in WORD.findall(messages)})
            words.update(IMPORT.findall(source) if library != "python" else [file.stem])
            identifiers = set(filter(is_identifier, WORD.findall(source)))
            names.update(identifiers)
            if file.name in FILES_OF_SETTINGS:
                words.update(identifiers)
        if library in FILES_WITH_A_NAME:
            words.update(name for name, count in names.items() if count >= FILES_WITH_A_NAME[library])
    words.update(word for word, count in in_messages.items() if count >= FILES_WITH_A_WORD)
    kept = sorted(word for word in words if not word[0].isdigit())
    LIBRARY_WORDS.write_text(textwrap.fill(" ".join(kept), 120) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
