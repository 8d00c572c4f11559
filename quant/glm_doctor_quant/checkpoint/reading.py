"""What a checkpoint's settings and headers say, and whether an adapter fits a model. Nothing here needs torch."""

from .adapter.base_model import BaseModel, Shape, is_plain_decoder, size_of
from .adapter.keys import PEFT_PREFIX, split_key
from .adapter.matching import Fault, Kind, Match, other_generation, unmatched_targets
from .adapter.settings import is_lora
from .converting.rotation import ROPE_BASE, rotation
from .converting.tokenizer import respelt
from .files.gguf_header import CUT_OFF, GGUF_PART, GgufHeader, gguf_parts, read_gguf_header
from .files.headers import LFS_POINTER, POINTER, read_bytes, read_header, write_safetensors
from .files.quantized_config import FORMAT, is_ours
from .files.settings import read_settings, setting
from .files.shards import ADAPTER_CONFIG, weight_files
from .files.stored_config import IMPORT_LOCK, has_scaled_positions, loads_codes_as_weights, read_config, with_lock
from .files.tensors import FLOAT_DTYPES, ITEM_BYTES, DamagedError, TensorInfo
