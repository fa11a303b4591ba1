"""The hosts engine on real sshd, pdsh and Open MPI."""

import json
import os
import re
import signal
import subprocess

import psutil
import pytest
from contracts.engine_contract import steps
from support.harness import wait_until
from support.hosts_site import RUNNERS, HostsSite
from support.slurm_site import cluster

from sisyphus.ui.terminal.log_stream import LogStream

each_runner = pytest.mark.parametrize("runner", RUNNERS)

WHERE = "note(f'{self.name} on {os.uname().nodename} with {os.environ[\"CUDA_VISIBLE_DEVICES\"]}')"
ALL_REDUCE = """
import json, os, torch, torch.distributed as dist

dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
print("seen", json.dumps([total.item(), os.uname().nodename, len(os.sched_getaffinity(0)), dict(os.environ)]))
dist.destroy_process_group()
"""


@pytest.fixture
def site(tmp_path):
    yield from HostsSite.for_test(tmp_path)


@pytest.fixture
def oddly_named_site(tmp_path):
    yield from HostsSite.for_test(tmp_path, "it's 100%h $(odd)")


def places(site):
    return sorted(line for line in site.runs() if " on " in line)


def one_step(site, action, **task):
    steps(site, f'tk.register_output("a", Step("a", action={action!r}, **{task!r}).out)')


@pytest.mark.parametrize(
    "runner", [pytest.param("ssh", marks=pytest.mark.slow), pytest.param("pdsh", marks=pytest.mark.slow), "mpirun"]
)
def test_three_hosts_reduce_and_get_the_chosen_variables_unchanged(oddly_named_site, runner):
    site, text = oddly_named_site, 'it\'s "$(odd)" `text`\n%h *'
    site.write("hosts", "node1\nroot@node2\nnode3\n")
    site.settings(f"ENGINE_ARGUMENTS = {RUNNERS[runner]} | {{'export': ['CHOSEN_*']}}\nCLEANUP_ENVIRONMENT = False")
    site.write("reduce.py", ALL_REDUCE)
    site.config("""
        from sisyphus.jobs import TrainingJob
        tk.register_output("model", TrainingJob("reduce.py", nodes=3).out_dir)
    """)
    site.manager(env={"CHOSEN_ONE": text, "OTHER": "1", "odd-name%%": "() { :; }", "SHELLOPTS": "noglob"})
    logs = [path.read_text() for path in site.job("TrainingJob").glob("log.run.1.rank*")]
    seen = sorted(json.loads(re.search("^seen (.*)", log, re.MULTILINE)[1]) for log in logs)
    assert [rank[:3] for rank in seen] == [[6, f"node{n}", len(os.sched_getaffinity(0))] for n in (1, 2, 3)]
    for *_, env in seen:
        assert env["CHOSEN_ONE"] == text
        assert not [key for key in env if key.startswith(("OTHER", "odd", "OMPI_", "PMIX_"))]
    wait_until(lambda: not site.bookings() and not site.processes())


@pytest.mark.essential
def test_mpirun_gives_ssh_the_hosts_user_our_time_out_and_the_users_own_options(site):
    site.write("hosts", "root@node2\n")
    site.settings(f"ENGINE_ARGUMENTS = {RUNNERS['mpirun']}\nWAIT_PERIOD_SSH_TIMEOUT = 41")
    site.stage("ssh", 'echo "$@" >>"$FLAGS/calls"; exec "$REAL" "$@"')
    one_step(site, WHERE)
    site.manager(env={"OMPI_MCA_plm_rsh_args": "-o LogLevel=ERROR"})
    call = (site.private / "calls").read_text()
    assert "-o LogLevel=ERROR -o BatchMode=yes -o ConnectTimeout=41 -l root" in call


def test_the_users_options_for_pdsh_stay(site):
    site.settings("ENGINE_ARGUMENTS = {'runner': 'pdsh'}")
    site.stage("ssh", 'echo "$@" >>"$FLAGS/calls"; exec "$REAL" "$@"')
    one_step(site, "pass")
    site.manager(env={"PDSH_SSH_ARGS_APPEND": "-o Compression=no"})
    assert re.search("Compression=no.*BatchMode=yes", (site.private / "calls").read_text())


