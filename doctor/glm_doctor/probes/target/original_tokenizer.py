"""Hold a model's tokens, chat template and stop ids against its original's, wherever each release stores them."""

from __future__ import annotations

import base64
import filecmp
import json
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from glm_doctor_fixes import Setting, Severity
from glm_doctor_quant.checkpoint.reading import read_settings, respelt
from glm_doctor_quant.common.decoding import decode
from glm_doctor_quant.common.families import VOCABULARY_FILES, families_of, of_all
from glm_doctor_quant.common.text import DoctorError, Text

from ...facts.original import Difference
from .model_folder import ModelFolder
from .original_config import differs
from .vocabulary import read_added_tokens

SETTINGS, GENERATION, JINJA = "tokenizer_config.json", "generation_config.json", "chat_template.jinja"
CHANGE_THE_IDS = ("add_bos_token", "add_eos_token", "add_prefix_space", "do_lower_case", "remove_space")
IN_SENTENCEPIECE = ("<unk>", "<s>", "</s>")
SPARE_TOKEN = re.compile("reserved|unused|extra", re.I)
TRAINING_TAG = re.compile(r"\{%-?\s*(end)?generation\s*-?%\}")  # marks what to train on, and prints nothing
PIECE = re.compile(rb"(?s)\n[\x80-\xff]?[\x00-\x7f]\n([\x01-\x7f])")  # its size, and then that of its text
MOVED = Text(
    "{token} has id {new}, and {old} in the original; tokens with another id: {count}",
    "{token} 的 id 是 {new}，而原模型中是 {old}；id 不同的 token 共 {count} 个",
)
GONE = Text(
    "{token} (id {old}) is no token any more; lost tokens: {count}",
    "{token}（id {old}）不再是一个 token；丢失的 token 共 {count} 个",
)
NO_TEMPLATE = Text("the original's chat template ({name}) is absent", "缺少原模型的对话模板（{name}）")
OTHER_TEMPLATE = Text("{file}: the chat template is not the original's{how}", "{file}：对话模板与原模型不同{how}")
NO_TOOLS = Text(", and has lost its part for calling tools", "，并且丢失了工具调用部分")
PARTS_AT = Text("; they part at {new}, where the original has {old}", "；从 {new} 起不同，原模型在此处是 {old}")


class Tokenizer:
    """A folder's files for turning a conversation into ids, and for ending it."""

    def __init__(self, folder: ModelFolder) -> None:
        self.config, self.directory = folder.config, folder.directory
        self.settings = read_settings(self.directory / SETTINGS)
        self.files = [self.directory / name for name in VOCABULARY_FILES if (self.directory / name).is_file()]
        self.is_present = bool(self.settings or self.files)

    @cached_property
    def added(self) -> dict[str, int]:
        older = read_settings(self.directory / "added_tokens.json")
        added = older | read_added_tokens(self.directory, {}) | read_added_tokens(self.directory, self.settings)
        return {token: id for token, id in added.items() if isinstance(token, str) and type(id) is int}

    @property
    def vocabulary_file(self) -> Path | None:
        """A tokenizer with its own code reads its own file, and any other prefers tokenizer.json."""
        files = [path for path in self.files if path.suffix in (".json", ".model")]
        return min(
            files, key=lambda path: (path.name == "tokenizer.json") == ("auto_map" in self.settings), default=None
        )

    @cached_property
    def templates(self) -> dict[str, tuple[str, Any]]:
        """By name, each with its file. A later place overrides an earlier one, as in transformers."""
        found: dict[str, tuple[str, Any]] = {}
        for file in ("chat_template.json", SETTINGS):
            template = read_settings(self.directory / file).get("chat_template")
            if isinstance(template, list):
                template = {str(item.get("name")): item.get("template") for item in template if isinstance(item, dict)}
            named = template if isinstance(template, dict) else {"default": template}
            found |= {name: (file, text) for name, text in named.items() if text and isinstance(text, str)}
        for path in (*self.directory.glob(JINJA), *self.directory.glob("additional_chat_templates/*.jinja")):
            try:
                text = decode(path.read_bytes())
            except UnicodeError as error:
                raise DoctorError(f"{path}: {error}", f"{path}：{error}") from None
            found["default" if path.name == JINJA else path.stem] = path.relative_to(self.directory).as_posix(), text
        return found

    @cached_property
    def generation(self) -> dict[str, Any]:
        return read_settings(self.directory / GENERATION)

    @cached_property
    def stop_ids(self) -> list[int]:
        """`generate` reads generation_config.json, and then nothing of config.json."""
        inner = self.config.get("text_config")
        settings = self.generation or (inner if isinstance(inner, dict) else {}) | self.config
        ids = settings.get("eos_token_id")
        return [id for id in (ids if isinstance(ids, list) else [ids]) if type(id) is int]

    def special(self, role: str) -> str:
        token = self.settings.get(f"{role}_token")
        return str(token.get("content") if isinstance(token, dict) else token)


