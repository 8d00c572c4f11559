"""Failures of the machine and the installed libraries."""

from . import cpm, gpu, kernels, model_needs, packages, skew
from . import import_errors as masked

MODULES = (packages, skew, model_needs, gpu, kernels, cpm, masked)
