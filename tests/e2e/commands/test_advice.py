"""Every command that is printed as advice works when it is pasted into a shell."""

import html
import os
import re
import shlex

import pytest
from support.harness import SIS, wait_until
from support.inspect_lab import RECIPE, data, lab
from support.web_lab import Client

ODD = ["two  spaces", "it's $HOME *", "-dash", "exp.py", "line\nbreak"]


def paste(setup, command, status=0):
    path = {"PATH": f"{os.path.dirname(SIS)}:{os.environ['PATH']}"}
    return setup.sis("-c", command, command=["sh"], env=path, status=status)


def advice(text, start):
    """The commands that stand in backticks, or at the end of a line."""
    found = re.findall(
        rf"`(sis (?:--config \S+ )?{start}[^`]*)`|(?:: |^ +)(sis (?:--config \S+ )?{start}.*)$", text, re.M
    )
    assert found, text
    return [quoted or plain for quoted, plain in found]


def elsewhere(setup, body, settings=""):
    """In exp.py, so that advice which forgets the config fails."""
    lab(setup, body, settings)
    (setup / "config.py").rename(setup / "exp.py")


@pytest.mark.parametrize("alias", ODD)
def test_advice_about_a_failed_job_works_whatever_its_alias(setup, alias):
    elsewhere(setup, f"output(Step({alias!r}, does='assert exists(\"mended\")'), 'out')")
    setup.manager("exp.py", status=1)
    (why,) = advice(setup.sis("--config", "exp.py", "status"), "why")
    setup.write("mended")
    paste(setup, " && ".join(advice(paste(setup, why), "")))
    assert (setup / "output/out").exists()


def test_the_managers_advice_names_its_config_and_tells_namesakes_apart(setup):
    elsewhere(
        setup, "import twin\nfor n, kind in enumerate((Step, twin.Step)): output(kind('a', does='1 / 0'), str(n))"
    )
    setup.write("recipe/twin.py", "import lab\nclass Step(lab.Step): pass")
    (start,) = advice(setup.sis("manager", "exp.py", status=1), "manager")
    said = paste(setup, start, status=1)
    for retry in advice(said, "retry"):
        assert "continues in place" in paste(setup, retry)
    assert data(setup, "status", "exp.py")["counts"] == {"runnable": 2}
    assert "ZeroDivisionError" in paste(setup, advice(setup.manager("exp.py", status=1), "why")[0])
    assert paste(setup, f"echo y | {advice(said, 'manager')[0]}", status=1).count("Cleared Job") == 2


def test_advice_names_a_config_function_that_is_made_at_run_time(setup):
    lab(setup, "output(Step('a', does='1 / 0'))")
    setup.write("exp.py", "import config\nglobals()['main'] = config.py")
    assert "continues in place" in paste(setup, advice(setup.manager("exp.main", status=1), "retry")[0])


@pytest.mark.parametrize("words", [["--", "-dash", "b *", "exp.py"], ["alias/-dash", "alias/b *"]])
def test_the_advice_of_stop_continues_all_that_it_stopped(setup, words):
    elsewhere(setup, "for name in ('-dash', 'b *'): output(Step(name, does='wait_for(\"go\")'))")
    manager = setup.start_manager("exp.py")
    wait_until(lambda: len(setup.runs()) == 2 and all((setup / "alias" / name).exists() for name in setup.runs()))
    (retry,) = advice(setup.sis("stop", *words), "retry")
    manager.wait(1)
    paste(setup, retry)
    setup.write("go")
    setup.manager("exp.py")


def test_advice_about_new_and_stale_jobs_works(setup):
    elsewhere(setup, "output(Step('old  one'))")
    setup.manager("exp.py")
    setup.recipe(RECIPE.replace("log of", "words of"))
    elsewhere_too = (setup / "exp.py").read_text() + "    output(Step('new  one'), 'new')\n"
    setup.write("exp.py", elsewhere_too)
    assert "'old  one' -> 'new  one'" in paste(setup, *advice(setup.sis("why", "new", "exp.py"), "diff"))
    assert "old one" in paste(setup, *advice(setup.sis("table", "nothing", "exp.py", status=1), "find"))
    assert "Cleared old one" in paste(setup, *advice(setup.manager("exp.py"), "retry --fresh"))


def test_the_pages_advice_works(setup):
    elsewhere(setup, "output(Step('a b', does='1 / 0'))")
    setup.manager("exp.py", status=1)
    page = Client(setup.start("--config", "exp.py", "web")).page(f"/info/lab/{setup.job('Step').name}")
    why, retry = map(html.unescape, re.findall("<code>(sis .*?)</code>", page))
    assert "ZeroDivisionError" in paste(setup, why)
    assert "continues in place" in paste(setup, retry)


def test_the_advice_of_init_works(setup):
    command = setup.sis("init", "--", "-my setup").splitlines()[-1]
    assert shlex.split(command)[0] == "cd" and paste(setup, command).endswith("5\n")
