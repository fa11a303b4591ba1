"""Reads a short file that a person wrote."""

import errno

from sisyphus.base.limits import LARGEST_TEXT_FILE


def read_text(path: str) -> str:
    """Bytes that are no UTF-8 become U+FFFD, which does no harm in a comment."""
    with open(path, encoding="utf-8", errors="replace") as file:
        text = file.read(LARGEST_TEXT_FILE + 1)
    if len(text) > LARGEST_TEXT_FILE:
        raise OSError(errno.EFBIG, f"It is larger than {LARGEST_TEXT_FILE >> 20} MiB")
    if "\0" in text:
        raise OSError(errno.EILSEQ, "It is not UTF-8 text")
    return text.replace("\ufeff", "")  # files that were joined have several byte-order marks
