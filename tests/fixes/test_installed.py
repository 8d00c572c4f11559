"""Resolving imports in installed source."""

import importlib
import sys

import pytest

from glm_doctor_fixes.libraries.installed import Installed
from support.sites import install

MODULE = '''"""An example:
from elsewhere import in_docstring
"""
import os.path as alias
from .other import (
    first,  # not commented
    second as renamed,
)
from .starred import *
one, two = 1, 2
try:
    from fast import optional
except ImportError:
    pass
def function(
    argument: int,
):
    local = other.attribute
@decorated
class Thing:
    def method(self): ...
'''


@pytest.fixture
def installed(tmp_path):
    files = {
        "lib/__init__.py": MODULE.replace("\n", "\r\n"),
        "lib/starred.py": "def through_star(): ...\nfrom . import *\n",
        "lib/dynamic.py": "def __getattr__(name): ...\n",
        "lib/compiled.cpython-39-x86_64-linux-gnu.so": "",
        "space/inner.py": "",
    }
    install(tmp_path, "lib", "1.2.3", files)
    return Installed((str(tmp_path),))


def test_bound_names(installed):
    names = ["alias", "first", "renamed", "through_star", "one", "two", "optional", "function", "Thing", "starred"]
    assert [name for name in names if not installed.has_name("lib", name)] == []


def test_names_that_only_occur(installed):
    names = ["in_docstring", "commented", "second", "argument", "local", "attribute", "method", "firs"]
    assert [name for name in names if installed.has_name("lib", name) is not False] == []


def test_what_the_files_cannot_tell(installed, tmp_path):
    assert installed.has_name("lib.dynamic", "anything") is None
    assert installed.has_name("lib.compiled", "anything") is None
    assert (installed.has_module("space.inner"), installed.has_module("lib.gone")) == (True, False)
    assert installed.has_module("edited") is False
    (tmp_path / "__editable___edited_finder.py").write_text("MAPPING = {'edited': '/src/edited'}")
    assert Installed(installed.path).has_module("edited") is None


def test_versions(installed, tmp_path):
    (tmp_path / "Old_Style.egg-info").write_text("Name: old-style\nVersion: 0.5\n")
    assert [Installed(installed.path).version(name) for name in ("LIB", "old-style", "gone")] == ["1.2.3", "0.5", None]


@pytest.mark.parametrize(
    "name", ["transformers", "transformers.utils", "peft", "accelerate.utils", "huggingface_hub", "torch"]
)
def test_no_name_of_a_real_library_is_called_absent(name):
    installed = Installed(tuple(sys.path))
    names = {name for name in dir(importlib.import_module(name)) if not name.startswith("_")}
    names -= {"DummyObject", "requires_backends"}  # they leak from the placeholders of absent back ends
    assert [other for other in sorted(names)[::7] if installed.has_name(name, other) is False] == []


@pytest.mark.parametrize("name", ["AdamW", "HybridCache", "EncoderDecoderCache", "GlmForCausalLM"])
def test_lazy_names_agree_with_the_import(name):
    assert Installed(tuple(sys.path)).has_name("transformers", name) == hasattr(
        importlib.import_module("transformers"), name
    )
