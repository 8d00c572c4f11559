"""A stand-in for NVIDIA's library, under the real `pynvml`. Each method takes what the C function takes."""

from dataclasses import dataclass
from typing import NamedTuple

import pynvml

MIB = 2**20


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    total: int  # in MiB
    used: int = 0


@dataclass
class Driver:
    version: str = "580.178.04"
    cards: tuple[Card, ...] = ()
    init_error: int = 0
    memory_error: int = 0
    lost: int = -1  # the index of a card that has fallen off the bus
    garbles_names: bool = False

    def install(self, monkeypatch):
        monkeypatch.setattr(pynvml, "nvmlLib", self)
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        self.asked = None

    def nvmlInitWithFlags(self, flags):
        return self.init_error

    def nvmlShutdown(self):
        return 0

    def nvmlSystemGetDriverVersion(self, text, size):
        text.value = self.version.encode()
        return 0

    def nvmlDeviceGetCount_v2(self, count):
        count._obj.value = len(self.cards)
        return 0

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        """The questions that follow are about this card."""
        self.asked = index.value
        return pynvml.NVML_ERROR_GPU_IS_LOST if index.value == self.lost else 0

    def nvmlDeviceGetName(self, handle, text, size):
        text.value = b"\xf8\x95\xa0\x81\x8e" if self.garbles_names else self.cards[self.asked].name.encode()
        return 0

    def nvmlDeviceGetUUID(self, handle, text, size):
        text.value = uuid_of(self.asked).encode()
        return 0

    def nvmlDeviceGetCudaComputeCapability(self, handle, major, minor):
        major._obj.value, minor._obj.value = self.cards[self.asked].capability
        return 0

    def nvmlDeviceGetMemoryInfo(self, handle, memory):
        card = self.cards[self.asked]
        memory._obj.total, memory._obj.free = card.total * MIB, (card.total - card.used) * MIB
        return self.memory_error


def uuid_of(index):
    return f"GPU-{index}0c0ffee-1111-2222-3333-444455556666"
