"""An engine whose programs are not installed says what to do."""

import pytest
from contracts.engine_contract import steps


@pytest.mark.parametrize(
    ("runner", "package"), [("ssh", "openssh-client"), ("pdsh", "pdsh"), ("mpirun", "openmpi-bin")]
)
def test_a_missing_runner_is_named_with_its_package(setup, runner, package):
    setup.settings(f"""
        def engine():
            from sisyphus.engines import HostsEngine
            return HostsEngine(hosts=["localhost"], runner={runner!r})
    """)
    steps(setup, 'tk.register_output("a", Step("a").out)')
    assert f"apt install {package}" in setup.manager(status=1, env={"PATH": str(setup.path)})
    assert not (setup.job("Step") / "submit_log.run").exists()


def test_without_slurm_the_error_says_what_to_do(setup, tmp_path):
    setup.settings("def engine():\n    from sisyphus.engines import SlurmEngine\n    return SlurmEngine()")
    setup.recipe("class A(Job):\n    def __init__(self): self.out = self.output_path('out')\n    def run(self): pass")
    setup.config('tk.register_output("a", A().out)')
    output = setup.manager(status=1, env={"PATH": str(tmp_path)})
    assert "sbatch is not installed" in output and "gateway" in output
