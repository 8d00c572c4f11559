"""What a finder may know beyond the text of the files that it repairs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property


@dataclass(frozen=True)
class KnownModel:
    """The model that a script loads. None means unknown."""

    name: str
    model_type: str | None
    layers: tuple[str, ...]  # modules with a matrix, whose numbers are all 0
    is_bitsandbytes: bool = False
    auto_classes: tuple[str, ...] | None = None  # None for a model that transformers has built in
    marker_ids: tuple[int, ...] | None = None
    pre_seq_len: int | None = None
    members: tuple[str, ...] | None = None  # what its own code defines
    tokenizer_members: tuple[str, ...] | None = None
    pads_only_left: bool = False
    is_guessed: bool = False  # from its name alone


@dataclass(frozen=True)
class NamedFolder:
    """What is known of a model or an adapter that a script or its arguments name."""

    families: tuple[str, ...] = ()  # that it may be of
    is_bfloat16: bool = False
    is_for_chat: bool = False
    is_descendant: bool = False  # a later architecture with the vocabulary of those families
    is_adapter: bool = False
    has_tokenizer: bool = True
    base: str | None = None  # an adapter's, if it is on disk


def _nothing(name: str) -> None:
    return None


@dataclass(frozen=True)
class Context:
    libraries: tuple[str, ...] = ()  # the import path of the Python that will run a script
    model: KnownModel | None = None  # that the user named beside the scripts
    models: tuple[tuple[str, KnownModel], ...] = ()  # otherwise each file's own, by the file's name
    absent_paths: tuple[str, ...] = ()  # paths that the scripts load from, and that do not exist
    without_adapter: tuple[str, ...] = ()  # those that exist, and hold no adapter
    packed_bits: int = 0  # of the folder's weights
    packed_group_size: int = 0
    layers_without_draft: int = 0  # their number, if the weights lack the draft layer that the config announces
    look_up: Callable[[str], NamedFolder | None] = field(default_factory=lambda: _nothing)
    added_tokens: tuple[tuple[str, int], ...] = ()

    @cached_property
    def _by_file(self) -> dict[str, KnownModel]:
        return dict(self.models)

    @property
    def all_models(self) -> list[KnownModel]:
        return [self.model] if self.model else [*self._by_file.values()]

    def model_of(self, file: str) -> KnownModel | None:
        return self.model or self._by_file.get(file)


NO_CONTEXT = Context()
