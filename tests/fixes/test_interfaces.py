"""What is read from a library's source agrees with what Python makes of it."""

import dataclasses
import inspect
import sys

import pytest

from glm_doctor_fixes.libraries.installed import Installed
from glm_doctor_fixes.libraries.interfaces import assigned_texts, class_body, fields, method_parameters, source_text

LIBRARY = '''\
class Settings:
    """
    prose: not a field
    """

    size : int = 1

    def log(self, a, /, b="x, y)", *rest, c=lambda p, q: 0, **options) -> None:  # d, e
        local: int = 0
'''


def test_fields_and_parameters():
    body = class_body(LIBRARY, "Settings")
    assert fields(LIBRARY, "Settings") == {"size"}
    assert method_parameters(body, "log") == ["a", "b", "rest", "c", "options"]
    assert method_parameters(body, "absent") is None


def test_the_real_transformers():
    from transformers import Trainer, TrainingArguments

    text = source_text(Installed(tuple(sys.path)), "transformers.trainer", "transformers.training_args")
    assert fields(text, "TrainingArguments") == {field.name for field in dataclasses.fields(TrainingArguments)}
    for name in ("__init__", "compute_loss", "log", "training_step"):
        expected = [*inspect.signature(getattr(Trainer, name)).parameters][1:]
        assert method_parameters(class_body(text, "Trainer"), name) == expected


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
