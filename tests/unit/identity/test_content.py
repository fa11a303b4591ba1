"""What `tk.hashed_code` and `tk.hashed_file` count, what they ignore, and what they read."""

import os
import pathlib
import shutil
import time

import pytest
from support.harness import wait_until
from support.in_process import Step, empty_model  # noqa: F401

from sisyphus import gs, tk
from sisyphus.base.errors import UserError
from sisyphus.identity import code_form, content
from sisyphus.job_path import FileEdited, check_unchanged
from sisyphus.provenance import definitions

PROJECT = {
    "pkg/__init__.py": "",
    "pkg/run/train.py": "import os, near, sisyphus, data\nfrom pkg.models import *\ndef f(): from .. import late\n",
    "pkg/run/near.py": "import train, near\nfrom space.inner import leaf\n",
    "pkg/run/space/inner/leaf.py": "",
    "pkg/late.py": "",
    "pkg/models/__init__.py": "__all__ = ['net']\n",
    "pkg/models/net.py": "from .layers import SIZE\n",
    "pkg/models/layers.py": "SIZE = 2\n",
}
UNUSED = [
    "pkg/run/__init__.py",
    "pkg/models.py",
    "pkg/models/other.py",
    "pkg/run/sisyphus/__init__.py",
    "pkg/run/data/x.py",
    "os.py",
]


def write(name, data=""):
    file = pathlib.Path(name)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(data.encode() if isinstance(data, str) else data)
    return name


def digest(path):
    return path.hash_overwrite[1]


def test_a_script_is_hashed_by_just_the_modules_that_it_reaches_wherever_they_lie():
    for name, text in (PROJECT | dict.fromkeys(UNUSED, "not Python!")).items():
        write(f"here/{name}", text)
    script = tk.hashed_code("here/pkg/run/train.py")
    assert digest(script) == "code:5a6cd4cba09c45ddf24634ad588dc2dee090d9e55abe74fc76560d5a4bddfdb5"
    shutil.copytree("here", "else/where")
    os.symlink("else/where/pkg/run/train.py", "link.py")
    assert Step(script) is Step(tk.hashed_code("else/where/pkg/run/train.py")) is Step(tk.hashed_code("link.py"))
    for name, text in PROJECT.items():
        write(f"here/{name}", f"{text}EDITED = 1\n")
        with pytest.raises(FileEdited, match="or a module that it imports"):
            check_unchanged(script)
        write(f"here/{name}", f'"""A docstring."""\n{text}# a comment\n')
        check_unchanged(script)
    write("here/pkg/late.py", "half an edit (")
    with pytest.raises(FileEdited):
        check_unchanged(script)


def test_a_script_has_one_hash_however_it_is_saved():
    text = 'if x:\n    y = """é\n""" f"{x=}"\n'
    forms = [
        text.encode(),
        text.encode("utf-8-sig"),
        text.replace("\n", "\r\n").encode(),
        text.replace("\n", "\r").encode(),
        text.replace("    ", "\t").rstrip().encode(),
        f"#!/bin/python\r\n# coding: latin-1\r\n{text}".encode("latin-1"),
        b"if (x): y = f'\\xe9\\nx={x!r}'; pass",
    ]
    assert len({digest(tk.hashed_code(write("train.py", form))) for form in forms}) == 1


@pytest.mark.parametrize(
    "source", [b"\n\ndef f(:\n", b"\n\nx = '\xff'\n", b"\n\nx = 1\0\n", b"if x:\n\ty\n        z\n"]
)
def test_a_syntax_error_names_its_file_and_line(source):
    write("model.py", source)
    with pytest.raises(UserError, match=r"train\.py cannot be hashed by its code: /.*/model\.py:3: "):
        tk.hashed_code(write("train.py", "import model"))


def test_a_field_of_a_later_python_changes_no_form():
    tree = code_form.parse(b"import a\ndef f(): return 1", "")
    before = code_form.form_of(tree)
    for node in tree.body:
        node._fields = (*node._fields, "is_lazy", "mode", "extras", "context")
        node.is_lazy, node.mode, node.extras, node.context = 0, "eager", [], code_form.ast.Load()
    assert code_form.form_of(tree) == before


