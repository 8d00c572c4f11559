"""Repairs to how a model's files are saved and found."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ..folder import SETTINGS_FILES, Folder
from ..repair import Defect, call, defect, repair_list

REPAIRS, repair = repair_list()
CODING_LINE = re.compile(r"\A((?:.*\n)?[ \t\f]*#.*?coding[:=][ \t]*)[-\w.]+")
HUB_REFERENCE = re.compile(rb'"[\w.-]+/[\w.-]+--(\w+)(\.\w+")')


@repair("save-as-utf8", "save the model's code and settings as plain UTF-8", "把模型代码和配置另存为不带 BOM 的 UTF-8")
def save_as_utf8(folder: Folder) -> Iterator[Defect]:
    for name in sorted(folder.model_files):
        source = folder.sources[name]
        if source.utf8 != folder.files[name]:
            text = CODING_LINE.sub(r"\1utf-8", source.text)
            form = "code-with-bom" if source.encoding == "utf-8-sig" else "other"
            yield Defect("file-not-utf8", name, 1, source.encoding, form, files={name: text.encode()})
    for name in SETTINGS_FILES:
        document = folder.documents.get(name)
        if document and document.text.encode() != document.data:
            yield Defect("file-not-utf8", name, 1, "BOM, UTF-16, GBK", "other", files={name: document.text.encode()})


@repair("use-local-code", "point auto_map at the folder's own code", "让 auto_map 指向目录内的代码")
def use_local_code(folder: Folder) -> Iterator[Defect]:
    def local(match: re.Match[bytes]) -> bytes:
        return b'"' + match[1] + match[2] if f"{match[1].decode()}.py" in folder.model_files else match[0]

    for name in SETTINGS_FILES:
        data = folder.files.get(name, b"")
        if first := next((match for match in HUB_REFERENCE.finditer(data) if local(match) != match[0]), None):
            line = data.count(b"\n", 0, first.start()) + 1
            yield Defect(
                "auto-map-points-at-hub", name, line, first[0].decode(), files={name: HUB_REFERENCE.sub(local, data)}
            )


@repair("save-code", "make save_pretrained write the repaired code too", "让 save_pretrained 一并保存修复后的代码")
def save_code(folder: Folder) -> Iterator[Defect]:
    owners = [(code.base, "config.json") for code in folder.model_code]
    for cls, settings in (*owners, *((tokenizer, "tokenizer_config.json") for tokenizer in folder.tokenizers)):
        wire = call("saving.save_code_too", cls.name, repr(settings))
        yield defect("remote-code-not-saved", cls.source, cls.node, wire)
