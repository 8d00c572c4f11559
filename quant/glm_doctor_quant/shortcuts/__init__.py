"""Quicker ways to run a quantized model's modules while it generates on a CPU."""
