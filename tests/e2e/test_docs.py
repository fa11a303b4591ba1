"""The manual agrees with the product: its examples run, its links lead somewhere, and it names all that is public."""

import argparse
import importlib
import inspect
import os
import pkgutil
import re
import runpy
from pathlib import Path

import pytest
from support.harness import ROOT, SIS

import sisyphus
from sisyphus.cli.main import build_parser

DOCS = ROOT / "docs"
MANUAL = sorted(DOCS.rglob("*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL]
# These may name private things, so naming a thing there neither documents it nor promises it.
FOR_CONTRIBUTORS = [ROOT / "CONTRIBUTING.md", DOCS / "internals/architecture.md"]
FOR_USERS = [page for page in PAGES if page not in FOR_CONTRIBUTORS]
RUN_ELSEWHERE = DOCS / "training/worker-groups.md"  # with the tests of GangJob
RUNNABLE = [page for page in PAGES if "```console" in page.read_text() and page != RUN_ELSEWHERE]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# (\S+\.py)\n")


def for_each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def words_in_code(*pages):
    """Only code counts, because "run" or "block" would be found in any prose."""
    text = "\n".join(page.read_text() for page in pages)
    code = [body for _, body in BLOCK.findall(text)] + re.findall(r"`([^`]+)`", BLOCK.sub("", text))
    return set(re.findall(r"[\w-]+", " ".join(code)))


def follow(page, setup):
    """Does as a reader would: saves the examples that name a file, and types the commands. Returns how many."""
    typed = 0
    for language, body in BLOCK.findall(page.read_text()):
        if language == "python" and (name := FILE_NAME.match(body)):
            setup.write(name[1], body)
        elif language == "console":
            for step in re.split(r"^\$ ", body, flags=re.MULTILINE)[1:]:
                command, *shown = step.splitlines()
                type_in(setup, command, shown)
                typed += 1
    return typed


def type_in(setup, command, shown):
    if command.startswith("cd "):
        setup.path /= command.removeprefix("cd ")
        return
    path = f"{Path(SIS).parent}{os.pathsep}{os.environ['PATH']}"
    output = setup.sis("-ec", command, command=["bash"], env={"PATH": path})
    lines = iter(output.splitlines())
    for wanted in shown:
        pattern = ".*".join(map(re.escape, wanted.split("...")))
        assert any(re.fullmatch(pattern, line) for line in lines), f"`{command}` did not print {wanted!r}:\n{output}"


@for_each(RUNNABLE)
def test_the_examples_run_as_shown(setup, page):
    assert follow(page, setup) > 0


@for_each(PAGES)
def test_every_python_example_compiles(page):
    for language, body in BLOCK.findall(page.read_text()):
        if language == "python":
            compile(body, page.name, "exec")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@for_each(PAGES)
def test_relative_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", BLOCK.sub("", page.read_text())):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_index_links_to_every_page():
    index = (DOCS / "index.md").read_text()
    names = [str(page.relative_to(DOCS)) for page in MANUAL]
    assert "start/tutorial.md" in names
    assert [name for name in names if f"({name})" not in index] == ["index.md"]


def test_the_readme_links_to_every_group():
    readme = (ROOT / "README.md").read_text()
    groups = {page.parent.name for page in MANUAL if page.parent != DOCS}
    assert set(re.findall(r"\(docs/index.md#(\w+)\)", readme)) == groups


def test_every_setting_is_documented():
    defaults = runpy.run_path(ROOT / "sisyphus" / "global_settings.py")
    settings = {name for name, value in defaults.items() if not name.startswith("_") and not inspect.ismodule(value)}
    assert "WORK_DIR" in settings
    assert settings - words_in_code(DOCS / "reference/settings.md") == set()


def public_modules():
    names = [module.name for module in pkgutil.iter_modules(sisyphus.__path__) if not module.name.startswith("_")]
    modules = [sisyphus, *(importlib.import_module(f"sisyphus.{name}") for name in {*names, "engines", "jobs"})]
    return [module for module in modules if hasattr(module, "__all__")]


def test_every_public_name_is_documented():
    documented = words_in_code(*FOR_USERS)
    public = {(module.__name__, name) for module in public_modules() for name in module.__all__}
    assert ("sisyphus.jobs", "TrainingJob") in public
    assert [f"{module}.{name}" for module, name in sorted(public) if name not in documented] == []


def commands_and_flags(parser):
    for action in parser._actions:
        if action.help != argparse.SUPPRESS:
            yield from action.option_strings
        for name, command in action.choices.items() if isinstance(action.choices, dict) else ():
            yield name
            yield from commands_and_flags(command)


def test_every_command_and_flag_is_documented():
    known = set(commands_and_flags(build_parser()))
    assert {"manager", "-co", "--keep_value"} <= known
    assert known - words_in_code(DOCS / "reference/commands.md") == set()


@for_each(FOR_USERS)
def test_no_private_module_is_named_where_that_would_promise_it(page):
    assert re.findall(r"\bsisyphus(?:[./]\w+)*[./]_[a-z]\w*", page.read_text()) == []
