"""Quantize a checkpoint, with or without calibration."""
