"""Failures of the machine and the installed libraries."""

from . import cpm, engines, gpu, import_errors, kernels, model_needs, packages, skew, windows

MODULES = (packages, skew, model_needs, engines, gpu, kernels, cpm, windows, import_errors)
