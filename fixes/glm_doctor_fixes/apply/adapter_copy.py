"""Give an adapter's tensors the names under which peft finds them. Only a copy is ever changed."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import IO

from glm_doctor_quant.checkpoint.reading import read_bytes, read_header, weight_files, write_safetensors


def rename_keys(source: Path, copy: Path, names: Mapping[str, str]) -> None:
    """Replace the copy's old weights with a file of the same tensors under these names."""
    import zipfile  # slow to import, and `check` has no use for it

    [old] = (source / name for name in weight_files(source))
    for path in {copy / old.name, *copy.glob("adapter_model.*")}:
        path.unlink()
    if old.suffix == ".bin" and zipfile.is_zipfile(old):  # it stays a pickle, because peft 0.3 reads nothing else
        with (copy / "adapter_model.bin").open("xb") as file:
            _write_archive(old, file, names)
    else:
        tensors = {names.get(key, key): (info, read_bytes(old, info)) for key, info in read_header(old).items()}
        with (copy / "adapter_model.safetensors").open("xb") as file:
            write_safetensors(file, tensors)


def _write_archive(source: Path, file: IO[bytes], names: Mapping[str, str]) -> None:
    import zipfile

    with zipfile.ZipFile(source) as old, zipfile.ZipFile(file, "w") as new:
        for member in old.namelist():
            data = old.read(member)
            new.writestr(member, _with_strings(data, names) if member.endswith("/data.pkl") else data)


def _with_strings(pickled: bytes, names: Mapping[str, str]) -> bytes:
    """The pickle with these strings replaced, and without the frames whose lengths that would falsify."""
    import pickletools

    steps = [*pickletools.genops(pickled)]
    ends = [*(start for _, _, start in steps[1:]), len(pickled)]
    parts = []
    for (opcode, value, start), end in zip(steps, ends):
        if "UNICODE" in opcode.name and isinstance(value, str) and value in names:
            text = names[value].encode()
            parts.append(b"X" + len(text).to_bytes(4, "little") + text)
        elif opcode.name != "FRAME":
            parts.append(pickled[start:end])
    return b"".join(parts)
