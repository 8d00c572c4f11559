"""A model as one GGUF file, for llama.cpp and Ollama. This needs torch and the `gguf` package."""

from .description import Description, describe
from .vocabulary import Vocabulary
