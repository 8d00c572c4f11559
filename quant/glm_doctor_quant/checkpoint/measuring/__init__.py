"""Measure a model by its numbers, for `verify`. This needs torch. What the numbers mean is left to the caller."""

from ..running.streamed import Streamed
from ..running.tokens import marks_round_a_text
from .damage import Damage, Inspection
from .differences import Comparison, Difference, compare_weights, rounded_like
from .outputs import Outputs, Peak, run_models
from .sandbox import Sandbox, refusing
from .versions import Version, read_version, with_adapter