def token_differences(new: Tokenizer, old: Tokenizer, reads_vocabularies: bool) -> Iterator[Difference]:
    found, wanted = dict(new.added), dict(old.added)
    files = new.vocabulary_file, old.vocabulary_file
    pieces: set[str] = set()  # that the copy must have too. Each format spells only some pieces as the others do.
    if reads_vocabularies and files[0] and files[1] and not filecmp.cmp(files[0], files[1], shallow=False):
        ours, theirs = _pieces(files[0]), _pieces(files[1])
        if ours and theirs:
            found, wanted = ours | found, theirs | wanted
            pieces = {piece for piece in theirs if files[0].name == files[1].name or re.fullmatch("[a-z]+", piece)}
    # A tokenizer adds these by itself, and a fine-tune may give a spare token a new name.
    markers = of_all(lambda family: family.prompt.markers, families_of(old.config))
    words = {marker.strip("<>") for marker in markers} - {*markers}  # as their own code spells them, like `sop`
    wanted = {token: id for token, id in wanted.items() if token not in words}
    implied = {*markers, *IN_SENTENCEPIECE, *(new.special(role) for role in ("bos", "eos", "unk"))}
    moved = [token for token, id in wanted.items() if found.get(token, id) != id]
    gone = [t for t in wanted if t not in found and (t in pieces or (t in old.added and t not in implied))]
    gone = [token for token in gone if not SPARE_TOKEN.search(token)]
    for text, tokens in ((MOVED, moved), (GONE, gone)):
        if tokens:
            first = tokens[0]
            evidence = text.format(token=repr(first), new=found.get(first), old=wanted[first], count=len(tokens))
            yield Difference("tokenizer", "error", evidence, _added_tokens_of(new, old, tokens))
    for name in CHANGE_THE_IDS:
        value, before = new.settings.get(name), old.settings.get(name)
        if None not in (value, before) and value != before:
            evidence = differs(SETTINGS, name, value, before)
            yield Difference("tokenizer", "warning", evidence, (Setting(SETTINGS, (name,), before),))


def _added_tokens_of(new: Tokenizer, old: Tokenizer, wrong: list[str]) -> tuple[Setting, ...]:
    """Only where tokenizer_config.json is their one place, and the copy's own new tokens keep their ids."""
    table = old.settings.get("added_tokens_decoder")
    own = {id: token for token, id in new.added.items() if token not in old.added}
    is_elsewhere = (new.directory / "tokenizer.json").exists() or not old.added.keys() >= {*wrong}
    if not isinstance(table, dict) or is_elsewhere or own.keys() & {*old.added.values()}:
        return ()
    listed = new.settings.get("added_tokens_decoder")
    kept = {str(id): listed[str(id)] for id in own if isinstance(listed, dict) and str(id) in listed}
    return (Setting(SETTINGS, ("added_tokens_decoder",), table | kept),)


