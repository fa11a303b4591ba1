"""A newcomer breaks the main recipe, and gets on with only what the commands suggest."""

import re
import shlex
import shutil

import pytest
from support.harness import ROOT
from support.inspect_lab import data, stdout


def edit(file, pattern, replacement):
    text, count = re.subn(pattern, replacement, file.read_text(), count=1)
    assert count == 1
    file.write_text(text)


def suggestions(text):
    return [shlex.split(line) for line in re.findall(r"(?:^ +|: )sis (.*)$", text, re.MULTILINE)]


@pytest.mark.timeout(600)
def test_break_find_fix_rerun_and_then_see_what_a_change_does(setup):
    for name in ("config.py", "settings.py"):
        shutil.copy(ROOT / name, setup / name)
    shutil.copytree(ROOT / "recipes", setup / "recipes", ignore=shutil.ignore_patterns("__pycache__"))
    setup.env["CUDA_VISIBLE_DEVICES"] = ""
    edit(setup / "config.py", r"\bsteps=\d+", "steps=2")
    edit(setup / "recipes/language_model/text.py", r"\.read_bytes\(\)", ".read_bites()")
    setup.sis("manager", "config.py", status=1)

    (why,) = suggestions(stdout(setup, "status", "config.py"))
    explanation = stdout(setup, *why)
    assert explanation == stdout(setup, "why", "report.txt", "config.py").partition("waits for:\n\n")[2]
    file, line = re.findall(r'File "(.*)", line (\d+)', explanation)[-1]
    assert "read_bites" in (setup / file).read_text().splitlines()[int(line) - 1]

    edit(setup / file, "read_bites", "read_bytes")
    assert [words[0] for words in suggestions(explanation)] == ["retry", "manager"]
    for words in suggestions(explanation):
        setup.sis(*words)
    assert "bits per byte" in (setup / "output/report.txt").read_text(encoding="utf-8")

    edit(setup / "config.py", r"\blearning_rate=[\d.]+", "learning_rate=0.0003")
    diff = next(words for words in suggestions(stdout(setup, "why", "report.txt")) if words[0] == "diff")
    assert re.search(
        r"^In train .*\n  args\[--learning-rate\]: '[\d.]+' -> '0.0003'$", stdout(setup, *diff), re.MULTILINE
    )
    edit(setup / "recipes/language_model/pipeline.py", r"HELD_OUT_SHARE = [\d.]+", "HELD_OUT_SHARE = 0.25")
    changes = data(setup, "diff", "report.txt")["changes"]
    assert {(one["argument"], one["after"]) for one in changes} == {
        ("args[--learning-rate]", "'0.0003'"),
        ("held_out_share", "0.25"),
    }
