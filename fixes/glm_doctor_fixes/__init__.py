"""Find defects in files, and plan their repairs in memory.

Other packages import these names, and three more modules: `apply` carries a plan out, `libraries` reads the installed
libraries, and `patches` repairs them inside a running process.
"""

from .context import NO_CONTEXT, Context, KnownModel, NamedFolder
from .editing.commands import README, SHELL_SUFFIXES
from .editing.document import SUFFIXES
from .editing.memory import forgetting
from .folder import HELPER_PREFIX, SETTINGS_FILES, Folder, read_files
from .plan import Change, Plan, TooDeepError, open_defects, plan_repairs
from .project.files import SCRIPT_SUFFIXES, Project, is_script
from .project.parts import batches, scripts_that_matter
from .registry import SUMMARIES
from .repair import Defect, Repair, Severity
from .repairs.original import RESTORE_SETTINGS, Setting, restored_files
from .repairs.saved_by_5 import NUMBERS as ROPE_NUMBERS
from .repairs.scripts.argument_files import may_hold_arguments
from .repairs.settings import WITHOUT_PAIRS, reply_ends, write_merges_as_text
from .repairs.weights import COPY_WEIGHTS, RENAME_KEYS
from .runtime.patching import Function, wrap
from .survey import READERS, Loads, Survey, can_rewrite_merges, model_code_files
