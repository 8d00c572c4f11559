"""Bytes to text, for the encodings that Windows editors and shells save in."""

ENCODINGS = ["utf_8", "utf_16", "gb18030"]


def decode(data: bytes) -> str:
    """Raises UnicodeError if the bytes are in none of these."""
    return data.decode(encoding_of(data))


def encoding_of(data: bytes) -> str:
    """The codec that writes the text back as it was saved. Raises UnicodeError if there is none."""
    from charset_normalizer import from_bytes

    # With no threshold, code and logs are not turned down for looking unlike prose.
    match = from_bytes(data, cp_isolation=ENCODINGS, threshold=100, preemptive_behaviour=False).best()
    if match is None:
        raise UnicodeError("it is not UTF-8, UTF-16 or GBK text")
    return "utf_8_sig" if match.encoding == "utf_8" and match.bom else match.encoding
