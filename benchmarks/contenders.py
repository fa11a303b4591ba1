"""How each program is asked to build or run a graph of the benchmark setup."""

import sys
from dataclasses import dataclass, field
from pathlib import Path

from measuring import TIMEOUT_S, Usage, measure

UPHILL, ORIGINAL, LUIGI, SNAKEMAKE, DOIT = ("Uphill", "Original", "Luigi", "Snakemake", "doit")


@dataclass(frozen=True)
class Contender:
    """In a command, {graph} stands for the name of a function in the setup's config."""

    name: str
    help: list[str]
    build: list[str]  # runs no job
    run: list[str]
    finish: list[list[str]]  # make the layered graph look finished
    outputs: str  # a pattern for the files that jobs write
    env: dict[str, str] = field(default_factory=dict)
    importing: list[str] | None = None

    def do(
        self, command: list[str], setup: Path, graph: str, size: int, timeout_s: float = TIMEOUT_S, **env: str
    ) -> Usage:
        words = [word.replace("{graph}", graph) for word in command]
        env = {**self.env, "BENCH_GRAPH": graph, "BENCH_N": str(size), **env}
        return measure(words, setup, env, "c\n", timeout_s)  # the original asks what to do when all is finished

    def output_times(self, setup: Path) -> list[float]:
        return sorted(file.stat().st_mtime for file in setup.glob(self.outputs))


def uphill(sis: Path) -> Contender:
    return _sisyphus(UPHILL, [str(sis)], [str(sis.with_name("python")), "-c", "import sisyphus"], {})


def original(sis: Path) -> Contender:
    """The `sis` of a checkout runs with the checkout's .venv; an installed one with the Python beside it."""
    pythons = (sis.parent / ".venv" / "bin" / "python", sis.with_name("python"))
    python = str(next((path for path in pythons if path.exists()), sys.executable))
    importing = [python, "-c", f"import sys; sys.path.insert(0, {str(sis.parent)!r}); import sisyphus"]
    return _sisyphus(ORIGINAL, [python, str(sis)], importing, {"BENCH_PROFILE": "tuned"})


def _sisyphus(name: str, sis: list[str], importing: list[str], env: dict[str, str]) -> Contender:
    build, run = [*sis, "console", "--script", "config.{graph}"], [*sis, "manager", "-r", "config.{graph}"]
    finish = [[*sis, "console", "--script", "config.seed_finished"], run]  # the run makes the links
    return Contender(name, [*sis, "--help"], build, run, finish, "work/bench/*/output/out.txt", env, importing)


def peers(environment: Path) -> list[Contender]:
    python, luigi, snakemake, doit = (
        str(environment / "bin" / name) for name in ("python", "luigi", "snakemake", "doit")
    )
    write_all = [python, "peers/graphs.py"]
    snakemake_run = [snakemake, "--snakefile", "peers/Snakefile", "--cores", "2", "--scheduler", "greedy", "--quiet"]
    dodo = ["--file", "peers/dodo.py", "--dir", "."]
    doit_run = [doit, "run", *dodo, "--process", "2", "--reporter", "zero"]
    commands = {
        LUIGI: (luigi, [python, "peers/for_luigi.py", "build"], [python, "peers/for_luigi.py", "run"], [write_all]),
        SNAKEMAKE: (snakemake, [*snakemake_run, "--dry-run"], snakemake_run, [write_all]),
        DOIT: (doit, [doit, "list", *dodo], doit_run, [doit_run]),  # it trusts only its own database
    }
    return [
        Contender(name, [program, "--help"], build, run, finish, "work/*.txt", {"PYTHONPATH": "peers:config"})
        for name, (program, build, run, finish) in commands.items()
    ]
