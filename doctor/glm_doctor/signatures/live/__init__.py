"""Failures of a loaded model and its training."""

from . import adapters, data, distributed, learning, packing, placement, precision

MODULES = (distributed, placement, packing, adapters, data, precision, learning)
