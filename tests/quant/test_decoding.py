import pytest

from glm_doctor_quant.common.decoding import decode


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
@pytest.mark.parametrize(
    "text", ["", "plain", 'File "/data/环境/lib/x.py", line 1\n' * 3, "环境", "模型 v1.5", "输出" * 5000]
)
def test_text_comes_back_as_it_was_saved(text, encoding):
    assert decode(text.encode(encoding)) == text


@pytest.mark.parametrize("text", ['{"author": "José"}', "Ġü", "привет", "“—”", "🤗🤗", "\x85\x9e"])
def test_utf_8_that_is_valid_gbk_too_stays_utf_8(text):
    assert text.encode().decode("gb18030", "replace") != text
    assert decode(text.encode()) == text


def test_damaged_bytes_are_refused():
    with pytest.raises(UnicodeError, match="not UTF-8, UTF-16 or GBK"):
        decode("模型".encode()[:-1] + b" \xff")
