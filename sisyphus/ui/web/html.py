"""Builds HTML and SVG in which every string is text, unless this module made it."""

import html
import re
from collections.abc import Iterable
from typing import Union

_COLOURS = re.compile(r"\x1b\[[0-9;]*[mK]")
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_EMPTY = frozenset({"img", "input", "link", "meta"})


class Html(str):
    __slots__ = ()


Content = Union[str, int, None, Iterable["Content"]]  # noqa: UP007  # it names itself


def tag(kind: str, /, *content: Content, **attributes: str | float | None) -> Html:
    """`kind` may carry classes, as in "td.number". An attribute's underscores become dashes, and None drops it."""
    name, *classes = kind.split(".")
    named = {"class": " ".join(filter(None, classes)) or None} | attributes
    opening = "".join(f' {key.replace("_", "-")}="{_value(one)}"' for key, one in named.items() if one is not None)
    return Html(f"<{name}{opening}>" if name in _EMPTY else f"<{name}{opening}>{join(content)}</{name}>")


def join(content: Content) -> Html:
    if isinstance(content, Html):
        return content
    if content is None or isinstance(content, str | int):
        return Html("" if content is None else _escaped(str(content)))
    return Html("".join(map(join, content)))


def _value(value: str | float) -> str:
    return _escaped(value) if isinstance(value, str) else f"{round(value, 2):.12g}"


def _escaped(text: str) -> str:
    """Colour codes are dropped. Other control characters are shown, as ␛ for example."""
    return html.escape(_CONTROLS.sub(_picture, _COLOURS.sub("", text)))


def _picture(control: re.Match[str]) -> str:
    code = ord(control[0])
    return chr(0x2400 + code) if code < 0x20 else f"\\u{code:04x}"
