"""The page in headless Chromium."""

# ruff: noqa: F811  # the fixtures are imported

import pytest
from playwright.sync_api import expect
from support.console_lab import prepare
from support.web_lab import Client, chromium, tab  # noqa: F401

HOSTILE = "<script>alert(1)</script><img src=x onerror=alert(2)>\"'"

TRAINING = """
import os, time
from sisyphus import runtime
from sisyphus.store import metrics_file

print("this is rank", os.environ["RANK"], flush=True)
runtime.report_progress(30, 120)
if os.environ["RANK"] == "0":
    for step, loss in enumerate([4, 3, float("nan"), 2.5], 1):
        metrics_file.append(metrics_file.file_of(".."), step * 10, {"loss": loss})
while not os.path.exists(os.environ["GO"]):
    time.sleep(0.02)
print(*range(300), "the end", sep="\\n")
"""

LAYERS = """
layer = [None] * 500
for depth in range(20):
    layer = [Step(f"step-{depth}-{n}", [layer[n], layer[n - 1]]).out for n in range(500)]
for n, path in enumerate(layer):
    tk.register_output(f"result/{n}", path)
"""


def test_a_training_is_watched_from_the_overview_to_its_end_without_a_reload(setup, tab):
    setup.write("train.py", TRAINING)
    config = """
        from sisyphus.jobs import TrainingJob
        train = TrainingJob(tk.hashed_file("train.py"), [Step("data").out], nodes=2, env={"GO": gs.BASE_DIR + "/go"})
        tk.register_output("result", Step("score", train.add_alias("train").out_dir).out)
    """
    prepare(setup, config)
    client = Client(setup.start("web"))
    tab.goto(client.url("/"))
    expect(tab.locator("h1")).to_have_text("0 of 3 jobs finished")
    manager = setup.start_manager()
    expect(tab.locator(".progress")).to_contain_text("step 30/120 · loss 2.5")
    tab.get_by_role("link", name="train", exact=True).first.click()

    chart = tab.locator("figure", has_text="loss")
    expect(chart.locator(".reading b")).to_have_text("2.5")
    expect(chart.locator("[class*=line].trace .js-line")).to_have_count(2)  # the NaN breaks it
    chart.locator("line-chart").hover(position={"x": 55, "y": 60})
    expect(tab.locator(".tip")).to_contain_text("4step 10")
    expect(tab.locator("pre.log")).to_contain_text("this is rank 0")
    tab.get_by_role("link", name="rank 1").click()
    expect(tab.locator("pre.log")).to_contain_text("this is rank 1")

    setup.write("go")
    manager.wait()
    expect(tab.locator(".title .badge")).to_have_text("finished")
    expect(tab.locator("pre.log")).to_contain_text("the end")
    assert tab.locator("pre.log").evaluate(
        "log => log.scrollTop > 0 && log.scrollTop + log.clientHeight + 2 > log.scrollHeight"
    )
    expect(tab.locator("section", has_text="Attempts")).to_contain_text("succeeded")
    expect(tab.locator("section", has_text="Usage")).to_contain_text("Peak memory")
    tab.get_by_role("link", name="Earlier lines").click()
    expect(tab.locator("pre.log")).to_contain_text("this is rank 1")

    tab.get_by_role("link", name="Timeline").click()
    expect(tab.locator(".track i.tone-finished")).to_have_count(3)
    starts = [bar.bounding_box()["x"] for bar in tab.locator(".track i.tone-finished").all()]
    assert starts == sorted(set(starts))
    client.server.kill()
    expect(tab.locator("#pulse")).to_have_text("offline")


def test_markup_and_terminal_escapes_show_as_text_in_every_view(setup, tab):
    recipe = """
        class Loud(Step):
            def run(self):
                print(self.name, "\\x1b[31mred\\x1b[0m \\x1b[2J\\x1b]0;title\\x07")
                raise ValueError(self.name)
    """
    name = HOSTILE.replace("/", "")
    prepare(setup, f"tk.register_output({name!r}, Loud({HOSTILE!r}).add_alias({name!r}).out)", recipe)
    setup.manager(status=1)
    client = Client(setup.start("web"))
    for path in ("/", "/vis/", "/timeline", "/all", f"/info/lab/{setup.job('Loud').name}"):
        tab.goto(client.url(path))
        expect(tab.locator("main")).to_contain_text("<script>")
        assert tab.locator("main script, main img").count() == 0
    expect(tab.locator("h1")).to_have_text(name)
    expect(tab.locator("section", has_text="Arguments")).to_contain_text(repr(HOSTILE))
    expect(tab.locator("pre.log")).to_contain_text(f"{HOSTILE} red ␛[2J␛]0;title␇")
    tab.get_by_label("Search").fill(name)
    expect(tab.locator(".tabs .chosen")).to_have_text("all 1")
    tab.reload()
    expect(tab.get_by_label("Search")).to_have_value(name)
    assert tab.locator("script").count() == 2


@pytest.mark.slow
def test_ten_thousand_jobs_can_be_zoomed_unfolded_and_searched(setup, tab):
    prepare(setup, LAYERS)
    client = Client(setup.start("web"))
    tab.goto(client.url("/"))
    expect(tab.locator("h1")).to_have_text("0 of 10,000 jobs finished")
    tab.get_by_role("link", name="Graph").click()
    boxes = tab.locator("a.box")
    expect(boxes).to_have_count(20)
    expect(tab.locator(".edge")).to_have_count(19)

    first = tab.locator("a.box", has_text="500 runnable")
    before = first.bounding_box()
    first.hover()
    tab.mouse.wheel(0, -200)
    tab.wait_for_function("() => view.scale > 1")
    zoomed = first.bounding_box()
    assert zoomed["width"] > 1.3 * before["width"]
    tab.mouse.down()
    tab.mouse.move(200, 500, steps=3)
    tab.mouse.up()
    moved = first.bounding_box()
    assert moved["x"] < zoomed["x"] - 100 and "open=" not in tab.url
    tab.evaluate("refresh()")
    assert first.bounding_box() == moved
    tab.get_by_role("button", name="Fit").click()
    expect(boxes.last).to_be_in_viewport(ratio=0.99)
    expect(boxes.first).to_be_in_viewport(ratio=0.99)

    first.click()
    expect(boxes).to_have_count(28)
    tab.get_by_role("button", name="Fit").click()
    tab.locator("a.box", has_text="492 more Step").click()
    expect(tab.locator(".pager")).to_contain_text("1 to 100 of 492")
    tab.get_by_role("link", name="Next").click()
    expect(tab.locator(".pager")).to_contain_text("101 to 200 of 492")

    tab.get_by_role("link", name="Graph").click()
    tab.get_by_label("Search").fill("name=step-7-499")
    expect(tab.locator("a.box.found")).to_have_count(1)
    expect(tab.locator("a.box.found")).to_be_in_viewport()
    tab.locator("a.box.found").click()
    expect(tab.locator("section", has_text="Arguments")).to_contain_text("'step-7-499'")
    tab.get_by_role("link", name="Show in the graph").click()
    expect(tab.locator(".toolbar")).to_contain_text("126 jobs in 22 boxes")
