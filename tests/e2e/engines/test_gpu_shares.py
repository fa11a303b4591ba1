"""A task sees exactly its GPUs, and with lock_gpus no other task of the host has them."""

import json
import os
import signal
import uuid

import filelock
import psutil
import pytest
from support import gang_lab, training_lab
from support.harness import Setup, is_alive, wait_until
from support.training_lab import told
from support.worker_lab import JOB, lab_fixture, pids, release, several

from sisyphus.base import measuring, notices, visible_gpus
from sisyphus.base.errors import UserError
from sisyphus.base.visible_gpus import CUDA, HIP, ROCR
from sisyphus.engines import LocalEngine, RayEngine
from sisyphus.engines.local import slots
from sisyphus.model.environment import EnvironmentModifier

__all__ = ["lab_fixture"]

HOLD = """
import json

def body(job):
    write(f"{gs.BASE_DIR}/env.{job.name}", json.dumps(dict(os.environ)))
    write(f"{gs.BASE_DIR}/pid.{job.name}", f"{os.getppid()} {os.getpid()}")
    write(f"{gs.BASE_DIR}/started.{job.name}")
    wait_for(f"go.{job.name}")
"""
WAITS = "waits for GPUs that other tasks on this host have locked"


def prepare(setup, engine, config, settings=""):
    setup.settings(
        f"def engine():\n    from sisyphus.engines import LocalEngine\n    return LocalEngine({engine})\n{settings}"
    )
    setup.recipe(f"{HOLD}\nRESUMABLE = False\n{JOB}")
    setup.config(config)


def share_of(setup, name):
    pids(setup, name)
    return visible_gpus.share(json.loads((setup / f"env.{name}").read_text()))


def on_amd(share):
    """Which of eight GPUs ROCm would show."""
    gpus = list(range(8))
    for ids in (share.get(ROCR), share.get(HIP, share.get(CUDA))):
        if ids is not None:
            gpus = [gpus[int(index)] for index in ids.split(",") if index]
    return gpus


# Shares


@pytest.mark.parametrize(
    ("managers", "settings"),
    [
        ({CUDA: "4,6"}, f"DEFAULT_ENVIRONMENT_KEEP = set(); DEFAULT_ENVIRONMENT_SET[{HIP!r}] = '0'"),
        ({HIP: "4,6"}, "CLEANUP_ENVIRONMENT = False"),
        ({ROCR: "4,6"}, ""),
        ({ROCR: "2,4,6", HIP: "1,2"}, ""),
    ],
    ids=["cuda", "hip", "rocr", "rocr and hip"],
)
def test_local_tasks_divide_the_managers_gpus_whatever_the_settings(setup, managers, settings):
    prepare(setup, "cpus=3, gpus=2", several(a={"gpu": 1}, b={"gpu": 1}, c={}), settings)
    manager = setup.start_manager(env=managers)
    a, b, c = (on_amd(share_of(setup, name)) for name in "abc")
    release(setup, *"abc")
    manager.wait()
    assert (sorted([a, b]), c) == ([[4], [6]], [])


def test_the_share_that_ray_gives_on_amd_survives_the_clean_up():
    assert EnvironmentModifier(True, set(), {}).applied_to({HIP: "3", "OTHER": "x"}, {}) == {HIP: "3"}


def test_the_managers_gpus_are_never_exported_over_rays(monkeypatch):
    for name in (*visible_gpus.VARIABLES, "CUDA_HOME"):
        monkeypatch.setenv(name, "0")
    exported = RayEngine("127.0.0.1:1", export=["CUDA_*", "HIP_*", "ROCR_*"])._backend._exported()
    assert (exported["CUDA_HOME"], visible_gpus.share(exported)) == ("0", {})


def test_a_job_that_chooses_its_gpus_is_obeyed_on_amd_too():
    modifier = EnvironmentModifier(True, set(), {}).with_variable(CUDA, "", verbatim=True)
    assert on_amd(modifier.applied_to({CUDA: "3", HIP: "3"}, {})) == []