@each_runner
def test_an_unreachable_host_is_named_and_costs_no_attempt(site, runner):
    site.write("hosts", "node1\nnode9\nnode2\n")
    site.settings(f"ENGINE_ARGUMENTS = {RUNNERS[runner]}")
    one_step(site, WHERE, rqmt={"nodes": 2})
    assert re.search("node9 cannot be reached.*Could not resolve hostname node9", site.manager())
    assert places(site) == ["a on node1 with ", "a on node2 with "]
    assert len(site.submissions("Step")) == 1


def test_a_task_waits_for_a_host_that_is_down_while_other_work_goes_on(site):
    site.stage("ssh", 'case "$*" in *" node2 "*) [ -e "$FLAGS/up" ] || set -- -p 1 "$@";; esac; exec "$REAL" "$@"')
    steps(site, 'for n in "21": tk.register_output(n, Step(n, rqmt={"nodelist": "node" + n}).out)')
    manager = site.start_manager()
    wait_until(lambda: "Connection refused" in manager.output and site.runs() == ["1"])
    (site.private / "up").touch()
    assert "node2 answers again" in manager.wait()
    assert site.runs() == ["1", "2"]


def test_a_host_without_the_interpreter_is_passed_over_or_fails_the_task(site):
    site.stage("ssh", 'case "$*" in *" node1 "*) set -- node1 /no/python;; esac; exec "$REAL" "$@"')
    site.settings("MAX_SUBMIT_RETRIES = 1")
    steps(
        site,
        """
        tk.register_output("anywhere", Step("anywhere").out)
        tk.register_output("only", Step("only", rqmt={"nodelist": ["node1"]}).out)
        """,
    )
    output = site.manager(status=1)
    assert "node1 cannot start a worker: ssh exited with status 127" in output and "/no/python" in output
    assert site.runs() == ["anywhere"]
    assert sorted(len((job / "submit_log.run").read_text().splitlines()) for job in site.jobs("Step")) == [1, 2]


def test_a_task_outlives_a_dropped_connection(site):
    site.stage("ssh", 'for last; do :; done; exec "$REAL" node1 "$last; sleep 600"')
    one_step(site, "wait_for('go')")
    manager = site.start_manager()
    wait_until(site.runs)
    (connection,) = psutil.Process(manager.pid).children()
    connection.kill()
    wait_until(lambda: not connection.is_running())
    site.write("go")
    assert "cannot be reached" not in manager.wait()
    assert site.runs() == ["a"]


def test_a_manager_that_is_interrupted_while_ssh_hangs_leaves_at_once_and_loses_nothing(site):
    site.stage("ssh", 'case "$*" in *" node2 "*) mkdir "$FLAGS/hung" && exec sleep 600;; esac; exec "$REAL" "$@"')
    one_step(site, "pass", rqmt={"nodes": 2})
    first = site.start_manager()
    wait_until(lambda: (site.private / "hung").exists() and list(site.path.glob("work/.uphill/hosts/*/arrival.0")))
    os.killpg(first.pid, signal.SIGINT)
    assert "Traceback" not in first.wait(status=130)
    site.manager()
    assert site.runs() == ["a", "a"]


def test_managers_share_the_slots_also_with_one_that_was_killed(site):
    site.write("hosts", "node1 slots=4\n")
    steps(
        site,
        f"""
        name = os.environ["NAME"]
        tk.register_output(name, Step(name, action={WHERE + "; wait_for(self.name)"!r}, rqmt={{"gpu": 2}}).out)
        """,
    )
    managers = {name: site.start_manager(env={"NAME": name}) for name in "ab"}
    wait_until(lambda: len(places(site)) == 2)
    gpus = {line[0]: line.split()[-1] for line in places(site)}
    assert sorted(gpus.values()) == ["0,1", "2,3"]
    managers["a"].kill()
    third = site.start_manager(env={"NAME": "c"})
    wait_until(lambda: "queue" in third.output)
    site.write("b")
    site.write("c")
    third.wait()
    assert places(site)[-1] == f"c on node1 with {gpus['b']}"


def test_a_task_keeps_to_its_nodelist_and_off_what_it_excludes_or_avoids(site):
    rqmts = {"a": {"nodelist": "node[2-3]", "exclude": ["node2"]}, "b": {"avoid": ["node1", "node3"]}}
    steps(site, f"for n, rqmt in {rqmts}.items(): tk.register_output(n, Step(n, action={WHERE!r}, rqmt=rqmt).out)")
    assert "node3" in site.sis("plan")
    site.manager()
    assert places(site) == ["a on node3 with ", "b on node2 with "]


