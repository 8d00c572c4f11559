"""A `stream_generate` that lets `generate` read the settings, in place of one that calls its private helpers.

Running `generate` in a thread would be shorter, but a second OpenMP team slows every step on a CPU.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import suppress
from types import MethodType
from typing import Any

import torch
from transformers import GenerationConfig

from glm_doctor_quant.fast import shortcuts_for

from .generation import inherit_generation

# Their arguments change from release to release, and their results do not.
BUILDERS = ("_get_logits_processor", "_get_logits_warper", "_get_stopping_criteria")


def stream_through_generate(model_class: Any, yields_last_token: bool) -> None:
    """ChatGLM-6B keeps back the token that ends the stream, and later models yield it."""
    inherit_generation(model_class)
    model_class.streams_last_token = yields_last_token
    model_class.stream_generate = torch.inference_mode()(stream_generate)


class StreamGenerationConfig(GenerationConfig):
    """As transformers_stream_generator names it."""


@torch.no_grad()
def stream_tokens(model: Any, input_ids: torch.Tensor, seed: int = -1, **kwargs: Any) -> Iterator[torch.Tensor]:
    """Yield each new token, as `generate` does under transformers_stream_generator."""
    if seed != -1:
        torch.manual_seed(seed)
    for ids in stream_generate(model, input_ids, **kwargs):
        yield ids[:, -1]


def stream_generate(
    self: Any,
    input_ids: torch.Tensor,
    generation_config: Any = None,
    logits_processor: Any = None,
    stopping_criteria: Any = None,
    prefix_allowed_tokens_fn: Any = None,
    return_past_key_values: bool = False,
    **kwargs: Any,
) -> Iterator[Any]:
    """Yield the ids so far after each new token, with the cache if `return_past_key_values` is set."""
    kwargs.update(
        generation_config=generation_config,
        logits_processor=logits_processor,
        stopping_criteria=stopping_criteria,
        prefix_allowed_tokens_fn=prefix_allowed_tokens_fn,
        num_beams=1,
    )
    prepared = _prepared_by_generate(self, input_ids, kwargs)
    settings, input_ids, model_kwargs = prepared["settings"], prepared["input_ids"], prepared["model_kwargs"]
    end_ids = input_ids.new_tensor([] if settings.eos_token_id is None else settings.eos_token_id).flatten()
    finished = torch.zeros_like(input_ids[:, 0], dtype=torch.bool)
    shortcuts = shortcuts_for(self, kwargs)
    while not finished.all():
        with shortcuts:
            outputs = self(**self.prepare_inputs_for_generation(input_ids, **model_kwargs), return_dict=True)
        scores = outputs.logits[:, -1].to(input_ids.device)
        for process in (*prepared["_get_logits_processor"], *prepared.get("_get_logits_warper", ())):
            scores = process(input_ids, scores)
        tokens = torch.multinomial(scores.softmax(-1), 1) if settings.do_sample else scores.argmax(-1, keepdim=True)
        input_ids = torch.cat([input_ids, tokens], dim=-1)
        model_kwargs = self._update_model_kwargs_for_generation(outputs, model_kwargs)
        finished |= (tokens == end_ids).any(-1) | prepared["_get_stopping_criteria"](input_ids, scores)
        if getattr(self, "streams_last_token", True) or not finished.all():
            yield (input_ids, outputs.past_key_values) if return_past_key_values else input_ids


class _ReadyError(Exception):
    """`generate` is about to run the model."""


def _prepared_by_generate(model: Any, input_ids: torch.Tensor, options: dict[str, Any]) -> dict[str, Any]:
    """Run `generate` up to its first step, and keep what it has built by then."""
    twin, prepared = copy.copy(model), {}  # a shallow copy, because a server runs several streams on one model

    def recording(name: str) -> Any:
        def build(generation_config: Any, *args: Any, **kwargs: Any) -> Any:
            prepared["settings"] = generation_config
            prepared[name] = getattr(model, name)(generation_config, *args, **kwargs)
            return prepared[name]

        return build

    def stop(self: Any, input_ids: torch.Tensor, **kwargs: Any) -> None:
        prepared.update(input_ids=input_ids, model_kwargs=kwargs)
        raise _ReadyError

    vars(twin).update(
        {name: recording(name) for name in BUILDERS}, prepare_inputs_for_generation=MethodType(stop, twin)
    )
    with suppress(_ReadyError):
        type(model).generate(twin, input_ids, **options)
    return prepared
