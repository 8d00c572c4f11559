"""Failures of the machine and the installed libraries."""

from . import cpm, gpu, import_errors, kernels, model_needs, packages, skew

MODULES = (packages, skew, model_needs, gpu, kernels, cpm, import_errors)