def test_a_worker_that_fails_before_it_registers_stops_the_others(site):
    site.settings("""
        MAX_SUBMIT_RETRIES = 0

        def worker_wrapper(job, task_name, call):
            return ["sh", "-c", '[ "$(hostname)" = node2 ] && exit 3; exec "$@"', "sh", *call]
    """)
    one_step(site, "pass", rqmt={"nodes": 2})
    assert re.search("node2.* status 3|status 3 on node2", site.manager(status=1))
    assert site.runs() == []


def test_a_task_moves_off_a_host_where_its_worker_fails(site):
    site.settings("""
        MAX_SUBMIT_RETRIES = 1

        def worker_wrapper(job, task_name, call):
            return ["sh", "-c", '[ "$(hostname)" = node1 ] && exec no-such-program; exec "$@"', "sh", *call]
    """)
    steps(site, 'tk.register_output("a", Step("a").out)')
    named = re.search(r"status 127 on node1, .* See (\S+)", site.manager())
    assert site.runs() == ["a"]
    wait_until(lambda: "no-such-program" in (site / named[1]).read_text() and not site.bookings())


def test_an_option_that_ssh_refuses_is_not_taken_for_a_host_that_is_down(site):
    site.settings("ENGINE_ARGUMENTS = {'runner_args': '-o Prot=22'}")
    steps(site, 'tk.register_output("a", Step("a").out)')
    assert "Bad configuration option: prot). Check runner_args" in site.manager(status=1)


def test_nothing_survives_a_killed_worker(site):
    stray = "subprocess.Popen(['setsid', 'env', '-i', 'sh', '-c', 'trap \"\" TERM; sleep 600'])"
    site.settings("STOP_GRACE_PERIOD = 0.5")
    one_step(site, f"{stray}; os.kill(os.getppid(), 9); time.sleep(600)")
    assert "interrupted_not_resumable" in site.manager(status=1)
    assert [process for process in site.processes() if process.name() in ("sh", "sleep")] == []


def test_sis_launch_runs_on_the_hosts_given_whatever_the_setups_engine(site):
    site.write("settings.py", "def engine(): raise RuntimeError('not this one')")
    site.write("train.py", "import os, time; print(os.uname().nodename, os.getcwd()); time.sleep(600)")
    launch = site.start("launch", "--hostfile", "hosts", "--runner", "pdsh", "--nodes", 2, "--all-ranks", "train.py")
    wait_until(lambda: len(set(re.findall(rf"\[rank .\] (node.) {site.path}\n", launch.output))) == 2)
    launch.process.send_signal(signal.SIGINT)
    assert "Stopped." in launch.wait(status=130)
    wait_until(lambda: not site.bookings() and not site.processes())


def test_sis_launch_shows_what_another_host_wrote_a_moment_ago(site, capfd):
    stream, log = LogStream(str(site.path), all_ranks=False, earlier_lines=0), site / "log.run.1.rank0"
    command = ["ssh", "node1", f"while read -r word; do echo $word >>{log}; echo; done"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as writer:
        for word in (b"first\n", b"last\n"):
            writer.stdin.write(word)
            writer.stdout.readline()
            stream.copy()
            stream.copy()  # a look that finds nothing new leaves the size in this host's cache
    assert capfd.readouterr().out == "first\nlast\n"


@pytest.mark.slow
def test_the_main_recipe_runs_on_two_hosts(site):
    assert len({re.search(r"host (node\d)", log)[1] for log in site.run_main_recipe()}) == 2


def test_sis_stop_does_not_wait_for_ever_for_a_host_that_is_silent(site):
    site.settings("HEARTBEAT_TIMEOUT = 3")
    one_step(site, "time.sleep(600)")
    manager = site.start_manager()
    wait_until(site.runs)
    manager.kill()
    for process in site.processes():
        process.suspend()
    assert "Stopped" in site.sis("stop", "a")


@pytest.mark.disruptive
def test_a_task_on_a_host_that_dies_is_resumed_on_another(site):
    site.settings("HEARTBEAT_TIMEOUT = 4\nWAIT_PERIOD_SSH_TIMEOUT = 2")
    one_step(site, f"{WHERE}; time.sleep(600 * (starts == 1))", resume="run")
    manager = site.start_manager()
    wait_until(lambda: places(site))
    try:
        cluster("kill-node", "1")
        assert "node1 has fallen silent" in manager.wait()
    finally:
        cluster("revive-node", "1")
    assert places(site) == ["a on node1 with ", "a on node2 with "]
