"""Job and Task, as recipes written for the original use them."""

import copy
import os
import pickle
import traceback

import pytest
from support.in_process import Step, echo, empty_model, finish  # noqa: F401

import sisyphus
from sisyphus import Job, Path, Task, gs, tk
from sisyphus.hash import short_hash
from sisyphus.job import created_jobs, job_finished
from sisyphus.task import job_of, typed_rqmt


class Sliced(Job):
    def __init__(self):
        self.rqmt = {"mem": "512M", "time": "1:30:00", "gpu_mem": "24"}
        self.folder = self.output_path("folder", directory=True)

    def tasks(self):
        yield Task("run", rqmt=self.rqmt, args=range(7), parallel=3, mini_task=True)

    def run(self, number):
        pass


def test_one_id_is_one_object_whose_unhashed_arguments_stay_the_first():
    class Lenient(Step):
        @classmethod
        def hash(cls, parsed_args):
            return super().hash({"y": parsed_args["y"]})

    first = Lenient("first", y=1)
    assert Lenient("second", 1) is first is created_jobs[first.job_id()]
    assert first.x == "first"
    assert copy.copy(first) is copy.deepcopy(first) is first


def test_the_constructor_gets_copies_in_which_paths_keep_their_creator():
    given = {"path": Step().out}
    job = Step(given)
    given["late"] = 1
    assert job.x == {"path": Step().out}
    assert job.x is job._sis_kwargs["x"]
    assert job.x["path"] is not given["path"]
    assert job.x["path"].creator is Step()


def test_a_mixin_after_job_supplies_the_constructor_and_its_parameters():
    class Sized:
        def __init__(self, size=3):
            self.size = size

    class Mixed(Job, Sized):
        pass

    class Bare(Job):
        pass

    assert (Mixed().size, Mixed()._sis_kwargs) == (3, {"size": 3})
    assert Bare(1, a=2)._sis_kwargs == {"args": (1,), "kwargs": {"a": 2}}


def test_hash_sees_the_arguments_in_the_originals_order():
    class Ordered(Job):
        def __init__(self, a, b=1, c=2, *rest, d=3, **options):
            pass

        @classmethod
        def hash(cls, parsed_args):
            return "-".join(parsed_args)

    assert Ordered(0, z=0, d=0, c=0).job_id().endswith(".a-rest-options-d-c-b")


def test_a_constructor_that_raises_registers_nothing():
    class Broken(Job):
        def __init__(self):
            raise KeyError

    with pytest.raises(KeyError):
        Broken()
    assert not created_jobs


def test_inputs_are_the_paths_in_arguments_and_attributes_when_the_constructor_ends():
    class Reader(Job):
        def __init__(self, argument, default=Path("/default")):  # noqa: B008
            self.attribute = [Path("/attribute")]
            self.own = self.output_path("own").join_right("part")
            self.add_input(Path("/added"))

    job = Reader(Path("/argument") + ".gz")
    job.late = Path("/late")
    assert sorted(path.path for path in job._sis_inputs) == ["/added", "/argument", "/attribute"]


def test_a_job_as_an_argument_brings_all_of_its_paths_and_a_warning(caplog):
    inner = Step(Path("/in"))
    assert Step(inner)._sis_inputs == {Path("/in"), inner.out, inner.var}
    assert inner.job_id() in caplog.text


def test_tags_pass_from_inputs_to_jobs_and_are_not_hashed():
    tagged = Step(1, sis_tags={"b", "a"})
    assert Step(1) is tagged
    assert Step(tagged.out).tags == {"a", "b"}
    gs.JOB_USE_TAGS_IN_PATH = True
    assert tagged._sis_path() == f"work/{tagged.job_id()}.a.b"


