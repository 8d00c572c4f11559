"""Judge a file's tokens, the ids that llama.cpp makes with them, its chat template and its stop ids."""

from __future__ import annotations

import random
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from glm_doctor_quant.checkpoint.measuring import marks_round_a_text
from glm_doctor_quant.checkpoint.measuring.gguf import GgufTokenizer, TokenType
from glm_doctor_quant.common.families import family_of
from glm_doctor_quant.common.text import Text

from ...probes.target.original_tokenizer import Tokenizer
from ...signatures.signature import Sighting, error_if, listed
from .. import against
from ..chat import Chat, Message
from ..exam import CHAT as ONE_TURN
from ..exam import TEXTS
from ..verdicts import Verdicts
from .failures import CHAT, RUNAWAY, TOKENIZER_DIFFERS, TOKENS

# Where pre-tokenizers disagree.
PUNCTUATED = "I'm sure IT'S 1234567 or 2024, isn't it?\n\n\t$total = (a+b)_c... \"ok\"  -x\r\n y 3.14 第12章。 🙂"
SYSTEM = {"role": "system", "content": "Be brief."}
TOOL = {"name": "weather", "description": "Today's weather", "parameters": {"type": "object", "properties": {}}}
CHATS: list[list[Message]] = [ONE_TURN[:1], against.LONG_CHAT, [SYSTEM, {"role": "user", "content": "你好"}]]
WITH_TOOLS: list[Message] = [{**SYSTEM, "tools": [{"type": "function", "function": TOOL}]}, ONE_TURN[0]]
MIXTURES = 300  # of random tokens, which try merges that our texts do not
PRINTED = (TokenType.NORMAL, TokenType.USER_DEFINED)
MARKER = re.compile(r"<.+>|\[.+\]")
RESPELT = {"<s>": "<bos>", "</s>": "<eos>"}

OTHER_TOKEN = Text(
    "id {id} is {new!r}, and {old!r} in the original; ids that differ: {count:,}",
    "id {id} 是 {new!r}，而原模型中是 {old!r}；不同的 id 共 {count:,} 个",
)
OTHER_TYPE = Text(
    "{old!r} (id {id}) has the wrong type, so llama.cpp does not print it as it is; such tokens: {count:,}",
    "{old!r}（id {id}）的类型有误，llama.cpp 无法正确输出它；这样的 token 共 {count:,} 个",
)
NOT_SPECIAL = Text(
    "{old!r} (id {id}) is not marked as special, so llama.cpp spells it out; such tokens: {count:,}",
    "{old!r}（id {id}）没有标记为特殊 token，llama.cpp 会把它拆开；这样的 token 共 {count:,} 个",
)
NO_MERGE = Text(
    "no merge makes {token!r}; such tokens: {count:,}", "没有合并规则能得到 {token!r}；这样的 token 共 {count:,} 个"
)
TOKENS_COMPARED = Text("{tokens:,} tokens compared with the original's.", "与原模型比较了 {tokens:,} 个 token。")
OTHER_MARKS = Text(
    "llama.cpp puts {new} round each text, and the original {old}",
    "llama.cpp 会在每段文本前后加上 {new}，而原模型加的是 {old}",
)
OTHER_KIND = Text(
    "its tokenizer is of the kind {new}, and the original's {old}", "其分词器的种类是 {new}，而原模型是 {old}"
)
UNKNOWN_KIND = Text(
    "glm-doctor does not know how llama.cpp cuts text for {kind}", "不知道 llama.cpp 如何按 {kind} 切分文本"
)
OTHER_TOKENS = Text("even plain text gets other ids", "普通文本得到的 id 就已经不同")
IN_A_MIXTURE, WITH_A_TOOL = Text("in rare words", "生僻词中"), Text("in a conversation with a tool", "带工具的对话中")
AS_OURS = Text(
    "`convert --to gguf` gives the same ids as this file, so converting again will not help.",
    "`convert --to gguf` 得到的 id 与该文件相同，重新转换也无济于事。",
)
NO_TEMPLATE = Text(
    "it has no chat template, so llama.cpp uses a format of its own", "文件中没有对话模板，llama.cpp 会使用它自己的格式"
)
FAILS = Text("its chat template fails ({why})", "其对话模板运行出错（{why}）")
NO_FORMAT = Text("the original has no chat format", "原模型没有对话格式")
STOPS = Text("llama.cpp stops at the ids {stops}.", "llama.cpp 会在 id {stops} 处停止。")
NO_STOP = Text(
    "the original stops at {token} (id {id}), and llama.cpp only at {stops}",
    "原模型在 {token}（id {id}）处停止，而 llama.cpp 只在 {stops} 处停止",
)
STOPS_EARLY = Text(
    "llama.cpp stops at {token!r} (id {id}), which is ordinary text",
    "llama.cpp 会在 {token!r}（id {id}）处停止，而它只是普通文本",
)
NO_STOPS = Text("the original names no stop id", "原模型没有指定停止 id")


