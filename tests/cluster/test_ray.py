"""The Ray engine on a real cluster: three nodes with 4 CPUs and 2 GPUs each."""

import json
import re

import psutil
import pytest
from contracts.engine_contract import steps
from support.harness import wait_until
from support.ray_site import RaySite
from support.slurm_site import cluster

WHERE = "note(f'{self.name} on {os.uname().nodename}')"


@pytest.fixture
def site(tmp_path):
    yield from RaySite.for_test(tmp_path)


def places(site):
    return sorted(line for line in site.runs() if " on " in line)


def test_two_tasks_on_the_same_nodes_have_their_own_gpus_and_ports(site):
    action = (
        "note(json.dumps([os.uname().nodename, os.environ['CUDA_VISIBLE_DEVICES'], runtime.rendezvous().master_port]));"
        "wait_for('go')"
    )
    rqmt = {"nodes": 2, "gpu": 1, "exclude": "node1"}
    steps(site, f"for n in 'ab': tk.register_output(n, Step(n, action={action!r}, rqmt={rqmt}).out)")
    manager = site.start_manager()
    wait_until(lambda: len(site.runs()) == 8)
    site.write("go")
    manager.wait()
    seen = sorted(json.loads(line) for line in site.runs() if line.startswith("["))
    assert [node[:2] for node in seen] == [["node2", "0"], ["node2", "1"], ["node3", "0"], ["node3", "1"]]
    assert len({port for *_, port in seen}) == 2
    site.await_release()


def test_a_task_waits_in_rays_queue_and_runs_with_no_manager(site):
    rqmt = {"gpu": 2, "nodelist": ["node1"]}
    action = f"{WHERE}; wait_for('go')"
    steps(site, f"for n in 'ab': tk.register_output(n, Step(n, action={action!r}, rqmt={rqmt}).out)")
    manager = site.start_manager()
    wait_until(lambda: places(site) and len(site.groups()) == 2)
    manager.kill()
    assert len(places(site)) == 1
    site.write("go")
    site.await_release()
    assert places(site) == ["a on node1", "b on node1"]
    site.manager()
    assert len(site.groups()) == 2


def test_a_task_that_waits_for_the_cluster_to_grow_is_adopted_and_can_be_cancelled(site):
    site.settings("ENGINE_ARGUMENTS['autoscaling'] = True\nMAX_SUBMIT_RETRIES = 0")
    steps(site, 'tk.register_output("a", Step("a", rqmt={"resources": {"unicorn": 1}}).out)')
    first = site.start_manager()
    wait_until(site.groups)
    first.kill()
    second = site.start_manager()
    wait_until(lambda: "Ray has not placed it yet" in second.output)
    site.python(f"""
        from sisyphus import tk
        from sisyphus.backend import Handle
        from sisyphus.backend.adapter import backend_of

        backend_of(tk.cached_engine()).cancel([Handle("lab/{site.job("Step").name}.run", 1)])
    """)
    second.wait(status=1)
    site.await_release()
    assert len(site.groups()) == 1 and site.runs() == []


def test_a_manager_that_loses_its_connection_to_ray_makes_a_new_one(site):
    steps(site, 'tk.register_output("b", Step("b", Step("a", action="wait_for(\'go\')").out).out)')
    manager = site.start_manager()
    wait_until(site.runs)
    (driver,) = psutil.Process(manager.pid).children()
    driver.kill()
    site.write("go")
    manager.wait()
    assert site.runs() == ["a", "b"]


def test_a_node_without_the_managers_python_fails_the_task_and_says_so(site):
    site.settings("MAX_SUBMIT_RETRIES = 0")
    steps(
        site,
        """
        tk.cached_engine().gpus_per_node()  # connects
        sys.executable = "/no/python"
        tk.register_output("a", Step("a").out)
        """,
    )
    assert re.search(r"node\d cannot start a worker: /no/python: No such file", site.manager(status=1))
    site.await_release()


@pytest.mark.slow
def test_the_actors_load_in_a_python_without_uphill(site):
    site.python("""
        import pickle, sys, ray.cloudpickle
        from sisyphus.engines.ray import actors

        ray.cloudpickle.register_pickle_by_value(actors)
        sent = ray.cloudpickle.dumps([actors.UphillKeeper, actors.UphillWorker, actors.Order])
        sys.modules.update({name: None for name in sys.modules if name.startswith("sisyphus")})
        assert len(pickle.loads(sent)) == 3
    """)


def test_a_wrong_address_ends_the_task_at_once_although_another_cluster_is_at_hand(site):
    site.settings("ENGINE_ARGUMENTS['address'] = '127.0.0.1:1'")
    steps(site, 'tk.register_output("a", Step("a").out)')
    output = site.manager(status=1, env={"RAY_ADDRESS": "10.77.0.100:6379"})
    assert re.search("Ray at 127.0.0.1:1 cannot be reached: .*refused", output)
    assert site.groups() == []


@pytest.mark.slow
def test_the_main_recipe_runs_on_two_nodes(site):
    assert len({re.search(r"host (node\d)", log)[1] for log in site.run_main_recipe()}) == 2


@pytest.mark.disruptive
def test_a_task_on_a_node_that_dies_is_resumed_on_another(site):
    site.settings("HEARTBEAT_TIMEOUT = 4")
    action = f"{WHERE}; time.sleep(600 * (starts == 1))"
    steps(site, f'tk.register_output("a", Step("a", action={action!r}, resume="run").out)')
    manager = site.start_manager()
    node = wait_until(lambda: places(site))[0].split()[-1]
    try:
        cluster("kill-node", node)
        assert f"{node} has fallen silent" in manager.wait()
    finally:
        cluster("revive-node", node)
    assert len(set(places(site))) == 2
    site.await_release()
