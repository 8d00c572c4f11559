"""Probes look, and return facts. Only `live` imports an ML library, and none runs a model's code."""
