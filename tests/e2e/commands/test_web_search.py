"""In a real browser, every job can be found and reached, also on a phone."""

# ruff: noqa: F811  # the fixtures are imported

from playwright.sync_api import expect
from support.console_lab import prepare
from support.web_lab import Client, chromium, tab  # noqa: F401

RUNS = """
for name, source in {
    "list": ["--lr", 0.01, "--seed", 5, "--batch-size=32", "--opt", "adam"],
    "longer": ["--lr", "0.011", "--seed", 511, "--opt", "adamw", tk.Path("data/my corpus.txt")],
    "nested": {"optimizer": {"lr": 0.001}, "min_lr": 0.01, "layers": [2, 4]},
    "command": "python train.py --lr 1e-3 trainer.seed=5",
    "seed=52": None,
}.items():
    tk.register_output(f"scores/{name}", Step(name, source).add_alias(f"runs/{name}").out)
"""

FAILING = """
long = "an_unbroken_name_" * 12
failed = Step(long).add_alias(long)
tk.register_output(long, failed.out)
"""

MANY = """
parts = [Step(f"part{n}").add_alias(f"part{n:02}") for n in range(60)]
whole = Step("whole", [failed.out, tk.Path(long), *(job.out for job in parts)]).add_alias("whole")
tk.register_output("result", Step("last", [whole.out, Step("next", parts[0].out).out]).add_alias("last").out)
"""

OVERFLOWING = """() => [document.documentElement, ...document.querySelectorAll(".scroll, .card, .notice, header, pre")]
    .filter((one) => one.scrollWidth > one.clientWidth + 1).map((one) => one.outerHTML.slice(0, 200))"""


def test_search_finds_options_numbers_and_pasted_paths(setup, tab):
    prepare(setup, RUNS)
    client = Client(setup.start("web"))
    tab.goto(client.url("/all"))
    nested = tab.get_by_role("link", name="runs/nested").get_attribute("title")
    for typed, names in {
        "lr=0.01": "list",
        "--lr 0.01": "list",
        "seed=5": "command list",
        "seed=52": "seed=52",
        "lr = 1e-3": "command nested",
        "1e-3": "command nested",
        "optimizer.lr=0.001": "nested",
        "batch_size=32 SEED=5.0": "list",
        "opt=adam": "list",
        "opt=ada": "list longer",
        "layers=[2, 4]": "nested",
        "layers=4": "nested",
        "lr=0.5": "",
        f"{setup.path}/work/{nested}/output/out": "nested",
        f"{setup.path}/alias/runs/list/log.run.1": "list",
        "output/scores/longer": "longer",
        f"{setup.path}/data/my corpus.txt": "longer",
        "runs/l": "list longer",
    }.items():
        tab.get_by_label("Search").fill(typed)
        tab.evaluate("refresh()")
        assert tab.locator("a.job").all_inner_texts() == [f"runs/{name}" for name in names.split()], typed


def test_n_more_leads_to_exactly_the_others_and_nothing_overflows_on_a_phone(setup, tab):
    prepare(setup, FAILING)
    setup.write("fail-" + "an_unbroken_name_" * 12)
    setup.manager(status=1)
    failed = setup.job("Step").name
    setup.config(FAILING + MANY)
    client = Client(setup.start("web"))
    tab.set_viewport_size({"width": 360, "height": 740})
    for path in ("/all", "/vis/", "/timeline", f"/info/lab/{failed}", "/"):
        tab.goto(client.url(path))
        assert tab.evaluate(OVERFLOWING) == [], path

    def first_and_rest(title, count):
        card = tab.locator("section", has=tab.get_by_role("heading", name=title))
        first = card.locator("td:nth-child(2)").all_inner_texts()
        card.get_by_role("link", name=f"{count} more").click()
        expect(tab.locator("tr")).to_have_count(count)
        assert tab.evaluate(OVERFLOWING) == []
        return first + tab.locator("td:nth-child(2)").all_inner_texts()

    assert len(set(first_and_rest("Up next", 56))) == 61  # of two states
    tab.get_by_role("link", name="Back").click()
    tab.get_by_role("link", name="whole", exact=True).first.click()
    assert len(set(first_and_rest("Inputs", 12))) == 62
    tab.get_by_role("link", name="Back").click()
    expect(tab.locator("h1")).to_have_text("whole")
    assert tab.evaluate(OVERFLOWING) == []

    tab.goto(client.url("/vis/?open=Step.0.0"))
    tab.get_by_role("button", name="Fit").click()
    tab.locator("a.box", has_text="52 more").click()
    expect(tab.locator("tr")).to_have_count(52)
