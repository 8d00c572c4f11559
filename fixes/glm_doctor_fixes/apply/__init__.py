"""Carry a plan out: in place with a journal, in a copy, or in a staging folder for the pre-flight."""

from .adapter_copy import rename_keys
from .atomic import exclusive, replace_file, require_writable
from .draft_folder import new_files, new_folder, require_new
from .imported_code import stage_imported_code
from .local_copy import Progress, copy_files, require_room_for_copies, write_repaired_copy
from .staging import stage_remote_code
