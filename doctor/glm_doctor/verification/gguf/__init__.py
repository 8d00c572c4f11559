"""`verify` for a GGUF file. It is not run: all that llama.cpp would read of it is held against its original."""