def test_the_workers_of_a_gang_divide_amds_gpus(setup):
    prepare(setup, "cpus=2, gpus=2", "pass")
    gang_lab.prepare(setup, "group(), {'a': group(2, gpu=1)}", "meet('a0', 'a1')")
    setup.manager(env={ROCR: "4,6"})
    shares = [visible_gpus.share(told(setup, f"0.{name}")) for name in ("controller0", "a0", "a1")]
    assert [on_amd(share) for share in shares] == [[], [4], [6]]
    assert [share[HIP] for share in shares] == ["", "0", "1"]  # by which torch counts


@pytest.mark.parametrize("name", visible_gpus.VARIABLES)
def test_gpus_that_an_empty_variable_hides_are_not_handed_out(monkeypatch, name):
    monkeypatch.setattr(os, "environ", {name: ""})
    LocalEngine()
    with pytest.raises(UserError, match=f"gpus=2, but {name}='' names only 0"):
        LocalEngine(gpus=2)


@pytest.mark.parametrize(
    ("env", "available", "warnings"),
    [({ROCR: "2,3"}, "2,3", 1), ({ROCR: "2,3"}, "1,0", 0), ({ROCR: "2,3", CUDA: "2,3"}, "2,3", 0), ({}, "2,3", 0)],
)
def test_available_gpus_beyond_those_that_rocm_shows_are_warned_of(monkeypatch, caplog, env, available, warnings):
    monkeypatch.setattr(os, "environ", dict(env))
    monkeypatch.setattr(notices, "_shown", set())
    LocalEngine(gpus=2, available_gpus=available)
    assert caplog.text.count("a task that gets 2 sees none") == len(caplog.messages) == warnings


# Locks


@pytest.fixture
def gpus():
    """Two that no other test has."""
    names = [f"GPU-{uuid.uuid4()}" for _ in range(2)]
    yield names
    for path in filter(os.path.lexists, map(slots.lock_file, names)):
        os.remove(path)


@pytest.fixture
def other(tmp_path):
    folder = Setup(tmp_path / "other")
    yield folder
    folder.end_processes()


def locking(gpus):
    return f"cpus=4, gpus={len(gpus)}, available_gpus={','.join(gpus)!r}, lock_gpus=True"


def is_free(gpu):
    try:
        with filelock.FileLock(slots.lock_file(gpu), blocking=False):
            return True
    except filelock.Timeout:
        return False


def test_a_second_setup_takes_the_free_gpu_and_then_waits(setup, other, gpus):
    prepare(setup, locking(gpus), several(a={"gpu": 1}))
    prepare(other, locking(gpus), several(b={"gpu": 1}, c={"gpu": 1}, d={}))
    first = setup.start_manager()
    assert share_of(setup, "a") == {CUDA: gpus[0]}
    second = other.start_manager()
    wait_until(lambda: WAITS in second.output)
    assert share_of(other, "d") == {CUDA: ""}
    (early,) = wait_until(lambda: [name for name in "bc" if (other / f"started.{name}").exists()])
    assert share_of(other, early) == {CUDA: gpus[1]}

    release(setup, "a")
    first.wait()
    assert share_of(other, "bc".replace(early, "")) == {CUDA: gpus[0]}
    release(other, *"bcd")
    assert second.wait().count(WAITS) == 1


def test_the_lock_outlives_the_manager_and_ends_with_a_killed_task(lab, gpus):
    lab.prepare(HOLD, several(a={"gpu": 1}), locking(gpus))
    manager = lab.start_manager()
    worker, _ = pids(lab)
    (server,) = psutil.Process(manager.pid).children()
    manager.kill()
    wait_until(lambda: not is_alive(server.pid))
    assert [is_free(gpu) for gpu in gpus] == [False, True]
    os.kill(worker, signal.SIGKILL)
    wait_until(lambda: is_free(gpus[0]))


def test_a_task_keeps_no_lock_but_its_own(setup, gpus):
    prepare(setup, locking(gpus), several(a={"gpu": 1}, b={"gpu": 1}, c={}))
    manager = setup.start_manager()
    a, b, _ = (share_of(setup, name)[CUDA] for name in "abc")
    release(setup, "a")
    wait_until(lambda: is_free(a))
    assert not is_free(b)
    release(setup, *"bc")
    manager.wait()


