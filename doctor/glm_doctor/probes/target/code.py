"""What a target's Python files hold: their defects, their imports, and what cannot be read."""

from __future__ import annotations

from dataclasses import replace

from glm_doctor_fixes import Survey
from glm_doctor_quant.common.text import Text, verbatim

from ...facts.target import Target
from .vocabulary import ABSENT

EMPTY = Text("empty", "内容为空")


def with_code(target: Target, code: Survey) -> Target:
    unreadable = dict.fromkeys(code.absent_code, ABSENT)
    unreadable |= {file: verbatim(error) for file, error in code.unreadable.items() if file in code.needed}
    unreadable |= dict.fromkeys(code.empty_code, EMPTY)
    unrecognised = code.unknown_code
    return replace(
        target,
        code_files=tuple(sorted(code.model_files)),
        imports=tuple(sorted({*target.imports, *code.code_imports})),
        defects=code.defects,
        unrecognised=tuple(sorted(unrecognised)),
        unproven_code=code.unproven_code,
        native_port=code.native_port,
        unknown_classes=tuple(sorted({*code.unknown_classes()} - unrecognised)),
        has_modeling_code=bool(code.model_code),
        has_tokenizer_code=bool(code.tokenizers),
        unreadable=unreadable,
        passed_over=dict(code.passed_over()),
        code_elsewhere=tuple(sorted(code.code_elsewhere)),
        stale=tuple(code.stale),
        absent_helpers=tuple(code.absent_helpers),
    )
