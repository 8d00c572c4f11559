"""Write `tokenizer.json` from ChatGLM's sentencepiece file or GLM-4's tiktoken file, without running their code."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from ...common.chat_templates import BREAK
from ...common.decoding import decode
from ...common.families import CONVERTIBLE, Family, Prompt, of_all
from ...common.text import DoctorError
from ..files.settings import json_bytes

if TYPE_CHECKING:  # `check` imports this file, and needs no torch
    from ..files.reader import Checkpoint

END_OF_TURN = of_all(lambda family: family.prompt.stops[1:], CONVERTIBLE)
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}

Added = dict[int, dict[str, Any]]


class FastTokenizer(NamedTuple):
    files: dict[str, bytes]
    stop_ids: list[int]
    pad_id: int


def fast_tokenizer(model: Checkpoint, longest: int) -> FastTokenizer:
    folder, settings = model.folder, model.settings("tokenizer_config.json")
    if "tokenizer.model" not in model.files:
        path = folder / "tokenizer.model"
        raise DoctorError(f"{path} is missing; copy it from the original model", f"缺少 {path}，请从原模型复制")
    data = model.content("tokenizer.model")
    try:
        template = decode(model.content("chat_template.jinja")) or settings.get("chat_template")
        added = added_tokens(settings, model.settings("added_tokens.json"))
        family = tokenizer_family(model, data, settings)
        prompt = family.prompt
        end = prompt.stops[0]
        if family.word_pattern:
            parts = _from_tiktoken(data, family.word_pattern)
            names = {"eos_token": end, "pad_token": end}
            template = template or prompt.template
        else:
            parts, own = _from_sentencepiece(data, prompt)
            added = {id: token for id, token in added.items() if id >= len(parts["model"]["vocab"])} | own
            names = {"eos_token": end, "pad_token": "<unk>", "unk_token": "<unk>"}
            template = respelt(template, prompt)
        ids = {token["content"]: id for id, token in added.items()}
        for name in names:
            given = settings.get(name)
            given = given.get("content") if isinstance(given, dict) else given
            names[name] = str(given) if given in ids else names[name]
        stops = [ids[names["eos_token"]], *(ids[token] for token in END_OF_TURN if token in ids)]
        tokenizer = _assemble(parts, added, {token: ids[token] for token in prompt.start})
        pad_id = ids[names["pad_token"]]
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        cause = f"it lacks the token {error}" if isinstance(error, KeyError) else str(error)
        raise DoctorError(
            f"cannot convert the tokenizer in {folder}: {cause}", f"无法转换 {folder} 中的分词器：{cause}"
        ) from None
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **names,
        "additional_special_tokens": [token["content"] for _, token in sorted(added.items()) if token["special"]],
        "chat_template": template,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": longest,
        "padding_side": "left",
    }
    files = {
        "tokenizer.json": json.dumps(tokenizer, ensure_ascii=False).encode(),
        "tokenizer_config.json": json_bytes(config),
    }
    return FastTokenizer(files, stops, pad_id)


def added_tokens(settings: Mapping[str, Any], by_content: Mapping[str, Any]) -> Added:
    added = {int(id): {"content": content, **FLAGS} for content, id in by_content.items()}
    for id, token in (settings.get("added_tokens_decoder") or {}).items():
        flags = {flag: token.get(flag, default) for flag, default in FLAGS.items()}
        added[int(id)] = {"content": token["content"], **flags, "normalized": False}
    return added


def tokenizer_family(model: Checkpoint, vocabulary: bytes, settings: Mapping[str, Any]) -> Family:
    if re.match(rb"[\w+/=]+ \d+\r?\n", vocabulary):
        return next(family for family in CONVERTIBLE if family.word_pattern)
    # ChatGLM2 and 3 share a vocabulary file. Only their code, or failing that their name, tells them apart.
    families = {family.name.lower(): family for family in CONVERTIBLE if family.prompt.markers}
    if code := b"".join(model.content(name) for name in model.files if re.fullmatch(r"tokenization.*\.py", name)):
        first, *later = families.values()
        return next((family for family in later if family.prompt.markers[-1].encode() in code), first)
    if found := re.search("|".join(families), json.dumps(settings).lower()):
        return families[found[0]]
    raise ValueError("tokenization_chatglm.py is missing, so ChatGLM2 cannot be told from ChatGLM3")


def respelt(template: object, prompt: Prompt) -> str:
    """The user's own template, or else ours: ChatGLM3's published one gives other ids than its `chat` does."""
    if not isinstance(template, str) or "{% if loop.first %}" + prompt.own_start + "<|" in template:
        return prompt.template
    return template.replace(prompt.own_start, "".join(prompt.start))


def is_spelt(marker: str, prompt: Prompt) -> bool:
    """Whether a chat template has to spell it. The other markers stay plain text, as in the original."""
    return marker in prompt.start or marker.startswith("<|")


def _merges(ranks: Mapping[str, float]) -> list[str]:
    """Both originals join whichever two neighbours make the best-ranked token."""
    pairs = [
        (rank, -cut, f"{token[:cut]} {token[cut:]}")
        for token, rank in ranks.items()
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    return [pair for *_, pair in sorted(pairs)]


def _from_tiktoken(data: bytes, word_pattern: str) -> dict[str, Any]:
    unprintable = [*range(33), *range(127, 161), 173]
    letters = {byte: 256 + index for index, byte in enumerate(unprintable)}  # GPT-2's alphabet for bytes
    lines = (line.split() for line in data.splitlines() if line.strip())
    vocabulary = {base64.b64decode(token).decode("latin-1").translate(letters): int(rank) for token, rank in lines}
    words = {"type": "Split", "pattern": {"Regex": word_pattern}, "behavior": "Isolated", "invert": False}
    return {
        "normalizer": None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, BYTE_LEVEL]},
        "decoder": BYTE_LEVEL,
        "model": {"type": "BPE", "ignore_merges": True, "vocab": vocabulary, "merges": _merges(vocabulary)},
    }


def _from_sentencepiece(data: bytes, prompt: Prompt) -> tuple[dict[str, Any], Added]:
    from sentencepiece import SentencePieceProcessor

    model = SentencePieceProcessor(model_proto=data)
    pieces = [model.id_to_piece(id) for id in range(len(model))]
    probe = " Ａ  ﬁ\t\U0001fae8"
    ranks = {
        piece: -model.get_score(id)
        for id, piece in enumerate(pieces)
        if not (model.is_byte(id) or model.is_control(id) or model.is_unknown(id))
    }
    is_plain = model.decode(model.encode(probe)) == probe and model.encode("a", out_type=str)[0].startswith("▁")
    if not is_plain or len(set(ranks.values())) != len(ranks) or not all(rank.is_integer() for rank in ranks.values()):
        raise ValueError("tokenizer.model is not ChatGLM's kind of BPE, or has pieces that were added by hand")
    vocabulary = {piece: id for id, piece in enumerate([*pieces, *prompt.markers])}
    spelt = ["<unk>", "</s>", *(marker for marker in prompt.markers if is_spelt(marker, prompt))]
    blank = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    unbroken = {"type": "Replace", "pattern": {"Regex": rf"(?<=[<\[]){BREAK}"}, "content": ""}
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    options = {"type": "BPE", "unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    return {
        "normalizer": {"type": "Sequence", "normalizers": [unbroken, {"type": "Prepend", "prepend": "▁"}, blank]},
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {**options, "vocab": vocabulary, "merges": _merges(ranks)},
    }, {vocabulary[token]: {"content": token, **FLAGS} for token in spelt}


def _assemble(parts: dict[str, Any], added: Added, prefix: Mapping[str, int]) -> dict[str, Any]:
    # tokenizers numbers added tokens by itself, unless the vocabulary has them.
    parts["model"]["vocab"] |= {token["content"]: id for id, token in added.items()}
    start = [{"SpecialToken": {"id": token, "type_id": 0}} for token in prefix]
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    end = {token["content"]: id for id, token in added.items() if token["content"] == "</s>"}
    template = {
        "type": "TemplateProcessing",
        "single": [*start, first],
        "pair": [*start, first, second, *({"SpecialToken": {"id": token, "type_id": 0}} for token in end)],
        "special_tokens": {
            token: {"id": token, "ids": [id], "tokens": [token]} for token, id in {**prefix, **end}.items()
        },
    }
    tokens = [{"id": id, **token} for id, token in sorted(added.items())]
    return {"version": "1.0", "added_tokens": tokens, "post_processor": template, **parts}
