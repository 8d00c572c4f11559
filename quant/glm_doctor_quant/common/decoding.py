"""Bytes to text, for the encodings that Windows editors and shells save in."""

ENCODINGS = ["utf_8", "utf_16", "gb18030"]  # the first that fits wins: most Chinese in UTF-8 is valid GBK too


def decode(data: bytes) -> str:
    return data.decode(encoding_of(data), errors="replace")


def encoding_of(data: bytes) -> str:
    from charset_normalizer import from_bytes

    matches = from_bytes(data, cp_isolation=ENCODINGS, threshold=100, preemptive_behaviour=False)
    match = min(matches, key=lambda match: ENCODINGS.index(match.encoding), default=None)
    return "utf_8" if match is None else "utf_8_sig" if match.encoding == "utf_8" and match.bom else match.encoding