class Original(NamedTuple):
    """It has at least one of the two tokenizers."""

    files: Tokenizer
    own: Chat | None  # as transformers loads it
    converted: GgufTokenizer | None  # as `convert` writes it


class Case(NamedTuple):
    what: Text
    ids: Callable[[Chat], list[int]]


def judge_tokenizer(file: GgufTokenizer, original: Original, verdicts: Verdicts) -> None:
    converted = None if original.converted is None else Chat(original.converted, {})
    references = [chat for chat in (original.own, converted) if chat]
    if original.converted is not None:
        verdicts.judge(TOKENS, _token_faults(file, original.converted))
        verdicts.note("tokenizer", TOKENS_COMPARED, tokens=min(len(file), len(original.converted)))
    _judge_stops(file, references, original, verdicts)
    if not file.is_known:
        kind = f"{file.kind}, {file.pre}"
        if original.converted is not None:
            old = f"{original.converted.kind}, {original.converted.pre}"
            verdicts.judge(TOKENIZER_DIFFERS, [Sighting("warning", OTHER_KIND.format(new=kind, old=old))])
        verdicts.skip(TOKENIZER_DIFFERS, UNKNOWN_KIND.format(kind=kind))
        verdicts.skip(CHAT, UNKNOWN_KIND.format(kind=kind))
        return
    new = Chat(file, {})
    faults = [*_text_faults(new, references, original)]
    verdicts.judge(TOKENIZER_DIFFERS, [*faults, *_mark_faults(new, references[0], original)])
    if any(one.severity == "error" for one in faults) and new.has_format:
        verdicts.skip(CHAT, OTHER_TOKENS)
    elif chats := [chat for chat in references if chat.has_format]:
        verdicts.judge(CHAT, _prompt_faults(new, chats, original))
    else:
        verdicts.skip(CHAT, NO_FORMAT)


def _token_faults(new: GgufTokenizer, old: GgufTokenizer) -> Iterator[Sighting]:
    faults: dict[Text, list[int]] = {OTHER_TOKEN: [], OTHER_TYPE: [], NOT_SPECIAL: []}
    special = {*new.all_special_tokens}
    for id, (token, kind) in enumerate(zip(old.tokens, old.types)):
        if kind == TokenType.UNUSED:
            continue
        if id >= len(new) or not _is_the_token(new.tokens[id], token):
            faults[OTHER_TOKEN].append(id)
        elif kind == TokenType.BYTE:
            if new.types[id] != kind:
                faults[OTHER_TYPE].append(id)
        elif kind == TokenType.NORMAL:
            if new.types[id] not in PRINTED and not MARKER.fullmatch(token):
                faults[OTHER_TYPE].append(id)
        elif new.tokens[id] not in special and id != old.unk_token_id:
            faults[NOT_SPECIAL].append(id)
    for words, ids in faults.items():
        if ids:
            first = ids[0]
            own = new.tokens[first] if first < len(new) else None
            evidence = words.format(id=first, new=own, old=old.tokens[first], count=len(ids))
            yield Sighting(error_if(words is not NOT_SPECIAL), evidence)


def _is_the_token(new: str, old: str) -> bool:
    """Converters spell some markers in their own way: `sop` for `<sop>`, `<eos>` for `</s>`."""
    if MARKER.fullmatch(old):
        return new in (old, old.strip("<>"), RESPELT.get(old))
    return new.replace("▁", " ") == old.replace("▁", " ")


def _text_faults(new: Chat, references: list[Chat], original: Original) -> Iterator[Sighting]:
    texts = (text for text in (*TEXTS.values(), against.ODD_TEXT, PUNCTUATED) if references[0].can_read(text))
    cases = [_text_case(against.A_TEXT, text) for text in texts]
    if seen := _other_ids(new, references, cases):
        yield seen[0]
    if original.converted is None or any(one.severity == "error" for one in seen):
        return
    made = {merge.replace(" ", "") for merge in new.tokenizer.merges}
    unmade = {merge.replace(" ", "") for merge in original.converted.merges} - made
    # Some lists have no merge for a token that the merging of its own bytes never reaches.
    if lost := sorted(original.converted.ids[token] for token in unmade if original.converted.makes(token)):
        yield Sighting("error", NO_MERGE.format(token=original.converted.decode(lost[:1]), count=len(lost)))
        return
    alphabetic = filter(str.isalpha, new.tokenizer.all_special_tokens)
    words = [token for token in alphabetic if new.tokenizer.ids[token] != original.converted.ids.get(token)]
    yield from listed(
        "warning",
        words,
        "llama.cpp finds these special tokens inside ordinary words",
        "llama.cpp 会在普通单词中匹配到这些特殊 token",
    )
    texts = (text for text in _mixtures(original.converted) if not any(word in text for word in words))
    cases = [_text_case(IN_A_MIXTURE, text) for text in texts]
    seen = _other_ids(new, references[-1:], cases)
    if len(seen) > MIXTURES // 50:  # lists of merges that were worked out in two ways disagree on a few
        yield seen[0]


