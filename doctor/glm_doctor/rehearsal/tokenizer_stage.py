"""The tokenizer's stage. A tokenizer that gives wrong ids still decodes them, so they are compared with its files."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from transformers.dynamic_module_utils import get_class_from_dynamic_module

from glm_doctor_quant.checkpoint.reading import read_settings
from glm_doctor_quant.common.families import TOKENIZERS_WITH_NEW_PAD
from glm_doctor_quant.common.text import Text

from .checks import expect
from .twin_model import TEXTS, Twin

DRIFT = "tokenizer-output-drift"
MIXED_TEXT = "Hello, world! 你好，请介绍一下自己。\n1+12=13 (it's  true)"
AFTER_FIRST_WORD = 15  # tokens, at the least
PLAIN_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")  # which follow tokenizer.json, and no setting


def tokenize(twin: Twin) -> Text:
    tokenizer = twin.tokenizer
    singles = [tokenizer(text)["input_ids"] for text in TEXTS]
    decoded = tokenizer.decode(singles[0])
    expect(
        TEXTS[0].replace(" ", "") in decoded.replace(" ", "").lower(),
        f"the text decodes as {decoded!r}",
        f"文本被解码为 {decoded!r}",
    )
    if (batch := twin.padded_texts()) is not None:
        rows = batch["input_ids"].tolist()
        unpadded = [row[-len(single) :] for row, single in zip(rows, singles)]
        expect(unpadded == singles, "padding changes the ids", "填充改变了 id")
    settings = read_settings(twin.folder / "tokenizer_config.json")
    if tokenizer.is_fast and (references := list(_reference_ids(twin, settings))):
        # This setting may rightly override the files, in how the first word is split.
        start = 0 if settings.get("add_prefix_space") is None else -AFTER_FIRST_WORD
        is_same = tokenizer.encode(MIXED_TEXT, add_special_tokens=False)[start:] in [ids[start:] for ids in references]
        expect(
            is_same, "the ids differ from those of the tokenizer's own files", "id 与分词器自身文件给出的不同", DRIFT
        )
    _expect_start_as_set(tokenizer, settings, singles[0])
    if str(settings.get("tokenizer_class")).removesuffix("Fast") in TOKENIZERS_WITH_NEW_PAD:
        is_named = "pad_token" in settings | read_settings(twin.folder / "special_tokens_map.json")
        pad = tokenizer.pad_token
        expect(
            is_named or not pad,
            f"it pads with {pad}, which no setting names",
            f"它用 {pad} 填充，而配置中并未指定",
            DRIFT,
        )
    tokenizer.save_pretrained(str(twin.folder.with_name("saved_tokenizer")))
    again = twin.load_tokenizer(twin.folder.with_name("saved_tokenizer"))
    is_same = again(TEXTS[0])["input_ids"] == singles[0]
    expect(is_same, "a saved tokenizer gives other ids", "保存后的分词器给出了不同的 id", DRIFT)
    for name, value in settings.items():
        if type(value) is int:
            is_kept = getattr(again, name, None) == getattr(tokenizer, name, None)
            expect(is_kept, f"a saved tokenizer loses {name}", f"保存后的分词器丢失了 {name}", DRIFT)
    return Text("decoded, padded and reloaded alike", "解码、填充和重新加载的结果一致")


def _reference_ids(twin: Twin, settings: dict[str, Any]) -> Iterator[list[int]]:
    """From each source that transformers has not converted. Some need a library that the user does not have."""
    from tokenizers import Tokenizer

    with suppress(Exception):
        slow_class: Any = get_class_from_dynamic_module(settings["auto_map"]["AutoTokenizer"][0], str(twin.folder))
        if not (slow := slow_class.from_pretrained(str(twin.folder), **twin.trust)).is_fast:
            yield slow.encode(MIXED_TEXT, add_special_tokens=False)
    if (twin.folder / "tokenizer.json").exists():
        whole = Tokenizer.from_file(str(twin.folder / "tokenizer.json"))
        whole.no_padding()
        yield whole.encode(MIXED_TEXT, add_special_tokens=False).ids
    with suppress(Exception):
        from sentencepiece import SentencePieceProcessor

        yield SentencePieceProcessor(model_proto=(twin.folder / "tokenizer.model").read_bytes()).encode(MIXED_TEXT)


def _expect_start_as_set(tokenizer: Any, settings: dict[str, Any], ids: list[int]) -> None:
    wanted = settings.get("add_bos_token")
    reads_it = hasattr(tokenizer, "add_bos_token") and settings.get("tokenizer_class") not in PLAIN_CLASSES
    if isinstance(wanted, bool) and reads_it and tokenizer.bos_token_id is not None:
        is_right = (ids[0] == tokenizer.bos_token_id) == wanted
        expect(is_right, f"add_bos_token={wanted} is ignored", f"add_bos_token={wanted} 没有生效", DRIFT)
