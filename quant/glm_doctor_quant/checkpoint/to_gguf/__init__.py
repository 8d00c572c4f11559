"""A model as one GGUF file, for llama.cpp and Ollama. This needs torch and the `gguf` package."""

from .description import Description, describe
from .design import read_design
from .modelfile import modelfile
from .storage import BLOCK, Storage, stored_as, with_codes
from .vocabulary import Vocabulary
from .writer import file_bytes, write_gguf
