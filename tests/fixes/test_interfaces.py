"""What is read from a library's source agrees with what Python makes of it."""

import importlib
import inspect
import sys

import pytest

from glm_doctor_fixes.libraries.definitions import Api
from glm_doctor_fixes.libraries.history import changes
from glm_doctor_fixes.libraries.installed import Installed
from glm_doctor_fixes.libraries.interfaces import assigned_texts, fields

LIBRARY = '''\
class Settings:
    """
    prose: not a field
    """

    size : int = 1

    @deprecate_kwarg("old", new_name="b")
    def log(self, a, b="x, y)", *, c=lambda p, q: 0) -> None:  # d, e
        local: int = 0

class Wider(Settings):
    def log(self, d, **more):
        super().log(more.pop("e"), **more)

    @unknown
    def save(self): ...
'''


def test_fields_and_parameters(tmp_path):
    (tmp_path / "peft.py").write_text(LIBRARY)
    api = Api(Installed((str(tmp_path),)))
    assert fields(LIBRARY, "Settings") == {"size"}
    assert api.find("peft.Wider").members == {"size", "log", "save"}
    taken = api.find("peft.Wider.log").parameters
    assert (taken.keywords, taken.is_open) == ({"a", "b", "c", "d", "e", "old"}, False)
    assert api.find("peft.Wider.save").parameters.is_open
    assert api.find("peft.Wider.absent") is None


@pytest.mark.parametrize(
    "path",
    ["transformers.Trainer", "transformers.Seq2SeqTrainingArguments", "peft.LoraConfig", "accelerate.Accelerator"],
)
def test_the_real_libraries(path):
    library, name = path.split(".")
    real, read = getattr(importlib.import_module(library), name), Api(Installed(tuple(sys.path))).find(path)
    assert not read.parameters.is_open
    assert read.parameters.keywords - {"tokenizer"} == inspect.signature(real).parameters.keys() - {"tokenizer"}
    assert [member for member in dir(real) if not (member.startswith("_") or read.may_have(member))] == []


def test_the_history_has_the_installed_release_as_its_source_shows_it():
    installed = Installed(tuple(sys.path))
    taken = Api(installed).find("transformers.TrainingArguments").parameters.keywords
    version, spans = installed.version("transformers"), changes("transformers", "TrainingArguments()")
    assert {name for name, span in spans.items() if span.holds(version)} == taken & spans.keys()


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"\xef\xbb\xbfa = b = '1'\r\ncuda: str='12.1'\r\nhip = None\r\n", {"a": "1", "b": "1", "cuda": "12.1"}),
        (b'"""\n__version__ = "9"\n"""\n', {}),
        (b"a = '1'\nb = (", {}),
        (b"\0\xff", {}),
    ],
)
def test_assigned_texts(tmp_path, data, expected):
    (tmp_path / "version.py").write_bytes(data)
    assert assigned_texts(tmp_path / "version.py") == expected
