"""Any path inside a job's folder, or a link to one, names that job."""

import json

from contracts.engine_contract import steps


def test_a_path_into_a_jobs_folder_names_it(setup):
    steps(
        setup,
        """
        a = Step("a", action="os.makedirs('deep/er')").add_alias("a")
        tk.register_output("b", Step("b", a.out).add_alias("b").out)
        """,
    )
    setup.manager()
    a, b = ((setup / "alias" / name).resolve().relative_to(setup / "work") for name in "ab")
    (setup / "latest").symlink_to("alias/a/work/deep")
    (setup / "alias/b/output/borrowed").symlink_to(setup / "alias/a/output/out")
    expected = {
        "alias/a/log.run.1": a,
        f"work/{a}/work/deep/er": a,
        f"{setup.path}/work/{b}/output/not/yet": b,
        f"{b}/.uphill/run.1": b,
        f"alias/b/input/lab_{a.name}/output/out": a,
        "alias/b/input": b,
        "alias/b/output/borrowed": b,
        "latest": a,
        "./latest/er": a,
        "work/lab": None,
        "recipe/lab.py": None,
    }
    code = f"""
        import json
        from sisyphus.views.search import job_on_disk
        print(json.dumps([(job := job_on_disk(name)) and job.job_id() for name in {list(expected)}]))
        """
    assert json.loads(setup.python(code)) == [job and str(job) for job in expected.values()]
    assert json.loads(setup.sis("logs", "--list", "--json", "latest"))["job"] == str(a)
    assert str(a) in setup.sis("why", "--json", "latest/er")
    assert [job["id"] for job in json.loads(setup.sis("find", "--json", "latest/er"))["jobs"]] == [str(a)]
    assert str(b) in setup.sis("table", "--json", "alias/b/log.run.1")
    loading = "--load", "output/b", "--load", "latest", "--load", "alias/a/job.save"
    assert setup.sis("console", "--script", *loading, "-c", "print(*(job.name for job in jobs))") == "b a a\n"
