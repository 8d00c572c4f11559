"""Read the installed libraries' source, without running it."""

from .advice import keyword_row
from .definitions import Api, Definition
from .eras import COMPANIONS, CONTEMPORARIES, as_of
from .errors import about_attribute, about_flags, about_import, about_keyword
from .frameworks import FRAMEWORKS, enforced_at_start
from .installed import Installed, canonical, read_if_possible, version_of
from .interfaces import assigned_texts, parse, source_text, texts_in
from .outline import absolute
from .versions import is_among
