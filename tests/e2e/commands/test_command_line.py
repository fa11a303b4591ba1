import pytest
from support.console_lab import folder, prepare


def test_no_command_prints_the_help(setup):
    output = setup.sis()
    assert all(word in output for word in ("usage: sis", "manager", "console", "shortcut", "worker", "init"))


@pytest.mark.parametrize("arguments", [["nonsense"], ["shortcut"], ["manager", "-co", "-io"], ["console", "--s"]])
def test_a_wrong_command_line_gets_the_usage(setup, arguments):
    assert "usage: sis" in setup.sis(*arguments, status=2)


def test_unique_prefixes_of_long_options_are_accepted(setup):
    prepare(setup)
    code = "import logging; print(logging.root.level, config_files, len(tk.sis_graph.jobs()))"
    assert setup.sis("--log", 30, "--conf", "config.py", "c", "--scr", "-c", code) == "30 ['config.py'] 3\n"
    setup.sis("m", "-r", "--inter", answers="never\n", status=1)
    assert not setup.runs()


def test_init_writes_a_setup_that_runs_without_a_question(setup):
    (setup / "settings.py").unlink()
    assert "WARNING" not in setup.sis("init")
    setup.sis("manager", "config.py")
    assert (setup / "output/words.txt").read_text() == "5\n"


def test_init_makes_the_folder_and_quotes_its_name(setup):
    assert "cd 'new/my setup' &&" in setup.sis("init", "new/my setup")
    assert (setup / "new/my setup/recipe/words.py").exists()


def test_init_overwrites_nothing(setup):
    before = (setup / "settings.py").read_text()
    assert "already has settings.py" in setup.sis("init", status=1)
    assert [path.name for path in setup.path.iterdir()] == ["settings.py"]
    assert (setup / "settings.py").read_text() == before
    assert "cannot be written" in setup.sis("init", "settings.py/below", status=1)


def test_a_script_runs_after_the_config_without_ipython(setup):
    prepare(setup)
    code = ["import sys", "print(tk.running_in_manager(), len(tk.sis_graph.jobs()), 'IPython' in sys.modules)"]
    assert setup.sis("console", "-s", "-c", code[0], "-c", code[1]) == "True 3 False\n"
    assert setup.sis("console", "--script", "config.py") == ""
    assert not (setup / "work").exists()


@pytest.mark.parametrize(("code", "status", "text"), [("1 / 0", 1, "ZeroDivisionError"), ("(", 1, "SyntaxError")])
def test_a_script_that_raises_fails(setup, code, status, text):
    assert text in setup.sis("console", "--skip_config", "--script", "-c", code, status=status)


def test_load_and_skip_config_load_no_config(setup):
    prepare(setup)
    setup.manager()
    setup.config("1 / 0")
    assert "ZeroDivisionError" in setup.sis("c", "-s", status=1)
    assert setup.sis("c", "--skip_config", "-s", "-c", "print(tk.sis_graph.jobs())") == "[]\n"
    loaded = ("--load", folder(setup, "c"), "--load", folder(setup, "a"))
    assert setup.sis("c", *loaded, "-s", "-c", "print([job.name for job in jobs])") == "['c', 'a']\n"
    assert "holds no job.save" in setup.sis("c", "--load", "recipe", "-s", status=1)


def test_the_interactive_console_is_ipython_with_the_graph(setup, tmp_path):
    prepare(setup)
    typed = "print('seen', get_ipython() is not None, start + len(tk.sis_graph.jobs()))\nexit\n"
    output = setup.sis("console", "-c", "start = 10", answers=typed, env={"IPYTHONDIR": str(tmp_path / "ipython")})
    assert "seen True 13" in output
