"""Reads a short file that a person wrote, whichever editor saved it."""

import codecs
import errno

from sisyphus.base.limits import LARGEST_TEXT_FILE


def read_text(path: str) -> str:
    """With plain line ends. Bytes that are no UTF-8 become U+FFFD, which does no harm in a comment."""
    with open(path, "rb") as file:
        data = file.read(LARGEST_TEXT_FILE + 1)
    if len(data) > LARGEST_TEXT_FILE:
        raise OSError(errno.EFBIG, f"It is larger than {LARGEST_TEXT_FILE >> 20} MiB")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell writes
    text = data.decode("utf-16" if is_wide else "utf-8", errors="replace")
    if "\0" in text:
        raise OSError(errno.EILSEQ, "It is not UTF-8 text")
    # Files that were joined have several byte-order marks.
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
