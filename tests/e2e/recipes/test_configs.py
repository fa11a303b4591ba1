"""Configs, settings files, and what is said about mistakes in them."""

import re

import pytest

SHOW = "def {name}(*args):\n    print(__name__, '{name}', args)\n"
RECIPE = """
class Step(Job):
    def __init__(self, x=None):
        self.out = self.output_path("out")

    def run(self):
        note("ran")
        write(self.out)
"""


def load(setup, names, **options):
    return setup.python(
        f"from sisyphus.loader import config_manager; config_manager.load_configs({names!r})", **options
    )


def assert_only_users_frames(output, *files):
    assert re.findall(r'File "(?:.*/)?(.*)", line', output) == list(files), output


def test_a_config_is_named_as_a_file_or_a_function_with_literal_arguments(setup):
    for file in ("config/exp.py", "recipe/pkg/exp.py"):
        setup.write(file, SHOW.format(name="py") + SHOW.format(name="run"))
    calls = {
        "config/exp.py": "config.exp py ()",
        "config/exp.run": "config.exp run ()",
        "config.exp.run()": "config.exp run ()",
        "config.exp.run(1, 'a/b.c(', (2, 3))": "config.exp run (1, 'a/b.c(', (2, 3))",
        "recipe/pkg/exp.py": "pkg.exp py ()",
        "recipe.pkg.exp.py": "recipe.pkg.exp py ()",
    }
    assert load(setup, list(calls)).splitlines() == list(calls.values())


def test_the_default_config_is_the_file_and_else_the_packages_main(setup):
    assert "sis init" in setup.manager(status=1)
    setup.write("config/__init__.py", SHOW.format(name="main"))
    assert load(setup, None) == "config main ()\n"
    (setup / "config").rename(setup / "aside")
    setup.write("config.py", SHOW.format(name="py"))
    assert load(setup, []) == "config py ()\n"


def test_a_config_without_py_is_only_imported_and_main_is_suggested(setup):
    setup.write("config.py", "print('imported')\ndef main():\n    print('called')")
    output = load(setup, "config.py")
    assert ("imported\n" in output, "called\n" in output, "config.main" in output) == (True, False, True)


def test_import_paths_come_after_sys_path_and_are_read_at_each_import(setup):
    for file in ("recipe/json.py", "extra/one.py", "extra/two.py"):
        setup.write(file)
    setup.python("""
        import importlib.util, sys
        before = list(sys.path)
        from sisyphus import gs
        import json
        assert json.loads and sys.path == before and not importlib.util.find_spec("one")
        gs.IMPORT_PATHS = ["extra/one"]
        assert importlib.util.find_spec("one") and not importlib.util.find_spec("two")
    """)


def test_settings_files_run_in_order_on_top_of_the_defaults_and_variables_come_last(setup):
    setup.write("a.py", "DEFAULT_ENVIRONMENT_SET['N'] = 1\nSITE = os.sep\nLAST = 'a'\ndef last():\n    return LAST")
    setup.write("b.py", "SITE += 'b'\nLAST = 'b'\nSTART_KERNEL = False")
    env = {
        "SIS_GLOBAL_SETTINGS_FILE": "a.py:none.py:b.py",
        "SIS_LAST": "[1]",
        "SIS_TEXT": "a b",
        "SIS_IMPORT_PATHS": "x:y/",
    }
    code = """
        from sisyphus import gs
        assert (gs.DEFAULT_ENVIRONMENT_SET["N"], gs.SITE, gs.last(), gs.TEXT) == (1, "/b", [1], "a b")
        assert gs.IMPORT_PATHS == ["x", "y/"] and not hasattr(gs, "RASR_ROOT")
        assert gs.ENVIRONMENT_SETTINGS["SIS_LAST"] == "[1]" and "SITE += 'b'" in gs.GLOBAL_SETTINGS_FILE_CONTENT
    """
    assert setup.python(code, env=env) == ""


