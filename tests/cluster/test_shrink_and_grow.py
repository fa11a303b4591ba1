"""A training with min_nodes on real hosts, which lose their power or are busy."""

import contextlib

import pytest
from contracts.engine_contract import steps
from support.elastic_site import HOSTS, await_nothing_left, configure, has_asked_for_nodes, hosts_of, ranks_of, without
from support.harness import wait_until
from support.signal_lab import LIVE, OTHERS_WAIT_FOR_MASTER, has
from support.slurm_site import IS_TRIXIE, cluster, node_state, restore, slurm
from support.training_lab import SAVES_ON_REQUEST, log, prepare, release, runs, submissions, told

pytestmark = [pytest.mark.disruptive, pytest.mark.timeout(600)]
slow, bad_network = pytest.mark.slow, pytest.mark.bad_network


def start(site, master=None, arguments="nodes=3, min_nodes=2", **rqmt):
    rqmt = configure(site, OTHERS_WAIT_FOR_MASTER.format(master=master) if master else "") | rqmt
    prepare(site, f"{arguments}, rqmt={rqmt}, recover=Recovery(after=0)", SAVES_ON_REQUEST)
    return site.start_manager()


def finish(site, manager):
    release(site, "end")
    manager.wait()
    await_nothing_left(site)


@contextlib.contextmanager
def busy(host):
    job = slurm("sbatch", "--parsable", "--exclusive", "-w", host, "-o", "/dev/null", "-D", "/", "--wrap", "sleep 600")
    try:
        wait_until(lambda: node_state(host) == "alloc")
        yield
    finally:
        slurm("scancel", job)


def kill_worker(rank):
    cluster("exec", rank["host"], "kill", "-KILL", str(rank["parent"]))


# On Slurm, node1 runs the batch script.
@pytest.mark.parametrize(
    ("engine", "master", "lost"),
    [
        pytest.param("site", "node1", "node1", id="slurm-master-and-batch-host", marks=bad_network),
        pytest.param("site", "node2", "node1", id="slurm-batch-host", marks=slow),
        pytest.param("site", "node2", "node2", id="slurm-master", marks=slow),
        pytest.param("site", "node1", "node3", id="slurm-other", marks=slow),
        pytest.param("hosts", "node1", "node1", id="hosts-master"),
        pytest.param("hosts", "node1", "node3", id="hosts-other", marks=[slow, bad_network]),
        pytest.param("ray", "node1", "node1", id="ray-master", marks=slow),
        pytest.param("ray", "node1", "node3", id="ray-other", marks=slow),
    ],
)
def test_it_goes_on_without_a_dead_node_and_takes_it_back(request, engine, master, lost):
    site = request.getfixturevalue(engine)
    manager = start(site, master)
    before = ranks_of(site, 0)
    assert (before[0]["host"], hosts_of(before)) == (master, HOSTS)
    script = (site.job("TrainingJob") / "sbatch.sh").read_text() if engine == "site" else None
    with without(lost):
        after = ranks_of(site, 1)
        assert {rank["parent"] for rank in after} == {rank["parent"] for rank in before if rank["host"] != lost}
        wait_until(lambda: has_asked_for_nodes(site))
        if engine == "site":
            wait_until(lambda: node_state(lost).startswith("down") and site.queue(states="PENDING"))
    grown = ranks_of(site, 2)
    assert hosts_of(grown) == HOSTS and grown[0]["UPHILL_LAST_CHECKPOINT"].endswith("step-3")
    finish(site, manager)
    assert (runs(site), len(submissions(site))) == (3, 1)
    assert script is None or (site.job("TrainingJob") / "sbatch.sh").read_text() == script


@slow
@pytest.mark.parametrize(
    ("engine", "lost"), [("site", "node1"), ("site", "node3"), ("hosts", "node1"), ("ray", "node1")]
)
def test_it_shrinks_and_finishes_with_no_manager(request, engine, lost):
    site = request.getfixturevalue(engine)
    manager = start(site, "node1")
    ranks_of(site, 0)
    wait_until((site.job("TrainingJob") / "submit_log.run").exists)
    manager.kill()
    with without(lost):
        assert hosts_of(ranks_of(site, 1)) == HOSTS - {lost}
        release(site, "end")
        wait_until(lambda: has(site, "finished"))
    if engine == "hosts":  # which holds nothing but its own record of the lost host
        site.manager()
    else:
        await_nothing_left(site)
    assert (runs(site), len(submissions(site))) == (2, 1)


