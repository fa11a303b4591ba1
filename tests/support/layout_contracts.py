"""The rules of the layout that import-linter has no contract for. pyproject.toml names them."""

import ast
import graphlib
import re
from pathlib import Path

from importlinter import Contract, ContractCheck, fields, output

PRIVATE = re.compile(r"_(?!_|sis_)")  # `_sis_` is the framework's share of the names in a user's job
# Documented, or the only way to what they do.
OF_THE_STANDARD_LIBRARY = {
    *("_asdict", "_field_defaults", "_fields", "_make", "_replace"),
    *("_SubParsersAction", "_actions", "_data", "_exit", "_getframe", "_ncallbacks", "_run_exitfuncs", "_shutdown"),
    "_run_module_as_main",
}
# Trainer and Lightning have no public way to these.
OF_THE_FRAMEWORKS = {
    "_can_stop_early",
    "_data_fetcher",
    "_load_from_checkpoint",
    "_save_checkpoint",
    "_should_check_val_fx",
}


class _ListsFaults(Contract):
    def check(self, graph, verbose):
        faults = list(self.faults(graph))
        return ContractCheck(kept=not faults, metadata={"faults": faults})

    def render_broken_contract(self, check):
        for fault in check.metadata["faults"]:
            output.print_error(fault, bold=False)


class NoCircles(_ListsFaults):
    """Among modules, whichever packages they are in."""

    forced = fields.SetField(subfield=fields.StringField())

    def faults(self, graph):
        imports = {module: graph.find_modules_directly_imported_by(module) - {"sisyphus"} for module in graph.modules}
        for line in self.forced:
            importer, imported = line.split(" -> ")
            imports[importer].remove(imported)
        try:
            graphlib.TopologicalSorter(imports).prepare()
        except graphlib.CycleError as error:
            yield " <- ".join(error.args[1])


class PlainNames(_ListsFaults):
    def faults(self, graph):
        for module in sorted(graph.find_descendants("sisyphus")):
            stem = Path(*module.split("."))
            file = stem.with_suffix(".py") if stem.with_suffix(".py").exists() else stem / "__init__.py"
            tree = ast.parse(file.read_text())
            defined = set(_defined_in(tree))
            if PRIVATE.match(stem.name):
                yield f"{file}: its name begins with an underscore"
            if file.parent.name == "sisyphus" and "__all__" not in defined and not stem.name.startswith("global_"):
                yield f"{file}: a module at the root is public, and lists its names in __all__"
            for line, name in _taken_from_others(tree, defined):
                if PRIVATE.match(name) and name not in OF_THE_STANDARD_LIBRARY | OF_THE_FRAMEWORKS:
                    yield f"{file}:{line}: {name} belongs to another module"


def _defined_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                yield name


def _taken_from_others(tree, defined):
    """A subclass may use what it inherits."""
    for node in ast.walk(tree):
        match node:
            case ast.ImportFrom(names=aliases):
                yield from ((node.lineno, alias.name) for alias in aliases)
            case ast.Attribute(value=ast.Name(id="self" | "cls") | ast.Call(func=ast.Name(id="super"))):
                pass
            case ast.Attribute(attr=name) if name not in defined:
                yield node.lineno, name
