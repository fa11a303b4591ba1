"""Function jobs on Slurm."""

from support.function_lab import CONFIG, RECIPE, scores


def test_functions_run_from_a_snapshot_with_their_requirements(site):
    site.settings("STAGE_CODE = True")
    site.recipe(RECIPE)
    site.config(CONFIG)
    site.manager()
    assert scores(site) == ["112\n", "130\n"]
    assert sorted(site.queue("%D %l")) == ["1 2:00:00", "1 2:00:00", "2 1:00:00"]
