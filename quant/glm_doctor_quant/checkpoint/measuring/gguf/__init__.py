"""Read a GGUF file as llama.cpp does, whoever wrote it. This needs torch and the `gguf` package."""

from gguf import TokenType

from ...to_gguf.shapes import EMBEDDINGS
from .file import GgufFile, read_gguf
from .original import wanted_model, wanted_tokenizer
from .settings import ARCHITECTURE, compute_alike, settings_in_use
from .tensors import ROTATED, TensorComparison, absent_by_its_own_settings, compare_tensors, has_the_wrong_mlp
from .tokenizer import GgufTokenizer
