"""The part of a module that one job's tasks use. The rest, such as other jobs and experiments, changes all the time."""

import ast
import gc
import hashlib
from collections.abc import Collection, Iterator
from types import FunctionType, ModuleType

from sisyphus.identity import code_form
from sisyphus.job import Job

_FOR_THE_MANAGER = ("__init__", "hash", "tasks", "update")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def held_by(job: Job) -> list[str]:
    """The functions and classes of its own module among its attributes, which its code need not name."""
    names, seen, stack = set(), set(), list[object](vars(job).values())
    while stack:
        value = stack.pop()
        if id(value) in seen or isinstance(value, Job | ModuleType):
            continue
        seen.add(id(value))
        if not isinstance(value, type | FunctionType):
            stack += [type(value), *gc.get_referents(value)]
        elif value.__module__ == type(job).__module__:
            names.add(_top_level_name(value))
    return sorted(names)


def classes_of(kind: type) -> list[str]:
    """A job's class and its bases, as far as they are in one module. A function job's has the function's name."""
    return sorted({_top_level_name(base) for base in kind.__mro__ if base.__module__ == kind.__module__})


def _top_level_name(value: type | FunctionType) -> str:
    return value.__qualname__.partition(".")[0]


def digest_of(
    tree: ast.Module, names: Collection[str], held: Collection[str] = (), left_out: Collection[str] = ()
) -> str:
    """Of a job's classes or function, and of the top-level statements that define what they mention or it holds."""
    statements = [part for statement in tree.body for part in _trimmed(statement, names, left_out)]
    imported = {name for one in statements if isinstance(one, ast.Import | ast.ImportFrom) for name in _bound(one, ())}
    binding: dict[str, list[ast.stmt]] = {}
    for statement in statements:
        for name in set(_bound(statement, imported)):
            binding.setdefault(name, []).append(statement)
    if not binding.keys() >= {*names}:  # it is made in some other way
        return hashlib.sha256(code_form.form_of(tree)).hexdigest()
    used: set[str] = set()
    stack = [*names, *held, "*"]
    while stack:
        if (name := stack.pop()) in binding and name not in used:
            used.add(name)
            stack += [mentioned for statement in binding[name] for mentioned in _mentioned(statement)]
    forms = (code_form.form_of(statement) for name in sorted(used) for statement in binding[name])
    return hashlib.sha256(b"\n".join(forms)).hexdigest()


def _trimmed(statement: ast.stmt, names: Collection[str], left_out: Collection[str]) -> list[ast.stmt]:
    """With one import to a statement, and without what only says how the job is submitted."""
    if isinstance(statement, ast.Import):
        return [ast.Import([alias]) for alias in statement.names]
    if isinstance(statement, ast.ImportFrom):
        return [ast.ImportFrom(statement.module, [alias], statement.level) for alias in statement.names]
    if isinstance(statement, _FUNCTIONS) and statement.name in names:
        del statement.decorator_list[:1]
        statement.args, statement.returns = _parameters_used(statement), None
    if isinstance(statement, ast.ClassDef) and statement.name in names:
        statement.body = [member for member in statement.body if not any(map(_is_for_the_manager, _bound(member, ())))]
        statement.body = [member for member in statement.body if getattr(member, "name", None) not in left_out]
    return [statement]


def _parameters_used(function: ast.FunctionDef | ast.AsyncFunctionDef) -> ast.arguments:
    """By name alone. Each job compares the defaults that it has used by their values."""
    mentioned = {node.id for statement in function.body for node in ast.walk(statement) if isinstance(node, ast.Name)}
    used = [ast.arg(name, lineno=0) for name in sorted(_parameters(function) & mentioned)]
    return ast.arguments(posonlyargs=[], args=used, kwonlyargs=[], kw_defaults=[], defaults=[])


def _parameters(function: ast.FunctionDef | ast.AsyncFunctionDef) -> set[str]:
    return {node.arg for node in ast.iter_child_nodes(function.args) if isinstance(node, ast.arg)}


def _is_for_the_manager(member: str) -> bool:
    return member in _FOR_THE_MANAGER or member.startswith("__sis_")


def _bound(statement: ast.stmt, imported: Collection[str]) -> Iterator[str]:
    """The names that it assigns, or changes as in `SIZES["a"] = 1` and `SIZES.update(a=1)`."""
    stack: list[ast.AST] = [statement]
    while stack:
        node = stack.pop()
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            yield node.name
            continue
        if isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield _base_name(node)
        elif isinstance(node, ast.Expr) and isinstance(getattr(node.value, "func", None), ast.Attribute):
            name = _base_name(node.value.func)  # type: ignore[attr-defined]
            if name not in imported:  # such as tk.register_output(...)
                yield name
        stack += ast.iter_child_nodes(node)


def _base_name(node: ast.AST) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def _mentioned(statement: ast.stmt) -> Iterator[str]:
    """The names that it may look up in the module."""
    stack: list[tuple[ast.AST, set[str]]] = [(statement, set())]
    while stack:
        node, hidden = stack.pop()
        if isinstance(node, ast.Name) and node.id not in hidden:
            yield node.id
        body = node.body if isinstance(node, _FUNCTIONS) else []
        inside = hidden | _local_names(node) if isinstance(node, _FUNCTIONS) else hidden
        stack += [(child, inside if child in body else hidden) for child in ast.iter_child_nodes(node)]


def _local_names(function: ast.FunctionDef | ast.AsyncFunctionDef) -> set[str]:
    assigned, stack = set(), list[ast.AST](function.body)
    while stack:
        node = stack.pop()
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            assigned.add(node.id)
        elif not isinstance(node, (*_FUNCTIONS, ast.ClassDef, ast.comprehension)):
            stack += ast.iter_child_nodes(node)
    declared = {name for node in ast.walk(function) if isinstance(node, ast.Global) for name in node.names}
    return (_parameters(function) | assigned) - declared
