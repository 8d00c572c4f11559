"""Bytes to text, for the encodings that Windows editors and shells save in."""

ENCODINGS = ["utf_8", "utf_16", "gb18030"]


def decode(data: bytes) -> str:
    """Raises UnicodeError if the bytes are in none of these."""
    return data.decode(encoding_of(data))


def encoding_of(data: bytes) -> str:
    """The codec that writes the text back as it was saved. Raises UnicodeError if there is none."""
    from charset_normalizer import from_bytes

    # A sample of one character turns off the scoring of prose, which takes "José" in UTF-8 for GBK. The library then
    # goes by the BOM, and tries UTF-8 first.
    match = from_bytes(
        data, cp_isolation=ENCODINGS, steps=1, chunk_size=1, threshold=100, preemptive_behaviour=False
    ).best()
    if match is None:
        raise UnicodeError("it is not UTF-8, UTF-16 or GBK text")
    return "utf_8_sig" if match.encoding == "utf_8" and match.bom else match.encoding