@slow
@pytest.mark.parametrize("engine", ["site", "hosts", "ray"])
def test_it_starts_while_a_node_is_down_and_grows_when_that_is_back(request, engine):
    site = request.getfixturevalue(engine)
    rqmt = configure(site) | {"nodelist": "node[1-3]"}
    prepare(site, f"nodes=3, min_nodes=2, rqmt={rqmt}, recover=Recovery(after=0)", SAVES_ON_REQUEST)
    with without("node2"):
        if engine == "site":
            wait_until(lambda: node_state("node2").startswith("down"))
        manager = site.start_manager()
        assert hosts_of(ranks_of(site, 0)) == {"node1", "node3"}
        wait_until(lambda: has_asked_for_nodes(site))
    assert hosts_of(ranks_of(site, 1)) == HOSTS
    finish(site, manager)
    assert len(submissions(site)) == 1 and "gets no more nodes" not in manager.output


@slow
@pytest.mark.parametrize("engine", ["site", "hosts", "ray"])
def test_the_node_of_a_killed_worker_is_given_back_and_joins(request, engine):
    site = request.getfixturevalue(engine)
    manager = start(site, "node1", gpu=1)
    before = ranks_of(site, 0)
    manager.kill()
    kill_worker(next(rank for rank in before if rank["host"] == "node2"))
    assert hosts_of(ranks_of(site, 1)) == {"node1", "node3"}
    manager = site.start_manager()
    grown = ranks_of(site, 2)
    assert hosts_of(grown) == HOSTS and all(rank["CUDA_VISIBLE_DEVICES"].isdecimal() for rank in grown)
    finish(site, manager)


@slow
@pytest.mark.parametrize("engine", ["site", "ray"])
def test_with_no_manager_the_last_worker_cancels_what_waits_to_join(request, engine):
    site = request.getfixturevalue(engine)
    manager = start(site)
    ranks_of(site, 0)
    with without("node3"):
        ranks_of(site, 1)
        wait_until(lambda: site.queue(states="PENDING") if engine == "site" else len(site.bookings("ray")) == 2)
        manager.kill()
        release(site, "end")
        wait_until(lambda: has(site, "finished"))
        if engine == "site":
            await_nothing_left(site)
    await_nothing_left(site)
    assert not any("which it was to join" in file.read_text() for file in site.job("TrainingJob").glob("engine/run.*"))


@slow
def test_on_ray_it_waits_for_min_nodes_without_holding_any_and_starts_with_no_manager(ray):
    rqmt = configure(ray)
    action = "wait_for('go')"
    steps(ray, f'tk.register_output("a", Step("a", action={action!r}, rqmt={rqmt | {"nodes": 2}}).out)')
    first = ray.start_manager()
    wait_until(lambda: len(ray.runs()) == 2)
    first.kill()
    prepare(ray, f"nodes=3, min_nodes=2, rqmt={rqmt}, recover=Recovery()", "meet()")
    second = ray.start_manager()
    wait_until(lambda: len(ray.groups()) == 2)
    second.kill()
    ray.await_waiting_group()
    steps(ray, f'tk.register_output("b", Step("b", rqmt={rqmt}).out)')
    ray.manager()
    assert runs(ray) == 0
    ray.write("go")
    wait_until(lambda: has(ray, "finished"))
    await_nothing_left(ray)


@slow
def test_on_ray_one_that_waits_is_adopted_and_sis_stop_leaves_nothing_of_it(ray):
    configure(ray, "ENGINE_ARGUMENTS['autoscaling'] = True")
    prepare(ray, "nodes=3, min_nodes=2, rqmt={'resources': {'unicorn': 1}}, recover=Recovery()", "meet()")
    first = ray.start_manager()
    wait_until(ray.groups)
    first.kill()
    second = ray.start_manager()
    wait_until(lambda: "Ray has not placed it yet" in second.output)
    ray.sis("stop", ray.job("TrainingJob"))
    second.wait(status=1)
    await_nothing_left(ray)
    assert len(ray.groups()) == 1


@slow
def test_on_ray_a_node_without_the_managers_python_is_named(ray):
    configure(ray, "MAX_SUBMIT_RETRIES = 0")
    prepare(ray, "nodes=3, min_nodes=2, recover=Recovery()", "meet()")
    with (ray / "config.py").open("a") as config:  # the first line connects
        config.write("    tk.cached_engine().gpus_per_node()\n    import sys\n    sys.executable = '/no/python'\n")
    assert "cannot start a worker: /no/python: No such file" in ray.manager(status=1)
    await_nothing_left(ray)


@slow
def test_it_starts_with_the_nodes_that_slurm_has_free_and_what_waits_is_cancelled_at_the_end(site):
    with busy("node2"):
        manager = start(site)
        assert hosts_of(ranks_of(site, 0)) == {"node1", "node3"}
        wait_until(lambda: site.queue(states="PENDING"))
        finish(site, manager)
    assert (runs(site), len(site.queue(states="CANCELLED"))) == (1, 1)