def _pieces(path: Path) -> dict[str, int]:
    """Empty for a damaged file, which has a finding of its own."""
    try:
        if path.suffix == ".json":
            content = read_settings(path)
            table = content["model"]["vocab"] if path.name == "tokenizer.json" else content
            return table if isinstance(table, dict) else {piece: id for id, (piece, _) in enumerate(table)}
        data = path.read_bytes()
        if not data.startswith(b"\n"):  # tiktoken's ranks
            lines = (line.split() for line in data.splitlines() if line.strip())
            return {base64.b64decode(piece).decode("latin-1"): int(rank) for piece, rank in lines}
    except (DoctorError, LookupError, TypeError, ValueError):
        return {}
    return {piece: id for id, piece in enumerate(_sentence_pieces(data))}


def _sentence_pieces(data: bytes) -> Iterator[str]:
    """Those at the start of a sentencepiece model, up to its settings or a piece of more than 127 bytes."""
    position = 0
    while piece := PIECE.match(data, position):
        yield data[piece.end() : piece.end() + piece[1][0]].decode(errors="replace")
        size = data[position + 1 : piece.end() - 2]
        position = piece.end() - 2 + sum((byte & 127) << 7 * index for index, byte in enumerate(size))


def chat_differences(new: Tokenizer, old: Tokenizer) -> Iterator[Difference]:
    is_converted = new.config.get("model_type") != old.config.get("model_type")
    prompts = [family.prompt for family in families_of(old.config) if is_converted and family.prompt.own_start]
    for name, (_, template) in old.templates.items():
        file, found = new.templates.get(name, ("", ""))
        if _essence(found) in {_essence(template), *(_essence(respelt(template, prompt)) for prompt in prompts)}:
            continue
        needs_converting = any(prompt.own_start in template for prompt in prompts)
        restored_by = () if needs_converting else _templates_of(new, old, name)
        if not found:
            severity: Severity = "error" if name == "default" else "warning"
            yield Difference("chat", severity, NO_TEMPLATE.format(name=name), restored_by)
        else:
            how = NO_TOOLS if "tools" in template and "tools" not in found else _where_they_part(found, template)
            yield Difference("chat", "warning", OTHER_TEMPLATE.format(file=file, how=how), restored_by)


def _essence(template: str) -> str:
    """Jinja reads each kind of line end alike, and drops the last."""
    return TRAINING_TAG.sub("", template.replace("\r\n", "\n")).removesuffix("\n")


def _where_they_part(new: str, old: str) -> Text:
    new, old = _essence(new), _essence(old)
    place = next((place for place, pair in enumerate(zip(new, old)) if pair[0] != pair[1]), min(len(new), len(old)))
    ours, theirs = (json.dumps(text[max(place - 10, 0) : place + 30], ensure_ascii=False) for text in (new, old))
    return PARTS_AT.format(new=ours, old=theirs)


def _templates_of(new: Tokenizer, old: Tokenizer, name: str) -> tuple[Setting, ...]:
    """In the file that has the wrong one. Else in tokenizer_config.json, which every release reads."""
    file, _ = new.templates.get(name, (SETTINGS, ""))
    if file == JINJA:
        return (Setting(file, (), old.templates[name][1]),)
    if any(place.endswith(".jinja") for place, _ in new.templates.values()):  # which would override it
        return ()
    texts = {name: text for name, (_, text) in (new.templates | old.templates).items()}
    listed = [{"name": name, "template": text} for name, text in texts.items()]
    return (Setting(file, ("chat_template",), texts["default"] if [*texts] == ["default"] else listed),)


def stop_differences(new: Tokenizer, old: Tokenizer) -> Iterator[Difference]:
    # A model that is taught to chat gets a token of its own to stop at.
    is_retrained = new.special("eos") != old.special("eos") and not old.templates and new.stop_ids
    if is_retrained or {*old.stop_ids} <= {*new.stop_ids}:
        return
    file = GENERATION if new.generation else "config.json"
    lost = {} if new.generation else old.generation
    settings = lost | {"eos_token_id": [*dict.fromkeys([*old.stop_ids, *new.stop_ids])]}
    place = GENERATION if new.generation or old.generation else "config.json"
    restored_by = tuple(Setting(place, (name,), value) for name, value in settings.items())
    yield Difference("chat", "error", differs(file, "eos_token_id", new.stop_ids or None, old.stop_ids), restored_by)
