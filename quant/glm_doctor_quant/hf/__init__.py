"""Let transformers load and save the native models that we quantize."""
