"""Find weights through which `save_pretrained` would overwrite another folder's."""

from __future__ import annotations

from pathlib import Path

from .caches import is_in_a_cache

WEIGHT_SUFFIXES = (".bin", ".safetensors", ".pt", ".pth")


def linked_weights(directory: Path) -> dict[str, str | None]:
    """Each with the file that it leads to, or None for a hard link.

    They are the links into a download cache, and those in a copy from an earlier glm-doctor. Such a copy links its
    weights, by their absolute paths, and nothing else. Other links are the user's own layout.
    """
    # Code and settings prove nothing, because a repair replaces them.
    files = [path for path in sorted(directory.iterdir()) if path.suffix not in (".py", ".json") and path.is_file()]
    links = [path for path in files if path.is_symlink() or path.stat().st_nlink > 1]
    is_copy = all(path.suffix in WEIGHT_SUFFIXES for path in links)
    found: dict[str, str | None] = {}
    for path in links:
        home = path.resolve().parent
        if is_copy and not path.is_symlink():
            found[path.name] = None
        elif home != directory.resolve() and (is_in_a_cache(home) or (is_copy and path.readlink().is_absolute())):
            found[path.name] = str(path.resolve())
    return found
