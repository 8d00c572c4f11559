"""Names and base classes are followed across a project's files."""

import ast

import pytest

from glm_doctor_fixes.context import Context
from glm_doctor_fixes.folder import Folder
from glm_doctor_fixes.repairs.scripts.lineage import class_node, lineage
from support.stand_ins import lay_out_libraries

FILES = {
    "job/base.py": "import transformers as t\nclass Root(t.Trainer): pass",
    "job/leaf.py": "from base import Root\nclass Mixin(object): pass\nclass Leaf(Mixin, Root): pass",
    "src/pack/__init__.py": "from .inner import *\nfrom . import inner as other",
    "src/pack/inner.py": "from transformers import Trainer\nclass Trainer(Trainer): pass",
    "job/either.py": "try:\n    from transformers import Trainer\nexcept ImportError:\n    from base import Root as Trainer",
    "job/circle.py": "from circle import A as B\nclass A(B): pass\nfrom circle import C",
    "job/broken.py": "class (",
    "transformers.py": "class Trainer: pass",
}


@pytest.mark.parametrize(
    ("script", "own", "outside"),
    [
        ("from leaf import Leaf; Leaf", ["Leaf", "Mixin", "Root"], ["builtins.object", "transformers.Trainer"]),
        ("import leaf\nclass Own(leaf.Root): pass\nOwn", ["Own", "Root"], ["transformers.Trainer"]),
        ("from .base import *; Root", ["Root"], ["transformers.Trainer"]),
        ("from . import base; base.t.Trainer", [], ["transformers.Trainer"]),
        ("from pack import Trainer; Trainer", ["Trainer"], ["transformers.Trainer"]),
        ("import pack; pack.other.Trainer", ["Trainer"], ["transformers.Trainer"]),
        ("from either import Trainer; Trainer", [], [""]),
        ("from circle import A; A", ["A"], []),
        ("from circle import C; C", [], [""]),
        ("from broken import A; A", [], [""]),
        ("from ...far import A; A", [], [""]),
    ],
)
def test_lineage(tmp_path, script, own, outside):
    files = {name: text.encode() for name, text in {**FILES, "job/go.py": script}.items()}
    folder = Folder(files, Context(lay_out_libraries(tmp_path)))
    source = folder.sources["job/go.py"]
    found = lineage(folder, source, source.tree.body[-1].value)
    assert ([cls.name for cls in found.own], found.outside) == (own, outside)
    assert all(isinstance(class_node(folder, cls)[1], ast.ClassDef) for cls in found.own)
