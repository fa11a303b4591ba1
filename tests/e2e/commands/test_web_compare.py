"""The comparison of runs, and the charts, in headless Chromium."""

# ruff: noqa: F811  # the fixtures are imported

import json
import re

from playwright.sync_api import expect
from support import sweep_lab, training_lab
from support.web_lab import Client, chromium, tab  # noqa: F401

from sisyphus.store import metrics_file

MARKUP = '<b onclick="alert(1)">a<br>%{y}&amp;'


def traces(chart, part):
    """The points of each run's trace of this kind, as Plotly has them."""
    drawn = chart.evaluate("chart => chart.frame.data.map(({uid, x, y}) => [uid, x, y])")
    return [list(zip(x, y, strict=True)) for uid, x, y in drawn if uid.endswith(part)]


def test_a_sweep_is_compared_with_its_marks_and_the_address_holds_every_choice(setup, tab):
    sweep_lab.prepare(setup, {"lm/a": "2 1", f"lm/{MARKUP}": "3 3", "c": "nan"}, '"loss", rungs=[3]')
    crash = 'open(f"{SETUP}/crashed", "w"); os.kill(os.getpid(), 9)'
    crash_once = f'if step == 7 and not has("crashed"): {crash}\n    '
    setup.write("train.py", sweep_lab.SCRIPT.replace("time.sleep(float", crash_once + "time.sleep(float"))
    setup.manager()
    client = Client(setup.start("web", "--port", 0))
    tab.goto(client.url("/all?q=lm/a"))
    tab.get_by_role("link", name="Compare these").click()
    expect(tab.locator("h1")).to_have_text("Compare 1 run")
    tab.get_by_role("link", name="lm/a", exact=True).click()
    folder = tab.get_by_role("link", name="Compare in lm/").get_attribute("href")
    assert "Compare 2 runs" in client.request(folder)[1]
    assert "Compare 3 runs" in client.page(f"/compare?sweep={setup.job('Sweep').name}")
    tab.get_by_role("link", name="Compare in Sweep").click()

    names, chart = tab.locator("table.runs .job"), tab.locator("line-chart").first
    expect(tab.locator("th")).to_contain_text(["job", "args", "loss", "rate", "state", "paused_at", "gpu_hours"])
    expect(chart.locator(".shapelayer path, .layer-below path")).to_have_count(1)  # the rung
    assert sorted(traces(chart, "paused")) == [[(3, 2)], [(3, 3)]]
    assert traces(chart, "restarted") == [[(6, 1)]] and traces(chart, "nan") == [[(1, 1)]]
    chart.hover(position={"x": 60, "y": 100})
    expect(tab.locator(".tip .name")).to_have_text(["c", f"lm/{MARKUP}", "lm/a"])
    expect(tab.locator(".tip .value")).to_have_text(["NaN", "3", "2"])
    assert tab.locator("b[onclick]").count() == 0

    tab.get_by_role("button", name="loss", exact=True).click()
    expect(names).to_have_text(["lm/a", f"lm/{MARKUP}", "c"])
    tab.get_by_role("button", name="loss").click()
    expect(names).to_have_text([f"lm/{MARKUP}", "lm/a", "c"])
    tab.get_by_role("switch", name="c", exact=True).first.click()
    tab.get_by_role("switch", name=MARKUP).last.click()
    tab.get_by_role("button", name="log").first.click()
    tab.get_by_role("button", name="Time").click()
    tab.get_by_role("slider").fill("0.5")
    tab.get_by_label("Filter metrics").fill("los")
    expect(tab.locator("line-chart")).to_have_count(1)

    tab.goto(tab.url)
    expect(chart.locator(".xtick").first).to_contain_text(" s")
    expect(names).to_have_text([f"lm/{MARKUP}", "lm/a", "c"])
    expect(tab.locator(".legend [aria-checked=true]")).to_have_text(["lm/a"])
    assert tab.locator("line-chart").count() == 1 and chart.evaluate("c => c.frame.layout.yaxis.type") == "log"
    (raw,), (smooth,) = traces(chart, "raw"), traces(chart, "line")
    assert raw[3][1] == 1 < smooth[3][1] < 2
    tab.set_viewport_size({"width": 360, "height": 700})
    tab.wait_for_function("() => document.documentElement.scrollWidth <= 360")
    tab.goto(client.url("/compare"))
    chart.hover(position={"x": 60, "y": 100})
    assert tab.locator(".tip .name", has_text=MARKUP).evaluate("name => name.scrollWidth <= name.clientWidth")
    for key in ("sweep", "folder", "class", "sort", "value", "off", "smooth", "x", "zoom", "metrics", "names"):
        for path in ("/compare", f"/curves/sisyphus/jobs/{(setup / 'alias/c').resolve().name}"):
            assert "<u>" not in client.page(f"{path}?{key}=%22%3Cu%3E:nan_1")


def test_zooming_brings_detail_and_new_lines_keep_the_zoom_and_the_hover(setup, tab):
    training_lab.prepare(setup, "", "")
    setup.manager()
    job = setup.job("TrainingJob")
    file = metrics_file.file_of(str(job))
    with open(file, "w") as lines:
        for step in range(5000):
            values = {MARKUP: {1001: 9, 4001: "inf"}.get(step, step % 2)}
            print(json.dumps({"format": 1, "step": step, "time": step, "values": values}), file=lines)
    tab.goto(Client(setup.start("web", "--port", 0)).url(f"/info/sisyphus/jobs/{job.name}"))
    chart = tab.locator("figure", has_text=MARKUP).locator("line-chart")
    expect(chart.locator(".js-line")).not_to_have_count(0)
    (line,) = traces(chart, "line")
    assert len(line) < 1000 and {(1001, 9), (4001, None)} <= set(line) and traces(chart, "nan") == [[(4001, 1)]]

    chart.hover(position={"x": 250, "y": 100})
    tab.mouse.down()
    chart.hover(position={"x": 350, "y": 100}, force=True)
    tab.mouse.up()
    tab.wait_for_function("c => c.frame.data[0].x[0] > 0", arg=chart.element_handle())
    steps = [step for step, _ in traces(chart, "line")[0]]
    assert 1001 in steps and steps == list(range(steps[0], steps[-1] + 1))
    zoom, step = chart.evaluate("c => c.frame.layout.xaxis.range"), tab.locator(".tip td", has_text="step").inner_text()

    for again in range(steps[0], steps[-1] + 1):
        metrics_file.append(file, again, {MARKUP: 7})
    expect(tab.locator(".tip .value")).to_have_text("7")
    expect(tab.locator(".tip")).to_contain_text(step)
    assert chart.evaluate("c => c.frame.layout.xaxis.range") == zoom
    tab.mouse.dblclick(*(chart.bounding_box()[axis] + 100 for axis in "xy"))
    expect(tab).not_to_have_url(re.compile("zoom"))


def test_without_plotly_the_page_gives_the_latest_values_and_says_how_to_get_charts(setup):
    training_lab.prepare(setup, "", "from sisyphus.training import log_metrics; log_metrics(3, loss=0.25)")
    setup.manager()
    setup.settings("import sys; sys.modules['plotly'] = None")
    text = Client(setup.start("web", "--port", 0)).text("/compare")
    assert 'Charts need Plotly. Run pip install ".[web]"' in text and "loss step 3 0.25" in text