def test_a_folder_is_hashed_by_the_names_and_contents_of_its_visible_files():
    write("a/x", "1"), write("a/sub/é", "2")
    folder = tk.hashed_file("a")
    assert digest(folder) == "folder:bf0915710c5b29db0527016f9840ec35e1bf5b55cf5ed2b3743fc78c0fd9effb"
    for name in ("b/.git/HEAD", "b/.hidden", "b/__pycache__/x.pyc"):
        write(name)
    os.mkdir("b/empty"), os.symlink("../a/x", "b/x"), os.symlink("../a/sub", "b/sub")
    assert Step(tk.hashed_file("b/")) is Step(folder)
    check_unchanged(folder.join_right("x"))
    os.rename("a/sub/é", "a/sub/e")
    for path in (folder, folder.join_right("x")):
        with pytest.raises(FileEdited):
            check_unchanged(path)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: os.symlink("gone", "a/bad"), "a/bad: No such file"),
        (lambda: os.symlink(".", "a/bad"), "a/bad: It is a link to a folder that holds it"),
        (lambda: os.symlink("..", "a/bad"), "a/bad: It holds the work directory"),
        (lambda: os.mkfifo("a/bad"), "a/bad: It is a pipe"),
        (lambda: os.rename("a/x", "a/.x"), "It holds no file, or only hidden ones"),
    ],
)
def test_a_folder_without_a_definite_content_is_refused(make, message):
    write("a/x"), make()
    with pytest.raises(UserError, match=message):
        tk.hashed_file("a")


def test_large_data_is_read_once_and_again_after_any_change():
    def bytes_read():
        return int(pathlib.Path("/proc/thread-self/io").read_text().split()[1])

    def load():
        """As a new process would."""
        wait_until(lambda: time.time() > max(os.stat(name).st_ctime for name in names) + 0.05)
        content._known.clear()
        before = bytes_read()
        return digest(tk.hashed_file("data")), (bytes_read() - before) >> 20

    names = [write(f"data/{name}", "0" * (1 << 20)) for name in "ab"]
    first, megabytes = load()
    assert megabytes == 2 and not os.path.exists(gs.WORK_DIR)
    os.mkdir(gs.WORK_DIR)
    assert [load(), load()] == [(first, 2), (first, 0)]

    status = os.stat("data/a")
    write("data/a", "1" * (1 << 20))
    os.utime("data/a", ns=(status.st_atime_ns, status.st_mtime_ns))
    second, megabytes = load()
    assert second != first and megabytes == 1
    (entry,) = pathlib.Path(gs.WORK_DIR, ".uphill/digests").iterdir()
    entry.write_text('{"a": [')
    assert [load(), load()] == [(second, 2), (second, 0)]


RECIPE = """
from lib import used, unused
SIZES = {"a": 1}
SIZES["b"] = 2
SIZES.update(c=3)
RATE, MEMORY = 0.1, None
rate = 5
def helper(): return SIZES, used
def other(): return 6
@function_job(rqmt={"mem": 7})
@decorated(8)
def evaluate(other, rate=RATE): return helper(), other, rate
class Train(Job):
    def __init__(self): self.rqmt = 9
    def run(self): self.step()
    def step(self): return other()
"""


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        *((old, "0", ["evaluate"]) for old in ("1}", "2\n", "3)", "8)")),
        ("from lib", "from elsewhere", ["evaluate"]),
        ("6\n", "0", ["Train"]),
        ("return other()", "return 0", ["Train"]),
        *((old, "0", []) for old in ("5\n", "7}", "9\n", "0.1,")),
        ("rate=RATE", "rate=RATE, added=None", []),
        ("unused", "more, imports", []),
    ],
)
def test_a_job_depends_on_only_that_part_of_its_module_which_it_uses(old, new, changed):
    def of(text, name):
        return definitions.digest_of(code_form.parse(text.encode(), ""), [name])

    edited = RECIPE.replace(old, new + old[-1] if new == "0" else new)
    assert [name for name in ("evaluate", "Train") if of(edited, name) != of(RECIPE, name)] == changed
