"""A model as one GGUF file, for llama.cpp and Ollama. This needs torch and the `gguf` package."""

from .description import Description, describe
from .modelfile import modelfile
from .storage import stored_as, with_codes
from .vocabulary import Vocabulary
from .writer import file_bytes, write_gguf