def test_the_gpu_of_an_elastic_tasks_lost_worker_is_unlocked_at_once_and_goes_to_the_one_that_joins(setup, gpus):
    prepare(setup, locking(gpus), "pass")
    arguments = "nodes=2, min_nodes=1, rqmt={'gpu': 1}, recover=Recovery(after=0)"
    training_lab.prepare(setup, arguments, "meet()\nwhile RUN < 2 and not runtime.stop_requested(): time.sleep(0.05)")
    manager = setup.start_manager()
    kept, lost = (told(setup, f"0.{rank}") for rank in (0, 1))
    manager.kill()
    os.kill(lost["parent"], signal.SIGKILL)
    wait_until(lambda: is_free(lost[CUDA]))
    assert told(setup, "1.0")[CUDA] == kept[CUDA] and not is_free(kept[CUDA])
    setup.manager()
    assert told(setup, "2.1")[CUDA] == lost[CUDA]


def test_a_new_manager_counts_the_gpu_of_a_worker_that_has_joined(setup):
    prepare(setup, "cpus=4, gpus=2", several(a={"gpu": 1}))
    setup.write("other.py", (setup / "config.py").read_text())
    arguments = "nodes=2, min_nodes=1, rqmt={'gpu': 1}, recover=Recovery(after=0)"
    training_lab.prepare(setup, arguments, "meet()\nwhile not runtime.stop_requested(): time.sleep(0.05)")
    manager = setup.start_manager()
    os.kill(told(setup, "0.1")["parent"], signal.SIGKILL)
    joined = told(setup, wait_until(lambda: [path.name[5:] for path in setup.path.glob("told.[12].1")])[0])
    manager.kill()

    manager = setup.start_manager("other.py")
    wait_until(lambda: "Adopted task" in manager.output and "queue(1)" in manager.output)
    assert not (setup / "started.a").exists()
    os.kill(joined["parent"], signal.SIGKILL)
    assert share_of(setup, "a") == {CUDA: joined[CUDA]}


def test_a_task_that_gets_only_some_of_its_gpus_holds_none(gpus):
    with filelock.FileLock(slots.lock_file(gpus[1])):
        assert slots.acquire(gpus, 2) is None
        assert is_free(gpus[0])


def test_a_gpu_has_one_lock_however_it_is_numbered(monkeypatch):
    import pynvml

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda index: index)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUUID", lambda handle: f"GPU-{handle}")
    monkeypatch.setattr(measuring, "gpu_uuid", measuring.gpu_uuid.__wrapped__)
    sixth = slots.lock_file("GPU-6")
    assert slots.lock_file("6") == sixth
    monkeypatch.setenv(ROCR, "4,6")
    assert slots.lock_file("1") == sixth


@pytest.mark.root
def test_the_locks_are_shared_between_users_whatever_their_umask(setup, gpus):
    code = f"""
        import os, filelock
        from sisyphus.engines.local import slots

        def acquire_as(user):
            os.seteuid(user)
            try:
                return slots.acquire({gpus}, 1)
            finally:
                os.seteuid(0)

        os.umask(0o077)
        filelock.lock_descriptor(os.open(".", os.O_RDONLY), blocking=False)  # imports what that needs
        first, second, third = map(acquire_as, (5, 6, 6))
        slots.close(first.values())
        print(*first, *second, third, *acquire_as(6))
    """
    assert setup.python(code).split() == [*gpus, "None", gpus[0]]


def test_a_lock_that_cannot_be_opened_is_explained(setup, gpus):
    os.symlink(setup / "nowhere", slots.lock_file(gpus[0]))
    prepare(setup, locking(gpus), several(a={"gpu": 1}))
    assert f"cannot open the lock {slots.lock_file(gpus[0])}" in setup.manager(status=1)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [({"available_gpus": "0,0", "lock_gpus": True}, "Name each once"), ({"lock_gpus": "no"}, "True or False")],
)
def test_locks_that_cannot_work_are_refused(arguments, complaint):
    with pytest.raises(UserError, match=complaint):
        LocalEngine(**arguments)
