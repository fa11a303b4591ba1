"""The canonical form of Python source. Job ids hold it, so it never changes: docs/reference/hashing.md defines it."""

import ast
import itertools
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from sisyphus.identity import f_strings

# All other fields count only where they hold nodes, so one that a later Python adds changes no form.
_PLAIN_FIELDS = frozenset(
    {"arg", "asname", "attr", "conversion", "id", "is_async", "kwd_attrs", "level", "module", "name", "names", "rest"}
)
_OPERATORS = (ast.boolop, ast.operator, ast.unaryop, ast.cmpop)
_WITHOUT_POSITION = (*_OPERATORS, ast.arguments, ast.comprehension, ast.withitem, ast.match_case)


def parse(source: bytes, file: str) -> ast.Module:
    """Raises a SyntaxError that has a line, whatever is wrong."""
    source = source.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if b"\0" in source:
        raise SyntaxError("it holds a null byte", (file, source.partition(b"\0")[0].count(b"\n") + 1, None, None))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # such as of "\d", which whoever runs the file will hear
            tree = ast.parse(source, file)
            return f_strings.corrected(tree, source) if sys.version_info >= (3, 12) else tree
    except SyntaxError as error:
        error.lineno = error.lineno or 1
        raise
    except (ValueError, RecursionError, MemoryError) as error:
        raise SyntaxError(str(error) or "it is nested too deeply", (file, 1, None, None)) from None


def form_of(tree: ast.AST) -> bytes:
    words: list[str] = []
    stack: list[Any] = [tree]  # a long chain of `+` or `elif` is too deep for recursion
    while stack:
        item = stack.pop()
        if isinstance(item, str):
            words.append(item)
        else:
            stack += reversed(list(_parts(item)))
    return " ".join(words).encode()


def _parts(node: Any) -> Iterator[Any]:
    """Words, and the nodes that are still to be written."""
    node = _plain_text(node)
    if isinstance(node, ast.Constant | ast.MatchSingleton):
        yield _constant(node.value)
        return
    yield f"({type(node).__name__}"
    for name in sorted(node._fields):
        value = getattr(node, name, None)
        if name == "values" and type(node).__name__ in ("JoinedStr", "TemplateStr"):
            value = _joined(node.values)
        elif name == "targets" and isinstance(node, ast.Delete):
            value = list(_deleted(node.targets))
        if isinstance(value, list):
            items = [item for item in value if not _does_nothing(item)]
            if items and (name in _PLAIN_FIELDS or any(map(_is_syntax, items))):
                yield from (f"{name}=[", *(item if _is_syntax(item) else _constant(item) for item in items), "]")
        elif _is_syntax(value):
            yield from (f"{name}=", value)
        elif name in _PLAIN_FIELDS and value not in (None, 0, -1):
            yield from (f"{name}=", _constant(value))
    yield ")"


def _is_syntax(value: Any) -> bool:
    return isinstance(value, _WITHOUT_POSITION) or hasattr(value, "lineno")


def _does_nothing(statement: Any) -> bool:
    if isinstance(statement, ast.Expr):
        return isinstance(_plain_text(statement.value), ast.Constant)
    return isinstance(statement, ast.Pass)


def _joined(values: list[Any]) -> list[Any]:
    """Pythons differ in how they cut up the text of an f-string."""
    parts: list[Any] = []
    for is_text, group in itertools.groupby(values, lambda value: isinstance(value, ast.Constant)):
        if not is_text:
            parts += group
        elif text := "".join(part.value for part in group):
            parts.append(ast.Constant(text, lineno=0))
    return parts


def _deleted(targets: list[ast.expr]) -> Iterator[ast.expr]:
    """A formatter puts a long `del a, b` in parentheses, which makes a tuple."""
    for target in targets:
        yield from _deleted(target.elts) if isinstance(target, ast.Tuple) else [target]


def _plain_text(node: Any) -> Any:
    """An f-string without fields is a string."""
    if isinstance(node, ast.JoinedStr) and all(isinstance(part, ast.Constant) for part in node.values):
        return ast.Constant("".join(part.value for part in node.values))  # type: ignore[attr-defined]
    return node


def _constant(value: Any) -> str:
    """Not by repr(), which depends on Unicode's version and refuses large numbers."""
    if value is None or isinstance(value, bool):
        return str(value)
    if isinstance(value, str):
        return "s:" + value.encode(errors="surrogatepass").hex()
    if isinstance(value, bytes):
        return "b:" + value.hex()
    if isinstance(value, int):
        return f"i:{value:x}"
    if isinstance(value, float):
        return "f:" + value.hex()
    if isinstance(value, complex):
        return "j:" + value.imag.hex()
    return "..."
