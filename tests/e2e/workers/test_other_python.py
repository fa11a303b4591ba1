"""rqmt["python"]: a task under another environment's interpreter."""

import shutil
import sys

from contracts.engine_contract import steps
from support import environment_lab as lab
from support.harness import LOCAL_SETTINGS, ROOT

from sisyphus.base.invocation import BRIDGE_SCRIPT


def test_every_kind_of_task_runs_under_a_bare_python(setup):
    setup.write("settings.py", LOCAL_SETTINGS.replace("cpus=2", "cpus=2, env={'FROM_ENGINE': 'yes'}"))
    lab.every_kind_of_task_runs_under_a_bare_python(setup, nodes=1)


def test_what_a_tasks_process_may_import_needs_only_the_standard_library(setup):
    code = """if True:
        import sisyphus, sisyphus.engines as engines, sisyphus.jobs as jobs, sisyphus.worker.other_python
        import sisyphus.localengine, sisyphus.son_of_grid_engine
        import sisyphus.simple_linux_utility_for_resource_management_engine

        for module in (sisyphus, engines, jobs):
            for name in module.__all__:
                getattr(module, name)
        built = engines.LocalEngine(gpus=1, lock_gpus=True), engines.SlurmEngine({}), engines.SonOfGridEngine({})
        built += engines.HostsEngine(hosts=["localhost"]), engines.RayEngine("127.0.0.1:6379")
        print(len(built), "engines")
    """
    python, path = lab.bare_environment(setup) / "bin/python", BRIDGE_SCRIPT.rpartition("/")[0]
    assert path.startswith(str(ROOT))
    assert "5 engines" in setup.sis("-c", code, command=[python], env={"PYTHONPATH": path})


def test_an_unusable_python_is_refused_before_submission_and_each_is_asked_once(setup):
    scripts = {"old": "echo Python 3.8", "broken": "echo no libpython >&2", "good": f'exec "{sys.executable}" "$@"'}
    for name, script in scripts.items():
        setup.write(f"env/{name}", f'#!/bin/sh\n[ "$1" = -c ] && echo {name} >>asked\n{script}\n').chmod(0o755)
    setup.write("env/plain")
    steps(
        setup,
        """
        for python in ("env/old", "env/broken", "env/good", "env/plain", "env/missing", "no-such-python", 3.12):
            for name in "ab":
                tk.register_output(f"{python}-{name}", Step(name, rqmt={"python": python}).out)
        """,
    )
    output = setup.manager(status=1)
    for refusal in (
        "env/old is Python 3.8, which is too old",
        "env/broken does not answer as Python does, but with 'no libpython'",
        "env/plain cannot be executed on",
        "env/missing does not exist on",
        "its Python no-such-python does not exist on",
        "python=3.12 is not an interpreter",
    ):
        assert refusal in output
    assert sorted(setup.runs()) == ["a", "b"] and len(setup.submit_logs()) == 2
    assert sorted((setup / "asked").read_text().split()) == sorted(scripts)


def test_a_python_that_is_gone_when_the_task_starts_fails_it_once(setup):
    setup.write("env/python", f'#!/bin/sh\nrm "$0"\nexec "{sys.executable}" "$@"\n').chmod(0o755)
    shutil.copy(setup / "env/python", setup / "env/ranks")
    setup.write("train.py")
    steps(
        setup,
        """
        from sisyphus.jobs import Recovery, TrainingJob

        tk.register_output("a", Step("a", resume="run", rqmt={"python": "env/python"}).out)
        tk.register_output("t", TrainingJob("train.py", rqmt={"python": "env/ranks"}, recover=Recovery()).out_dir)
        """,
    )
    output = setup.manager(status=1)
    assert "env/python: No such file or directory" in output and "env/ranks is missing on" in output
    assert len(setup.submissions("Step")) == len(setup.submissions("TrainingJob")) == 1
    assert "Restarting" not in (setup.job("TrainingJob") / "log.run.1").read_text()


def test_an_environment_may_be_another_jobs_output(setup):
    setup.recipe("""
        from sisyphus.jobs import function_job

        @function_job
        def make(*, out_dir):
            subprocess.run([sys.executable, "-m", "venv", "--without-pip", out_dir], check=True)

        @function_job
        def use(environment):
            return os.path.samefile(sys.prefix, environment)
    """)
    setup.config("""
        folder = make().out_dir
        tk.register_output("same", use(folder).update_rqmt("run", {"python": folder}).out)
    """)
    assert "2 jobs would run" in setup.sis("plan", "config.py")
    setup.manager()
    assert (setup / "output/same").read_text() == "True\n"


def test_a_wrapper_without_uphill_fails_once(setup):
    lab.a_wrapper_without_uphill_fails_once(setup)


def test_a_missing_program_gets_one_more_chance_on_another_node(setup):
    setup.settings("SIS_COMMAND = ['/no/such/python', 'sis']")
    steps(setup, 'tk.register_output("a", Step("a").out)')
    assert "its worker cannot start: Could not start /no/such/python" in setup.manager(status=1)
    assert len(setup.submissions("Step")) == 2