@slow
@pytest.mark.parametrize("has_manager", [True, False], ids=["manager", "no manager"])
def test_sis_stop_cancels_what_waits_to_join(site, has_manager):
    with busy("node2"):
        manager = start(site)
        ranks_of(site, 0)
        wait_until(lambda: site.queue(states="PENDING"))
        if not has_manager:
            manager.kill()
        site.sis("stop", site.job("TrainingJob"))
        await_nothing_left(site)
    assert not has_manager or "stopped by the user" in manager.wait(1)
    assert len(submissions(site)) == 1


@slow
@pytest.mark.parametrize("engine", ["site", "hosts", "ray"])
def test_a_joined_node_goes_on_when_all_of_the_first_allocation_is_lost(request, engine):
    site = request.getfixturevalue(engine)
    manager = start(site, arguments="nodes=2, min_nodes=1", exclude="node3")
    before = ranks_of(site, 0)
    with without("node2"):
        ranks_of(site, 1)
        if engine == "site":
            wait_until(lambda: node_state("node2").startswith("down"))
    assert hosts_of(before) == hosts_of(ranks_of(site, 2)) == {"node1", "node2"}
    with without("node1"):
        assert hosts_of(ranks_of(site, 3)) == {"node2"}
        if engine == "site":
            wait_until(lambda: site.slurm_id("TrainingJob") not in site.queue(states="RUNNING"))
    assert hosts_of(ranks_of(site, 4)) == {"node1", "node2"}
    finish(site, manager)
    assert (runs(site), len(submissions(site))) == (5, 1)


@slow
def test_a_joined_node_that_finishes_alone_cancels_the_first_job_which_slurm_has_requeued(site):
    with busy("node2"):
        manager = start(site, arguments="nodes=2, min_nodes=1", exclude="node3")
        ranks_of(site, 0)
    ranks_of(site, 1)
    manager.kill()
    with without("node1"):
        assert hosts_of(ranks_of(site, 2)) == {"node2"}
        wait_until(lambda: site.queue(states="PENDING") == [site.slurm_id("TrainingJob")])
        release(site, "end")
        await_nothing_left(site)
    assert has(site, "finished") and site.queue(states="CANCELLED") == [site.slurm_id("TrainingJob")]


@slow
def test_after_slurms_warning_a_joined_node_saves_too_and_the_job_requeues_itself_at_full_size(site):
    with busy("node2"):
        manager = start(site)
        ranks_of(site, 0)
    assert hosts_of(ranks_of(site, 1)) == HOSTS
    manager.kill()
    slurm("scancel", "--signal=URG", site.slurm_id("TrainingJob"))
    after = ranks_of(site, 2)
    assert hosts_of(after) == HOSTS and after[0]["UPHILL_LAST_CHECKPOINT"].endswith("step-4")
    assert site.queue(states=LIVE) == [site.slurm_id("TrainingJob")]
    assert "it stopped after the warning of its time limit" in log(site)
    release(site, "end")
    await_nothing_left(site)
    assert has(site, "finished") and len(submissions(site)) == 1


@slow
def test_a_job_that_has_given_a_node_back_is_requeued_with_all(site):
    manager = start(site, "node1")
    before = ranks_of(site, 0)
    manager.kill()
    kill_worker(next(rank for rank in before if rank["host"] == "node3"))
    ranks_of(site, 1)
    wait_until(lambda: node_state("node3") == "idle")
    slurm("scancel", "--signal=URG", site.slurm_id("TrainingJob"))
    assert hosts_of(ranks_of(site, 2)) == HOSTS
    release(site, "end")
    await_nothing_left(site)


@slow
@pytest.mark.skipif(IS_TRIXIE, reason="with enable_stepmgr, Slurm leaves such a node in the job")
@pytest.mark.parametrize("lost", ["node1", "node3"], ids=["batch-host", "other"])
def test_a_node_that_restarts_before_slurm_misses_it_is_used_again(site, lost):
    manager = start(site, "node2")
    before = ranks_of(site, 0)
    cluster("kill-node", lost)
    restore("kill-node", lost)
    run = wait_until(lambda: runs(site) > 1 and told(site, f"{runs(site) - 1}.0")["WORLD_SIZE"] == "3" and runs(site))
    if lost != "node1":  # Slurm requeues a job whose batch script has vanished from a node that is up
        assert ranks_of(site, run - 1)[0]["parent"] == before[0]["parent"]
    finish(site, manager)
    assert len(submissions(site)) == 1
