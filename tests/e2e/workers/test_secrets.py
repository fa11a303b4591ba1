"""pass_env, and the values that are masked."""

from contracts.engine_contract import steps
from support import environment_lab as lab
from support.environment_lab import SECRET
from support.harness import wait_until
from support.web_lab import Client


def test_a_passed_variable_arrives_and_is_written_nowhere(setup):
    lab.pass_a_secret(setup)
    lab.the_secret_arrives_and_is_written_nowhere(setup)


def test_what_spares_are_told_of_a_rank_lacks_a_passed_value(setup):
    setup.write("train.py", f"import os, time\nwhile not os.path.exists({str(setup / 'go')!r}): time.sleep(0.01)")
    steps(
        setup,
        """
        from sisyphus.jobs import Recovery, TrainingJob

        job = TrainingJob("train.py", spare_nodes=1, recover=Recovery(standby=True))
        job.pass_env("HF_TOKEN")
        tk.register_output("t", job.out_dir)
        """,
    )
    manager = setup.start_manager(env={"HF_TOKEN": SECRET})
    wait_until(lambda: lab.files_with('"imports"', setup / "work"))
    assert lab.files_with(SECRET, setup.path) == []
    setup.write("go")
    manager.wait()


def test_an_unset_variable_is_refused_before_submission_and_a_value_is_not_repeated(setup):
    steps(setup, 'job = Step("a"); job.pass_env("UNSET_TOKEN"); tk.register_output("a", job.out)')
    assert "it passes on UNSET_TOKEN, which is not set. Export it" in setup.manager(status=1)
    assert setup.submit_logs() == []
    steps(setup, 'Step("a").pass_env(os.environ["TOKEN"])')
    output = setup.manager(status=1, env={"TOKEN": "hf_AValidName"})
    assert "pass_env takes only the name of a variable" in output and "hf_AValidName" not in output


def test_a_literal_gets_one_warning_and_is_masked_in_the_plan_and_on_the_page(setup):
    setup.write("train.py")
    steps(
        setup,
        f"""
        from sisyphus.jobs import GangJob, TrainingJob, Unhashed, WorkerGroup

        secret = "{SECRET}"
        for name in "abc":
            job = Step(name, rqmt={{"api_key": secret + name}})
            job.set_env("HF_TOKEN", secret)
            job.set_env("HF_TOKEN_PATH", "visible")
            job.set_env("OTHER_TOKEN", "$HOME", verbatim=False)
            tk.register_output(name, job.out)
        args = ["--token", secret, Unhashed(f"--api-key={{secret}}"), "--password", Unhashed(secret)]
        args += ["--eos-token", "</s>"]
        tk.register_output("t", TrainingJob("train.py", args, env={{"WANDB_API_KEY": secret}}).out_dir)
        group = WorkerGroup(["run", *args], env={{"A_SECRET": secret}})
        tk.register_output("g", GangJob(group, {{"worker": group}}).out_dir)
        """,
    )
    plan = setup.sis("plan", "--all", "config.py")
    assert plan.count('call job.pass_env("HF_TOKEN") instead') == plan.count('pass_env("WANDB_API_KEY")') == 1
    assert 'pass_env("OTHER_TOKEN")' not in plan
    assert "HF_TOKEN='***' HF_TOKEN_PATH=visible" in plan and "--eos-token '</s>'" in plan
    assert SECRET not in plan + setup.sis("plan", "--json", "config.py") + setup.sis("table", "Step", "config.py")
    pages = "".join(Client(setup.start("web", "config.py")).crawl().values())
    assert "WANDB_API_KEY" in pages and SECRET not in pages


def test_a_secret_argument_is_masked_where_a_new_id_is_explained(setup):
    setup.recipe("from sisyphus.jobs import function_job\n@function_job\ndef get(token, args, size): ...")
    config = 'job = get({0!r}, ["--api-key", {0!r}], {1}); job.add_alias("get"); tk.register_output("a", job.out)'
    setup.config(config.format(f"{SECRET}1", 1))
    setup.manager()
    setup.config(config.format(f"{SECRET}2", 20))
    for output in (setup.sis("diff", "get", "config.py"), setup.manager()):
        assert "token: '***' -> '***'" in output and "size: 1 -> 20" in output and SECRET not in output


def test_a_passed_value_in_a_shell_command_reaches_neither_the_log_nor_the_error(setup):
    action = "self.sh('test ' + os.environ['HUB'] + ' = $HUB && exit 3')"
    steps(setup, f'job = Step("a", action={action!r}); job.pass_env("HUB"); tk.register_output("a", job.out)')
    output = setup.manager(env={"HUB": SECRET}, status=1)
    assert "test *** = $HUB && exit 3' returned non-zero exit status 3" in output
    assert SECRET not in output and lab.files_with(SECRET, setup.path) == []