def test_setup_path_finds_files_beside_a_recipe_and_hashes_them_by_package(setup):
    setup.write("recipe/pkg/sub/__init__.py", "from sisyphus import setup_path\nPath = setup_path(__package__)")
    output = setup.python("import sisyphus; from pkg.sub import Path; print(Path('a').path, Path('a').hash_overwrite)")
    assert output == "recipe/pkg/sub/a (None, 'pkg/sub/a')\n"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("config/none.py", "there is no config/none.py"),
        ("config.exp.none", "has no function none. It defines: py"),
        ("config/my-exp.py", "is not the name of a config"),
        ("config.exp.py(x)", "must be Python literals"),
    ],
)
def test_a_wrong_config_name_is_explained_without_a_traceback(setup, name, words):
    setup.write("config/exp.py", SHOW.format(name="py"))
    output = setup.manager(name, status=1)
    assert words in output
    assert "Traceback" not in output


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("import not_installed", "No module named 'not_installed'"),
        ("x = = 1", "SyntaxError"),
        ("Step(1, 2)", "Step() takes from 1 to 2 positional arguments but 3 were given"),
        ("Step(z=1)", "Step() got an unexpected keyword argument 'z'"),
        ("Step({'a': [object()]})", "argument x['a'][0] cannot be hashed"),
        ("x = []; x.append(x); Step(x)", "contains itself"),
        ("Step(sis_tags=['a b'])", "The tag 'a b' is not allowed"),
        ("tk.register_output('out', Step())", "must be a Path or Variable, not Step"),
        ("tk.Path(1)", "A path is given as a str"),
        ("tk.register_output(None, Step().out)", "The name of an output must be a str"),
    ],
)
def test_a_mistake_in_a_config_shows_the_users_line_and_none_of_ours(setup, statement, words):
    setup.recipe(RECIPE)
    setup.config(statement)
    output = setup.manager(status=1)
    assert words in output
    assert 'config.py", line 4' in output
    assert_only_users_frames(output, "config.py")


def test_a_mistake_in_a_constructor_shows_the_way_from_the_config_to_the_recipe(setup):
    setup.recipe(RECIPE.replace('"out")', '"out" + x)'))
    setup.config("Step(1)")
    assert_only_users_frames(setup.manager(status=1), "config.py", "lab.py")


def test_a_mistake_in_the_settings_shows_its_line(setup):
    setup.write("settings.py", "A = 1\nB = C")
    output = setup.manager(status=1)
    assert 'settings.py", line 2' in output
    assert_only_users_frames(output, "settings.py")


def test_an_attribute_that_cannot_be_pickled_is_named_and_stops_only_its_job(setup):
    setup.recipe(RECIPE)
    setup.config("""
        Step(1).options = {"hook": lambda: 1}
        for x in (1, 2):
            tk.register_output(str(x), Step(x).out)
    """)
    output = setup.manager(status=1)
    assert "config.py:5: Step: attribute options['hook'] cannot be pickled" in output
    assert_only_users_frames(output)
    assert setup.runs() == ["ran"]


def test_a_finished_job_may_hold_what_cannot_be_pickled(setup):
    setup.recipe(RECIPE)
    setup.config('tk.register_output("out", Step().out)')
    setup.manager()
    setup.recipe(RECIPE.replace("self.out =", "self.hook = lambda: 1\n        self.out ="))
    assert re.search(r"WARNING: config.py:4: Step holds \S+<lambda>", setup.manager())


def test_repeated_warnings_are_folded_into_one_line(setup):
    setup.recipe(RECIPE)
    setup.config("""
        for n in range(50):
            tk.register_output(str(n), Step(tk.Path(f"{gs.BASE_DIR}/{n}")).out)
    """)
    (warning,) = [line for line in setup.sis("manager", answers="n\n", status=None).splitlines() if "absolute" in line]
    assert re.search(r"config.py:6: .*\(and 49 more like it\)", warning)


