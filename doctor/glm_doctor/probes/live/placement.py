"""Where a model's tensors are, and where its `device_map` says that they are."""

from __future__ import annotations

from typing import Any

from torch import nn

from glm_doctor_fixes.patches import accelerator, card_count, offload_owners

from ...facts.live import Job, Placement
from .parts import Parts
from .values import WEIGHTS_COME_LATER


def probe_placement(parts: Parts, job: Job) -> Placement:
    offloaded = offload_owners(parts.model)
    dispatched = next((module for module in parts.modules.values() if vars(module).get("hf_device_map")), None)
    places = vars(dispatched)["hf_device_map"] if dispatched else {}
    device_map = {name: _device_name(place, parts) for name, place in places.items()}
    unknown_names, unmapped = _map_faults(parts, dispatched, device_map) if dispatched else ((), ())
    tensors = parts.parameters | parts.buffers
    unloaded = tuple(name for name, tensor in tensors.items() if tensor.is_meta and name not in offloaded)
    trainable_offloaded = tuple(name for name in offloaded if name in parts.trainable)
    return Placement(
        unloaded=WEIGHTS_COME_LATER if unloaded and job.sharding and job.weights_come_later else unloaded,
        unloaded_may_be_unused=not (parts.devices or parts.trainable) or parts.spare_a_trained_model(unloaded),
        offloaded=tuple(offloaded),
        trainable_offloaded=() if parts.spare_a_trained_model(trainable_offloaded) else trainable_offloaded,
        devices=parts.devices,
        is_dispatched=any(hasattr(module, "_hf_hook") for module in parts.modules.values()),
        device_map=device_map,
        unknown_map_names=unknown_names,
        unmapped=unmapped,
        absent_devices=tuple(sorted({place for place in device_map.values() if _is_absent(place)})),
        visible_gpus=max((card_count(place.partition(":")[0]) or 0 for place in device_map.values()), default=0),
    )


def _device_name(place: Any, parts: Parts) -> str:
    """accelerate keeps a bare number for every kind of card."""
    if not isinstance(place, int):
        return str(place)
    kinds = (device.partition(":")[0] for device in parts.devices if device != "cpu")
    return f"{next(kinds, None) or accelerator() or 'cuda'}:{place}"


def _map_faults(parts: Parts, model: nn.Module, device_map: dict[str, str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The map's names that the model lacks, and the model's parameters that the map does not place."""
    mapped = {name.replace(".base_layer", "") for name in device_map}
    members = (*model.named_modules(remove_duplicate=False), *model.named_parameters(remove_duplicate=False))
    known = {name.replace(".base_layer", "") for name, _ in (*members, *model.named_buffers())}

    def is_placed(name: str) -> bool:
        path = name.replace(".base_layer", "").split(".")
        return any(".".join(path[:length]) in mapped for length in range(len(path) + 1))

    unmapped = (name for name, _ in model.named_parameters() if not is_placed(name) and not parts.is_added(name))
    return tuple(sorted(mapped - known)), tuple(unmapped)


def _is_absent(place: str) -> bool:
    kind, _, index = place.partition(":")
    count = card_count(kind)
    return count is not None and int(index or 0) >= count
