"""The top level of an installed module, read with patterns: `ast` would add a third to the time of `check`.

In doubt a name counts as bound, so that a mistake here misses a fault and never invents one.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property

NOT_CODE = re.compile(
    r'"""[^"\\]*(?:(?:\\.|"(?!""))[^"\\]*)*"""'
    r"|'''[^'\\]*(?:(?:\\.|'(?!''))[^'\\]*)*'''"
    r"""|"[^"\\\n]*(?:\\.[^"\\\n]*)*"|'[^'\\\n]*(?:\\.[^'\\\n]*)*'|#[^\n]*""",
    re.S,
)
BODY = re.compile(r"(\n(?:async def|def|class) \w+)[^\n]*(?:\n(?![A-Za-z_@])[^\n]*)*")
STAR = re.compile(r"from ([\w.]+) import \*")
DYNAMIC = ("globals()", "locals()", "vars()", "sys.modules[", "exec(", "__dict__")


def absolute(imported: str, module: str, file: str) -> str:
    """The full name of what `module` imports as `from imported`."""
    tail = imported.lstrip(".")
    if tail == imported:
        return imported
    package = module.rsplit(".", len(imported) - len(tail) - file.endswith("__init__.py"))[0]
    return f"{package}.{tail}" if tail else package


@dataclass(frozen=True)
class Outline:
    module: str
    file: str
    text: str

    @classmethod
    def read(cls, module: str, file: str) -> Outline | None:
        try:
            with open(file, "rb") as stream:  # noqa: PTH123 - Path objects cost too much here
                text = stream.read().removeprefix(b"\xef\xbb\xbf").decode("latin-1")  # only ASCII is looked for
        except OSError:
            return None
        return cls(module, file, "\n" + (text.replace("\r\n", "\n") if "\r" in text else text))

    @cached_property
    def is_lazy(self) -> bool:
        """Whether this is a lazy `__init__` of Hugging Face's, which lists its names as strings."""
        return self.file.endswith("__init__.py") and ("] = _LazyModule(" in self.text or "__ = _attach(" in self.text)

    @property
    def gathers_exports(self) -> bool:
        return "define_import_structure(" in self.text

    @cached_property
    def top_level(self) -> str:
        """The code without its strings, its comments, and the bodies of its functions and classes."""
        return BODY.sub(r"\1", NOT_CODE.sub("", self.text))

    @property
    def is_dynamic(self) -> bool:
        """Whether it may make names that its text does not show."""
        return "__getattr__" in self.top_level or any(mark in self.text for mark in DYNAMIC)

    @property
    def stars(self) -> list[str]:
        starred = STAR.findall(self.top_level) if "import *" in self.text else []
        return [absolute(module, self.module, self.file) for module in starred]

    def binds(self, name: str) -> bool:
        text = self.text
        if name not in text:
            return False
        if self.is_lazy:
            return f'"{name}"' in text or f"\n{name} = " in text or f"import {name}\n" in text or self._mentions(name)
        common = (f"\ndef {name}(", f"\nclass {name}(", f"\nclass {name}:", f"\n{name} = ", f"\n    {name},\n")
        return any(form in text for form in common) or self._is_imported(name) or self._mentions(name)

    def may_register(self, submodule: str) -> bool:
        """Whether it may serve this submodule, which has no file, through `sys.modules` or a finder."""
        name = submodule.rpartition(".")[2]
        spellings = (f'"{submodule}"', f"'{submodule}'", f'__}}.{name}"', f'+ ".{name}"')
        is_fast = name.endswith("_fast") and not (name.startswith("tokenization_") and ".models." in submodule)
        if self.is_lazy and (is_fast or ("sys.meta_path" in self.text and f'"{name}"' in self.text)):
            return True  # transformers 5 keeps some old paths as aliases
        return "__path__ = " in self.text or ("sys.m" in self.text and any(s in self.text for s in spellings))

    def alias(self, name: str) -> str | None:
        """The module that transformers 5 serves under this old name."""
        match = re.search(rf'[."]{name}"[,:] "\.?(\w+)"', self.text) if self.is_lazy and "alias" in self.text else None
        return f"{self.module}.{match[1]}" if match else None

    def _is_imported(self, name: str) -> bool:
        """Whether the line that first mentions it is an unindented import, which spares us reading the rest."""
        start = self.text.find(name)
        line = self.text[self.text.rfind("\n", 0, start) + 1 : self.text.find("\n", start)]
        is_code = line.startswith("from ") and self.text.count('"""', 0, start) % 2 == 0
        return is_code and name in line.partition(" import ")[2].split(", ")

    def _mentions(self, name: str) -> bool:
        """A top level that runs can only use a name that it has bound."""
        code, start = self.top_level, 0
        while (start := code.find(name, start) + 1) > 0:
            before, after = code[start - 2], code[start - 1 + len(name) :][:4]
            if not (before.isalnum() or before in "_." or after[:1].isalnum() or after[:1] == "_" or after == " as "):
                return True
        return f"global {name}" in self.text