def _text_case(what: Text, text: str) -> Case:
    return Case(what, lambda chat: chat.plain(text))


def _mixtures(tokenizer: GgufTokenizer) -> Iterator[str]:
    ordinary = [id for id, kind in enumerate(tokenizer.types) if kind == TokenType.NORMAL]
    chance = random.Random(0)
    for _ in range(MIXTURES):
        yield tokenizer.decode(chance.choices(ordinary, k=3))


def _other_ids(new: Chat, references: list[Chat], cases: list[Case]) -> list[Sighting]:
    """The first reference is the truth. Ids that only the converted one shares are the best that llama.cpp can do."""
    seen = []
    for what, ids_of in cases:
        ids, right = ids_of(new), ids_of(references[0])
        if ids != right:
            evidence = against.where_ids_part(what, (ids, new), (right, references[0]))
            is_as_ours = len(references) > 1 and ids == ids_of(references[1])
            seen.append(Sighting("info", evidence, AS_OURS) if is_as_ours else Sighting("error", evidence))
    return sorted(seen, key=lambda sighting: sighting.severity != "error")


def _prompt_faults(new: Chat, references: list[Chat], original: Original) -> Iterator[Sighting]:
    templates = [text for _, text in original.files.templates.values()]
    if not new.has_format:
        # A format that is only in the model's code was not there for a converter to copy.
        yield Sighting(error_if(bool(templates)), NO_TEMPLATE)
        return
    for messages in (*CHATS, WITH_TOOLS):
        able = [chat for chat in references if _can_prompt(chat, messages)]
        # A format that is only in code may have no place for a system message, so each converter makes one up.
        if not able or (messages[0]["role"] == "system" and not templates):
            continue
        is_proof = messages is not WITH_TOOLS and new.tokenizer.chat_template not in templates
        try:
            new.prompt(messages)
        except Exception as error:  # a template can fail in any way
            yield Sighting(error_if(is_proof), FAILS.format(why=f"{type(error).__name__}: {error}"[:200]))
            return
        case = Case(WITH_A_TOOL if messages is WITH_TOOLS else against.A_CHAT, lambda chat: chat.prompt(messages))  # noqa: B023
        if seen := _other_ids(new, able, [case]):
            yield _graded(seen[0], is_proof)
            if seen[0].severity == "error":
                return


def _graded(sighting: Sighting, is_proof: bool) -> Sighting:
    return sighting if is_proof or sighting.severity != "error" else Sighting("warning", sighting.evidence)


def _can_prompt(chat: Chat, messages: list[Message]) -> bool:
    try:
        chat.prompt(messages)
    except Exception:  # some templates refuse a system message
        return False
    return True


def _mark_faults(new: Chat, old: Chat, original: Original) -> Iterator[Sighting]:
    """llama.cpp can put only one token before a text. Where the original has more, the template must write them."""
    (before, after), (start, end) = new.tokenizer.marks, marks_round_a_text(old.tokenizer)
    if not (original.own or start):  # its code adds them
        start = old.tokenizer.convert_tokens_to_ids(family_of(original.files.config).prompt.start)
    if after == end and (before == start or (len(start) > 1 and before in ([], start[:1]))):
        return
    # Chats are right all the same if the template writes the first token itself.
    has_right_chats = (
        not before and after == end and _can_prompt(new, CHATS[0]) and new.prompt(CHATS[0])[: len(start)] == start
    )
    marks = (
        f"{chat.shown(one)!r} ... {chat.shown(other)!r}"
        for chat, one, other in ((new, before, after), (old, start, end))
    )
    yield Sighting(error_if(not has_right_chats), OTHER_MARKS.format(new=next(marks), old=next(marks)))


def _judge_stops(file: GgufTokenizer, references: list[Chat], original: Original, verdicts: Verdicts) -> None:
    chat = next((chat for chat in references if chat.has_format), references[0])
    stated = {*original.files.stop_ids} or {references[0].tokenizer.eos_token_id}
    wanted = stated | {*chat.own_stops, *(original.converted.named_stops if original.converted is not None else ())}
    wanted = {id for id in wanted if id is not None and 0 <= id < len(file)}
    stops = sorted(file.stops)
    verdicts.note("stopping", STOPS, stops=stops)
    if not wanted:
        verdicts.skip(RUNAWAY, NO_STOPS)
    sightings = []
    for id in sorted(wanted - file.stops):
        # One that only the model's code knows, or that ends only a tool's call, was no loss to every conversation.
        is_proof = (id in stated and id == chat.end) or not wanted & file.stops
        sightings.append(Sighting(error_if(is_proof), NO_STOP.format(token=file.tokens[id], id=id, stops=stops)))
    for id in sorted(file.named_stops - wanted):
        if file.types[id] == TokenType.NORMAL:
            sightings.append(Sighting("error", STOPS_EARLY.format(token=file.decode([id]), id=id)))
    verdicts.judge(RUNAWAY, sightings)
