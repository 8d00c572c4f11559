"""Every signature, in the order in which a job meets them, so that a report has its root cause first."""

from . import demos, environment, frameworks, library_changes, live, project, scripts
from .model import (
    adapters,
    downloads,
    files,
    generation,
    loading,
    loss,
    measured,
    memory,
    original,
    prompts,
    quantization,
    quantizers,
    speed,
    tokenizer,
    training,
    vision,
    weights,
)
from .signature import Signature

SIGNATURES: dict[str, Signature] = {
    signature.id: signature
    for module in (
        *environment.MODULES,
        weights,
        files,
        original,
        prompts,
        adapters,
        library_changes,
        scripts,
        frameworks,
        demos,
        tokenizer,
        loading,
        quantization,
        quantizers,
        downloads,
        memory,
        *live.MODULES,
        vision,
        training,
        loss,
        generation,
        measured,
        speed,
        project,
    )
    for signature in module.SIGNATURES
}
