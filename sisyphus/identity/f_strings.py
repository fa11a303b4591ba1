"""Reads f-strings as the language defines them. Releases of Python from 3.12 on get two things wrong in their trees.

They cut the label of `{a != b=}` or `{"#"=}` short, and resolve escapes in the format spec of a raw string.
"""

import ast
import io
import itertools
import os
import re
import tokenize
from typing import Any

_EQUALS_SIGN = re.compile(rb"(?:[\s)\\]|#[^\n]*\n)*(=)\s*")  # after a field's expression


class _Text:
    """In UTF-8, by which a tree counts its columns."""

    def __init__(self, source: bytes) -> None:
        encoding, _ = tokenize.detect_encoding(io.BytesIO(source).readline)
        self.data = source.decode(encoding, errors="replace").encode()
        self._lines = [0, 0, *itertools.accumulate(len(line) + 1 for line in self.data.split(b"\n"))]

    def start(self, node: ast.expr) -> int:
        return self._lines[node.lineno] + node.col_offset

    def end(self, node: ast.expr) -> int:
        assert node.end_lineno is not None and node.end_col_offset is not None
        return self._lines[node.end_lineno] + node.end_col_offset


def corrected(tree: ast.Module, source: bytes) -> ast.Module:
    """For a Python whose trees say where the parts of an f-string lie, which is one from 3.12 on."""
    if fields := _fields(tree):
        text = _Text(source)
        tree = _with_whole_labels(tree, fields, text)
        for field in _fields(tree):
            _keep_raw_spec(field, text)
    return tree


def _fields(tree: ast.Module) -> list[ast.FormattedValue]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.FormattedValue)]


def _with_whole_labels(tree: ast.Module, fields: list[ast.FormattedValue], text: _Text) -> ast.Module:
    """Parses again without the signs, and takes the labels from the text."""
    labels, unlabelled = {}, bytearray(text.data)
    for field in fields:
        if sign := _EQUALS_SIGN.match(text.data, text.end(field.value)):
            labels[text.start(field)] = text.data[text.start(field) + 1 : sign.end()].decode()
            unlabelled[sign.start(1)] = ord(" ")
    if not labels:
        return tree
    tree = ast.parse(unlabelled.decode())
    for string in [node for node in ast.walk(tree) if isinstance(node, ast.JoinedStr)]:
        for index, part in reversed(list(enumerate(string.values))):
            if isinstance(part, ast.FormattedValue) and text.start(part) in labels:
                string.values.insert(index, ast.Constant(labels[text.start(part)]))
                if part.conversion == -1 and part.format_spec is None:
                    part.conversion = ord("r")
    return tree


def _keep_raw_spec(field: ast.FormattedValue, text: _Text) -> None:
    parts = _texts_in_spec(field)
    written = [text.data[text.start(part) : text.end(part)].decode() for part in parts]
    if "\\" in "".join(written) and _is_in_raw_string(field, text):
        for part, value in zip(parts, written, strict=True):
            part.value = value


def _texts_in_spec(field: ast.FormattedValue) -> list[ast.Constant]:
    parts: list[Any] = getattr(field.format_spec, "values", [field.format_spec])
    own = [part for part in parts if isinstance(part, ast.Constant) and hasattr(part, "lineno")]  # and no label
    return own + [text for part in parts if isinstance(part, ast.FormattedValue) for text in _texts_in_spec(part)]


def _is_in_raw_string(field: ast.FormattedValue, text: _Text) -> bool:
    """Puts an escape in its place, and sees whether that stays. The tokenize module fails on some f-strings."""
    escape = rf"\x3f{os.urandom(8).hex()}"
    probe = ast.parse(f"{text.data[: text.start(field)].decode()} {escape}{text.data[text.end(field) :].decode()}")
    values = (node.value for node in ast.walk(probe) if isinstance(node, ast.Constant))
    return any(isinstance(value, str) and escape in value for value in values)