def test_names_and_folders():
    gs.ALIAS_AND_OUTPUT_SUBDIR = "sub"
    job = Step()
    folder = f"work/{job.job_id()}"
    assert (job.get_aliases(), job.get_one_alias(), job.get_vis_name(), repr(job)) == (None,) * 3 + (f"Job<{folder}>",)
    assert job.add_alias("a").set_vis_name("v") is job
    assert (job.get_aliases(), job.get_vis_name(), str(job)) == ({"a"}, "v", f"Job<alias/sub/a {folder}>")
    assert (job.work_path(), job._sis_path("log.run", 2)) == (f"{folder}/work", f"{folder}/log.run.2")
    gs.ALIAS_AND_OUTPUT_SUBDIR, gs.WORK_DIR = "other", "elsewhere"
    assert Step()._sis_alias_prefixes == {"sub", "other"}
    assert job._sis_path(abspath=True) == f"{gs.BASE_DIR}/elsewhere/{job.job_id()}"


def test_a_repeated_output_path_is_the_first_and_a_repeated_variable_is_refused(caplog):
    job = Step()
    assert job.output_path("out") is job.out
    assert "out" in caplog.text
    with pytest.raises(AssertionError):
        job.output_var("var")


def test_keep_values():
    job = Step()
    assert job.keep_value() is None
    assert job.set_keep_value(7).keep_value() == 7
    job.out.keep_value(8)
    assert job.keep_value() == 8
    with pytest.raises(AssertionError):
        job.set_keep_value(100)


def test_attributes_can_be_set_in_bulk_and_fill_shell_commands():
    job = Step(1)
    job.set_attrs({"self": None, "x": 2, "z": 3})
    assert job.sh("echo {x} {z} {extra}", capture_output=True, extra=4) == "1 3 4\n"
    other = Step()
    other.set_default("x", Path("/default"))
    assert other._sis_inputs == {other.x} == {Path("/default")}


def test_update_is_called_until_it_adds_no_input_and_only_while_all_exist():
    class Growing(Step):
        def update(self):
            self.add_input(Step(2).out if Step(1).out in self._sis_inputs else Step(1).out)

    job = Growing()
    assert (job._sis_runnable(), job._sis_inputs) == (False, {Step(1).out})
    with pytest.raises(AssertionError):
        job._sis_tasks()
    finish(Step(1))
    finish(Step(2))
    assert (job._sis_runnable(), job._sis_inputs) == (True, {Step(1).out, Step(2).out})


def test_a_job_can_be_set_up_by_hand_although_its_input_is_missing():
    job = Step(Path("/missing"))
    assert not job._sis_setup()
    job._sis_setup_directory()
    assert tk.load_job(job._sis_path()) is job
    assert not job_finished(job._sis_path())
    finish(job)
    assert job_finished(job._sis_path())
    assert job._sis_finished()


def test_output_directories_are_made_at_set_up():
    Sliced()._sis_setup_directory()
    assert os.path.isdir(Sliced().folder)


def test_creation_traces_end_in_the_users_code():
    gs.JOB_ADD_STACKTRACE_WITH_DEPTH, gs.JOB_ADD_STACKTRACE_MAX_COUNT = 1, 2
    traces = [Step() for _ in range(3)][0]._sis_stacktrace  # noqa: RUF015
    assert [len(trace) for trace in traces] == [1, 1]
    assert __file__ in traceback.format_list(traces[0])[0]


class Fake(Job):
    """As in i6_experiments: stands for a finished job whose own arguments are no longer built."""

    def __init__(self, digest):
        self.digest = digest

    @classmethod
    def hash(cls, parsed_args):
        return parsed_args["digest"]

    def __reduce__(self):
        return fake_step, (self.digest,)


def fake_step(digest):
    job = type("Step", (Fake,), {"__module__": Step.__module__})(digest)
    sisyphus.job.created_jobs.pop(job.job_id())
    return job


def test_a_fake_job_gives_its_users_the_ids_that_the_real_one_would():
    fake = fake_step(Step._sis_hash_static({"x": 1, "y": None}))
    user = Step(Path("out", creator=fake))
    assert pickle.loads(pickle.dumps(fake)).job_id() == fake.job_id()
    assert Step(1) is not fake
    assert Step(Step(1).out) is user


