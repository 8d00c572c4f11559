"""Every repair, in the order in which their lines are wired."""

from .repair import Repair
from .repairs import (
    adapters,
    fast_tokenizer,
    files,
    generation,
    loading,
    quantization,
    removed,
    saved_by_5,
    scripts,
    settings,
    tokenizer,
    training,
    vision,
    weights,
)
from .repairs.original import RESTORE_SETTINGS

REPAIRS: tuple[Repair, ...] = tuple(
    repair
    for module in (
        files,
        settings,
        saved_by_5,
        adapters,
        tokenizer,
        fast_tokenizer,
        quantization,
        loading,
        vision,
        removed,
        generation,
        training,
        *scripts.MODULES,
    )
    for repair in module.REPAIRS
)
SUMMARIES = {repair.name: repair.summary for repair in (*REPAIRS, *weights.REPAIRS, RESTORE_SETTINGS)}