def test_a_warning_names_the_users_line_even_through_the_standard_library(setup):
    setup.recipe(RECIPE)
    setup.config("import json; json.dumps(tk.Variable('v', backup=1), default=str)")
    assert "config.py:4: Variable 'v' gives its backup" in load(setup, None)


@pytest.mark.parametrize(
    ("typed", "namesake"),
    [
        ("./lab.py", "recipe/lab.py"),
        ("lab.py", "recipe/lab/__init__.py"),
        ("random.py", None),
        ("test.py", None),
        ("psutil.py", None),
        ("config.py", "elsewhere/config.py"),
        ("config.py", "config/__init__.py"),
        ("config/exp.py", "config.py"),
        ("recipe/exp.py", "elsewhere/exp.py"),
    ],
)
def test_a_typed_file_is_loaded_whatever_else_has_its_module_name(setup, typed, namesake):
    if namesake is not None:
        setup.write(namesake, "print('the namesake')\ndef py(): pass")
    setup.write(typed, "import random\ndef py(): print('typed', random.choice([1]))")
    assert setup.sis("console", "-s", typed, env={"PYTHONPATH": str(setup / "elsewhere")}) == "typed 1\n"


def test_a_function_is_taken_from_the_file_that_has_it_and_a_tie_is_named(setup):
    setup.write("test.py", SHOW.format(name="main"))
    setup.write("config.py", SHOW.format(name="main") + SHOW.format(name="own"))
    setup.write("config/__init__.py", SHOW.format(name="main"))
    setup.write("exp.py", SHOW.format(name="main"))
    setup.write("recipe/exp.py", SHOW.format(name="main"))
    names = ["test.main", "config.own", "config.main", "exp.main"]
    *calls, warning = setup.sis("console", "-s", *names, env={"PYTHONUNBUFFERED": "1"}).splitlines()
    assert [call.split()[1] for call in calls[:2]] == ["main", "own"]
    assert calls[2:] == ["config main ()", "exp main ()"]
    assert "recipe/exp.py, and not from exp.py" in warning


def test_a_config_file_that_does_not_exist_is_not_replaced_in_silence(setup):
    setup.write("recipe/exp.py", SHOW.format(name="py"))
    assert "there is no random.py" in setup.manager("random.py", status=1)
    assert re.search("no such file, so .*recipe/exp.py is loaded", load(setup, "exp.py"))


def test_a_job_class_keeps_its_configs_module_name_or_the_clash_is_named(setup):
    setup.write("config.py", "from sisyphus import *\nclass Own(Job): pass\ndef py(): print(Own().job_id())")
    assert load(setup, "config.py").startswith("config/Own.")
    setup.write("config/__init__.py")
    assert re.search("belongs to .*config/__init__.py. Rename config.py", setup.manager("config.py", status=1))


@pytest.mark.parametrize(
    ("body", "status"), [("sys.exit()", 1), ("sys.exit(3)", 3), ("tk.register_callback(sys.exit, 0)", 1)]
)
def test_a_config_that_exits_is_named_and_fails_the_command(setup, body, status):
    setup.recipe(RECIPE)
    setup.config(body)
    assert "called sys.exit()" in setup.manager(status=status)


def test_the_configs_that_did_not_reach_their_end_are_remembered(setup):
    setup.write("whole.py", "async def py(): pass")
    setup.write("exits.py", "raise SystemExit(0)")
    setup.write("raises.py", "import asyncio\nasync def py(): await asyncio.sleep(0); 1 / 0")
    code = """
        import contextlib
        from sisyphus.loader import config_manager, loading
        for name in ("whole.py", "exits.py", "raises.py", "absent.py"):
            with contextlib.suppress(BaseException):
                config_manager.load_configs(name)
        print(*sorted(set(loading.incomplete)))
    """
    assert setup.python(code) == "absent.py exits.py raises.py\n"