def test_tasks_are_listed_late_and_know_their_files():
    job = Sliced()
    job.rqmt["cpu"] = 2
    (task,) = job._sis_tasks()
    assert task.rqmt() is typed_rqmt(task)
    assert task.rqmt() == {"mem": 0.5, "time": 1.5, "cpu": 2, "gpu_mem": "24", "engine": "short"}
    assert (job_of(task), task.task_name(), task.task_ids()) == (job, f"{job.job_id()}.run", [1, 2, 3])
    paths = [task.path(), task.path("work"), task.path("log", 2)]
    assert paths == [job._sis_path(), job.work_path(), job._sis_path("log.run.2")]
    assert (task.started(), task.error(), task.finished()) == (False, False, False)


def test_the_last_change_of_requirements_counts_and_only_a_replacement_drops_the_engine():
    job = Sliced().update_rqmt("run", {"gpu": 1}).set_rqmt("run", {"cpu": 4})
    assert job._sis_tasks()[0].rqmt() == {"cpu": 4}
    created_jobs.clear()
    merged = Sliced().set_rqmt("run", {"gpu": 1}).update_rqmt("run", {"mem": 2})._sis_tasks()[0].rqmt()
    assert merged == {"mem": 2, "time": 1.5, "gpu_mem": "24", "engine": "short"}


def test_the_worker_wrapper_is_the_one_in_force_when_the_job_was_made():
    gs.SIS_COMMAND = "python sis"
    plain = Step(1)
    gs.worker_wrapper = lambda job, task_name, call: [f"in-{task_name}", *call]
    wrapped = Step(2)
    assert plain._sis_tasks()[0].get_worker_call(3) == ["python", "sis", "worker", plain._sis_path(), "run", "3"]
    assert wrapped._sis_tasks()[0].get_worker_call()[:2] == ["in-run", "python"]


@pytest.mark.parametrize(
    ("options", "task_ids"),
    [({}, [1]), ({"args": []}, []), ({"args": iter("ab")}, [1, 2]), ({"parallel": 3}, [1, 2, 3])],
)
def test_task_ids(options, task_ids):
    assert Task("run", **options).task_ids() == task_ids


def test_a_task_as_an_argument_hashes_as_in_the_original_wherever_it_is_written():
    assert short_hash(Task("run")) == "g91UPGb6HpE4"
    assert short_hash(Task("run", update_rqmt=echo)) != "g91UPGb6HpE4"


def test_memory_can_be_given_in_terabytes():
    assert Task("run", rqmt={"mem": "1T"}).rqmt() == {"mem": 1024}


@pytest.mark.parametrize("rqmt", [{"time": "1:30"}, {"mem": "4GB"}, {"mem": None}], ids=str)
def test_a_malformed_requirement_names_the_line_of_its_task(rqmt):
    with pytest.raises(AssertionError, match=r"test_job_api.py:\d+: task 'run': (time|mem)="):
        Task("run", rqmt=rqmt).rqmt()


def test_the_star_import_gives_exactly_six_names():
    scope = {}
    exec("from sisyphus import *", scope)
    assert scope.keys() - {"__builtins__"} == {"Job", "Task", "Path", "gs", "tk", "setup_path"}


def test_a_script_can_clean_up_a_finished_job():
    job = Step()
    job._sis_setup_directory()
    assert not job._sis_cleanable()
    finish(job)
    job._sis_cleanup()
    assert os.path.isfile(job._sis_path("finished.tar.gz"))
    assert (job._sis_cleanable(), job_finished(job._sis_path())) == (False, True)


@pytest.mark.parametrize(("name", "is_outside"), [("../work/x", False), ("a/b/../../x", False), ("../../x", True)])
def test_an_output_outside_the_jobs_folder_brings_a_warning(caplog, name, is_outside):
    Step(1).output_path(name)
    assert ("outside the job's folder" in caplog.text) is is_outside
