"""The settings that `sis init` writes."""

import json
import os
import sys

from contracts.engine_contract import steps
from support.doctor_lab import findings, has

SINFO = r"""Welcome | to | the cluster
gpu|up|2-00:00:00|1-4|8|515000|64|gpu:a100:4(S:0-1),tmp:100G|mix
cpu*|up|40:00|1-infinite|90|191000|48|(null)|idle
cpu*|up|40:00|1-infinite|2|1500000|48|(null)|alloc
it's"{odd}\|up|infinite|1-infinite|1|1|8|gpu:v100:2,gpu:t4:1,gpumem:16|idle
old|down|1:00:00|1|1|9000|8|gpu:2|idle
"""


def program(folder, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)
    return {"PATH": f"{folder}:{os.defpath}"}


def test_the_table_has_what_sinfo_says_and_marks_the_rest(setup, tmp_path):
    (setup / "settings.py").unlink()
    setup.sis("init", "--slurm", env=program(tmp_path, "sinfo", f"cat <<'END'\n{SINFO}END"))
    table = setup.python("""
        import json
        from sisyphus import gs
        fields = "name", "gpus_per_node", "gpu_type", "max_time", "max_mem", "max_nodes"
        from sisyphus.backend.adapter import backend_of
        table = backend_of(gs.engine().engines["long"]).batch.partitions()
        print(json.dumps([[getattr(one, key) for key in fields] for one in table]))
    """)
    assert json.loads(table) == [
        ["cpu", None, None, 40 / 60, 1464, None],
        ["gpu", 4, "a100", 48, 502, 4],
        ["it's\"{odd}\\", 3, None, None, None, None],
    ]
    text = (setup / "settings.py").read_text()
    assert text.count("TODO: gpu_mem") == 2 and "['t4', 'v100']" in text and "# Partition('old'" in text


def test_without_an_answer_from_slurm_nothing_is_written(setup, tmp_path):
    env = program(tmp_path, "sinfo", "echo Unable to contact the controller >&2; exit 1")
    output = setup.sis("init", "--slurm", "new", env=env, status=1)
    assert "Unable to contact" in output and "login node" in output and not (setup / "new").exists()


def test_a_task_has_the_python_programs_and_libraries_of_the_shell(setup, tmp_path):
    (setup / "settings.py").unlink()
    setup.sis("init")
    kept = {"LD_LIBRARY_PATH": "/opt/lib", "EBPYTHONPREFIXES": "/opt/eb", "KRB5CCNAME": "KEYRING:1", "HF_HOME": "/hf"}
    env = program(tmp_path, "mpirun", "true") | kept | {"EDITOR": "ed"}
    action = "import shutil; note(json.dumps([dict(os.environ), shutil.which('python'), shutil.which('mpirun')]))"
    (setup / "config.py").unlink()
    steps(setup, f'tk.register_output("a", Step("a", action={action!r}).out)')
    setup.manager(env=env)
    seen, python, mpirun = json.loads(setup.runs()[1])
    assert kept.items() <= seen.items() and "EDITOR" not in seen
    assert os.path.dirname(python) == os.path.dirname(sys.executable) and mpirun == str(tmp_path / "mpirun")


def test_the_doctor_names_the_programs_that_another_path_hides_and_its_advice_keeps_them(setup, tmp_path):
    env = program(tmp_path, "nvcc", "true") | {"EBPYTHONPREFIXES": "/opt/eb", "KRB5CCNAME": "KEYRING:1"}
    (line,) = (line for line in findings(setup, env=env) if line.startswith("Environment warning"))
    assert all(name in line for name in ("nvcc", "EBPYTHONPREFIXES", "KRB5CCNAME"))
    setup.settings(line.partition("in settings.py: ")[2])
    assert has(findings(setup, env=env), "Environment ok", "drops no variable")
