"""A script that imports local modules in several ways, and not Uphill."""

import json

SCRIPT = """
import importlib.util, json, os, sys

def main():
    import model_def

    if os.environ["RANK"] == "1":
        import on_rank_1
    spec = importlib.util.spec_from_file_location("any", os.path.dirname(__file__) + "/by_path.py")
    spec.loader.exec_module(importlib.util.module_from_spec(spec))

main()
assert "sisyphus" not in sys.modules and not any(folder.endswith("/hook") for folder in sys.path)
"""


def write_modules(setup):
    setup.write("code/train.py", SCRIPT)
    edit_modules(setup, "SIZE = 2")


def edit_modules(setup, text):
    for name in ("model_def", "on_rank_1", "by_path", "unused"):
        setup.write(f"code/{name}.py", text)


def stale(setup):
    """For each job, what has changed since it ran."""
    rows = json.loads(setup.sis("status", "--json", "--all"))["jobs"]
    return [[reason.removesuffix(" has changed since it ran") for reason in row["stale"]] for row in rows]
