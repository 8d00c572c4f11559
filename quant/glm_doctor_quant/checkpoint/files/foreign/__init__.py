"""Read the models that other tools have quantized. `decoding.py` picks the module that knows the tool."""
