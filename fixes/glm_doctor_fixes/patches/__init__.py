"""Repairs to libraries inside a running process. They have no place on disk, so only the pre-flight makes them.

This needs torch.
"""

from glm_doctor_quant.devices import accelerator, card_count, free_memory, working_device
from glm_doctor_quant.matmul import autocast_dtype
from glm_doctor_quant.offload import offload_owners
from glm_doctor_quant.partitions import is_partitioned, whole_shape

from ..runtime.norms import cast_at_boundary
from .autocast_cache import Canary, drop_casts_after_each_step, drops_casts
from .generation import stop_ids, watch_generation
from .loaded_adapters import lost_adapters, watch_loads, zero_adapters
from .packed_moves import keep_class_across_devices
from .start_token import honour_marker_settings
from .training import keep_in_fp32, output_needing_gradient, stop_finding_unused_parameters
from .zero3 import compare_whole_shapes, keep_zero_3_state_apart
