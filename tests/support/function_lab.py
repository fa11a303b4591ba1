"""Function jobs that pass files and values on, for any engine."""

RECIPE = '''
from sisyphus import runtime
from sisyphus.jobs import function_job

@function_job(rqmt={"nodes": 2})
def greet(word, *, out_dir):
    (out_dir / str(runtime.node_rank())).write_text(word)
    return runtime.node_rank()

@function_job(rqmt={"time": 2})
def score(folder, start, weight=2):
    """Counts letters."""
    return start + weight * sum(len(file.read_text()) for file in folder.iterdir())
'''

CONFIG = """
greeting = greet("abc")
for name, weight in ("default", 2), ("heavy", 5):
    tk.register_output(name, score(greeting.out_dir, greeting.out + 100, weight).add_alias(name).out)
"""


def scores(setup):
    return [(setup / "output" / name).read_text() for name in ("default", "heavy")]
