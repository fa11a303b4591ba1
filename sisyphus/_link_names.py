"""Where an alias or an output lies. No name leads out of its folder."""

import os

from sisyphus import _notices


def place(top: str, subfolder: str, name: str, origin: str) -> str:
    """Below `top`, a leading slash and a surplus `..` are dropped. Either comes of joining with an empty prefix."""
    inner = os.path.normpath(os.path.join(subfolder, name))
    if inner.startswith(("/", "..")):
        asked = os.path.join(top, inner)
        inner = os.path.relpath(asked, top)
        if inner.partition("/")[0] == "..":
            inner = os.path.normpath(f"/{subfolder}/{os.fspath(name)}").lstrip("/")
            message = f"{asked!r} lies outside {top}/, so it becomes {os.path.join(top, inner)!r}. Change the name."
            _notices.warn("name that leads out", message, origin)
    return os.path.join(top, "" if inner == "." else inner)
