"""Repairs to users' scripts and their arguments. Unlike model code, these are rewritten for the installed libraries.

A safe one keeps what the script did on the libraries of its time, on every path. One that rests on a guess is unsafe.
"""

from . import (
    arguments,
    autocast,
    calls,
    checkpoints,
    evaluation,
    flags,
    frameworks,
    imports,
    launch,
    loading,
    lora,
    members,
    merge,
    models,
    paths,
    quantized,
    trainer,
)

MODULES = (
    imports,
    arguments,
    flags,
    trainer,
    calls,
    loading,
    quantized,
    paths,
    models,
    launch,
    lora,
    members,
    merge,
    autocast,
    evaluation,
    frameworks,
    checkpoints,
)
