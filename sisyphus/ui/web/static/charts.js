// Draws the charts that charts.py describes. Every choice is read from the address and written to it.
// Plotly takes text for markup, so it is given only numbers: names go into the page as text nodes.
"use strict";

{
  const MARGIN = { l: 52, r: 12, t: 18, b: 26 };
  const FEW_POINTS = 30;
  const MOST_IN_A_TIP = 16;
  const SIGNS = { paused: "circle", restarted: "triangle-up", resized: "diamond" };
  const STYLE = `
    .frame { height: 100%; position: relative; }
    .main-svg { position: absolute; top: 0; left: 0; pointer-events: none; }
    .draglayer { pointer-events: all; }
    .crisp { shape-rendering: crispEdges; }
    .cursor { position: absolute; top: ${MARGIN.t}px; bottom: ${MARGIN.b}px; border-left: 1px solid var(--edge); }
    .dot { position: absolute; width: 7px; height: 7px; margin: -5px; border: 1.5px solid var(--card); border-radius: 50%; }
    .cursor, .dot { pointer-events: none; }`;

  const all = (selector) => [...document.querySelectorAll(selector)];
  const chosen = (key) => new URLSearchParams(location.search).get(key);
  const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
  const switchedOff = () => new Set((chosen("off") ?? "").split(".").filter(Boolean));
  const smoothing = () => Math.min(Math.max(Number(chosen("smooth")) || 0, 0), 0.99);
  const darkness = matchMedia("(prefers-color-scheme: dark)");

  function element(kind, className, ...content) {
    const made = Object.assign(document.createElement(kind), { className });
    made.append(...content);
    return made;
  }

  function rangeIn(key) {
    const ends = (chosen(key) ?? "").split("_").map(Number);
    return ends.length === 2 && ends.every(Number.isFinite) && ends[0] < ends[1] ? ends : null;
  }

  // Choices

  let pending = null;

  /** An empty value drops its key. */
  function choose(changes) {
    const address = new URL(location.href);
    for (const [key, value] of Object.entries(changes)) {
      if (value) address.searchParams.set(key, value);
      else address.searchParams.delete(key);
    }
    history.replaceState(null, "", address);
    drawAll();
    clearTimeout(pending);
    pending = setTimeout(() => refresh(), 80);
  }

  function unzoomed() {
    const keys = [...new URLSearchParams(location.search).keys()].filter((key) => key.startsWith("y:"));
    return Object.fromEntries(["zoom", "usage", ...keys].map((key) => [key, ""]));
  }

  addEventListener("click", (event) => {
    const control = event.target.closest?.("button[data-key], button[data-run], [data-unzoom]");
    if (!control) return;
    const { key, value, run } = control.dataset;
    if (run) {
      const off = switchedOff();
      if (event.altKey) all("[data-run]").forEach((other) => off.add(other.dataset.run));
      if (!off.delete(run)) off.add(run);
      choose({ off: [...off].join(".") });
    } else if (!key) choose(unzoomed());
    else if (key === "x") choose({ ...unzoomed(), x: value });
    else if (key.startsWith("log:")) choose({ [key]: value, [key.replace("log:", "y:")]: "" });
    else choose({ [key]: value });
  });

  addEventListener("input", ({ target }) => target.dataset.key && choose({ [target.dataset.key]: target.value }));

  // Data

  let library = null;
  let answers = new Map();

  function loadLibrary(src) {
    return (library ??= new Promise((onload, reject) => {
      const onerror = () => ((library = null), script.remove(), reject(new Error("Plotly could not be loaded")));
      const script = Object.assign(document.createElement("script"), { src, onload, onerror });
      document.head.append(script);
    }));
  }

  /** By name. Only an address that is new is fetched. */
  function curvesOf(run, wanted) {
    if (run.curves) return run.curves;
    const address = `${run.source}&${new URLSearchParams({ x: chosen("x") ?? "", zoom: chosen("zoom") ?? "" })}`;
    const answer = answers.get(address) ?? fetch(address).then((response) => response.json());
    wanted.set(address, answer);
    return answer;
  }

  /** The moving average of TensorBoard. It begins anew after a gap. */
  function smoothed(values, means, weight) {
    let [sum, share] = [0, 0];
    return values.map((value, index) => {
      if (!Number.isFinite(value)) return ([sum, share] = [0, 0]), NaN;
      [sum, share] = [weight * sum + (1 - weight) * Number(means[index]), weight * share + 1 - weight];
      return sum / share;
    });
  }

  function nearest(places, place) {
    let best = 0;
    places.forEach((one, index) => Math.abs(one - place) < Math.abs(places[best] - place) && (best = index));
    return best;
  }

  /** What one chart shows. */
  function viewOf(name, group, runs) {
    const byTime = group.isUsage || chosen("x") === "time";
    const weight = group.isUsage ? 0 : smoothing();
    const present = runs.filter((run) => Object.hasOwn(run.curves, name) && run.curves[name].steps.length);
    const longest = Math.max(0, ...present.map((run) => run.curves[name].times.at(-1)));
    const units = [[86400, " d"], [3600, " h"], [60, " min"]];
    const [unit, suffix] = byTime ? (units.find(([size]) => longest > 3 * size) ?? [1, " s"]) : [1, ""];
    const lines = present.map((run) => {
      const { steps, times, means } = run.curves[name];
      const values = run.curves[name].values.map(Number);
      const marks = run.marks
        .filter(([, step]) => step <= steps.at(-1) && (step >= steps[0] || !rangeIn(group.zoom)))
        .map(([kind, step, detail]) => ({ kind, step, detail, index: Math.max(0, steps.findLastIndex((one) => one <= step)) }));
      const x = (byTime ? times : steps).map((place) => place / unit);
      return { run, steps, times, values, marks, x, y: weight ? smoothed(values, means, weight) : values };
    });
    return { name, group, lines, byTime, weight, unit, suffix, isLog: chosen(`log:${name}`) !== null };
  }

  // Drawing

  function tracesOf({ run, x, y, values, marks }, view) {
    const fits = (value) => Number.isFinite(value) && (value > 0 || !view.isLog);
    const drawable = (numbers) => numbers.map((value) => (fits(value) ? value : null));
    const trace = (part, more) => ({ uid: `${run.key}${part}`, x, hoverinfo: "skip", ...more });
    const line = { color: run.colour, width: 1.6 };
    const areFew = y.length * view.lines.length <= FEW_POINTS;
    const sizes = y.map((value, at) => (fits(value) && (areFew || !(fits(y[at - 1]) || fits(y[at + 1]))) ? 5 : 0));
    const marker = { color: run.colour, size: sizes, opacity: 1, line: { width: 0 } };
    const mode = sizes.some(Boolean) ? "lines+markers" : "lines";
    const traces = [trace("line", { y: drawable(y), mode, line, marker })];
    if (view.weight) {
      traces.unshift(trace("raw", { y: drawable(values), mode: "lines", line: { ...line, width: 1 }, opacity: 0.2 }));
    }
    // What is not finite lies on the edge: a cross where it begins, and dots for as long as it lasts.
    const edge = values.map((value) => (Number.isFinite(value) ? null : Number(value !== -Infinity)));
    const starts = edge.flatMap((side, at) => (side !== null && side !== edge[at - 1] ? [at] : []));
    const at = (indices, numbers) => ({ x: indices.map((one) => x[one]), y: indices.map((one) => numbers[one]) });
    const signs = { mode: "markers", cliponaxis: false };
    if (starts.length) {
      const cross = { symbol: "x", size: 9, color: run.colour };
      traces.push(trace("gap", { y: edge, yaxis: "y2", mode: "lines", line: { ...line, dash: "dot", width: 3 } }));
      traces.push(trace("nan", { ...signs, ...at(starts, edge), yaxis: "y2", marker: cross }));
    }
    for (const [kind, symbol] of Object.entries(SIGNS)) {
      const indices = marks.filter((mark) => mark.kind === kind && fits(y[mark.index])).map((mark) => mark.index);
      const [fill, rim, size] = kind === "paused" ? [colour("card"), run.colour, 6] : [run.colour, colour("text"), 11];
      const sign = { symbol, size, color: fill, line: { color: rim, width: kind === "paused" ? 1.6 : 1 } };
      if (indices.length) traces.push(trace(kind, { ...signs, ...at(indices, y), marker: sign }));
    }
    return traces;
  }

  function layoutOf(view, chart) {
    const xRange = rangeIn(view.group.zoom)?.map((end) => end / view.unit);
    const yRange = rangeIn(`y:${view.name}`);
    const axis = (range) => ({ gridcolor: colour("line"), zeroline: false, automargin: false, range, autorange: !range });
    const last = xRange?.[1] ?? Math.max(...view.lines.map((line) => line.x.at(-1)));
    const rungs = view.byTime ? [] : view.group.rungs.filter((step) => step <= last);
    const dashed = { color: colour("dim"), width: 1, dash: "3px,3px" };
    // On a touch screen a drag has to scroll the page, unless the chart was enlarged.
    const canZoom = !matchMedia("(pointer: coarse)").matches || chosen(`wide:${view.name}`) !== null;
    return {
      width: chart.clientWidth,
      height: chart.clientHeight,
      margin: { ...MARGIN, autoexpand: false },
      showlegend: false,
      hovermode: false,
      dragmode: canZoom && "zoom",
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      font: { family: getComputedStyle(chart).fontFamily, size: 11, color: colour("dim") },
      xaxis: { ...axis(xRange), ...wholeSteps(view, xRange), type: "linear", ticksuffix: view.suffix, nticks: 7 },
      yaxis: {
        ...axis(yRange),
        type: view.isLog ? "log" : "linear",
        rangemode: view.group.isUsage ? "tozero" : "normal",
        exponentformat: "e",
        minorloglabels: "complete",
        ticklabelstandoff: 4,
        nticks: 7,
      },
      yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
      shapes: rungs.map((x) => ({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: dashed, layer: "below" })),
    };
  }

  /** There is no step 2.5. */
  function wholeSteps(view, range) {
    const ends = range ?? view.lines.flatMap((line) => [line.x[0], line.x.at(-1)]);
    return !view.byTime && Math.max(...ends) - Math.min(...ends) < 7 ? { dtick: 1, tickformat: "d" } : {};
  }

  function zoomed(chart, change) {
    const { group, name, unit } = chart.view;
    const ends = (axis, factor) => [0, 1].map((end) => +(change[`${axis}.range[${end}]`] * factor).toPrecision(10));
    const changes = {};
    if ("xaxis.range[0]" in change) changes[group.zoom] = ends("xaxis", unit).join("_");
    if ("yaxis.range[0]" in change) changes[`y:${name}`] = ends("yaxis", 1).join("_");
    if (Object.keys(changes).length) choose(changes);
  }

  /** It draws in a shadow tree, which a refresh of the page leaves alone. */
  class LineChart extends HTMLElement {
    frame = element("div", "frame");
    cursors = element("div", "");
    lighting = element("style", "");
    sizes = new ResizeObserver(() => drawAll());

    connectedCallback() {
      const root = this.shadowRoot ?? this.attachShadow({ mode: "open" });
      root.replaceChildren(element("style", "", STYLE), this.lighting, this.frame, this.cursors);
      this.sizes.observe(this);
    }

    disconnectedCallback() {
      this.sizes.disconnect();
      if (this.view) Plotly.purge(this.frame);
      this.view = this.drawn = null;
    }

    async draw(view) {
      const isNew = !this.view;
      const traces = view.lines.flatMap((line) => tracesOf(line, view));
      traces.sort((one, other) => (one.mode === "markers") - (other.mode === "markers"));
      this.view = view;
      const config = { displayModeBar: false, doubleClick: false, showTips: false, showAxisDragHandles: false };
      await Plotly.react(this.frame, traces, layoutOf(view, this), config);
      if (!isNew) return;
      this.frame.on("plotly_relayout", (change) => zoomed(this, change));
      this.frame.on("plotly_doubleclick", () => choose(unzoomed()));
    }
  }

  let [isDrawing, isDue, isDragging] = [false, false, false];

  async function drawAll() {
    isDue = true;
    if (isDrawing || isDragging) return;
    isDrawing = true;
    try {
      while (isDue && !isDragging) {
        isDue = false;
        const wanted = new Map();
        for (const grid of all("[data-charts]")) await drawGroup(grid, wanted);
        answers = wanted;
        showTip();
      }
    } finally {
      isDrawing = false;
    }
  }

  async function drawGroup(grid, wanted) {
    const description = grid.dataset.charts;
    const [group, off] = [JSON.parse(description), switchedOff()];
    const query = [...new URLSearchParams(location.search)];
    const withCurves = async (run) => ({ ...run, curves: await curvesOf(run, wanted) });
    let runs;
    try {
      const shown = group.runs.filter((run) => !off.has(run.key));
      [runs] = await Promise.all([Promise.all(shown.map(withCurves)), loadLibrary(grid.dataset.library)]);
    } catch {
      wanted.clear(); // the server is away, as the page says: keep what is shown, and try again
      return setTimeout(drawAll, 3000);
    }
    for (const chart of grid.querySelectorAll("line-chart")) {
      const name = JSON.parse(chart.dataset.name);
      const bears = ([key]) => ["off", "x", "smooth", group.zoom].includes(key) || key.endsWith(`:${name}`);
      const size = [chart.clientWidth, chart.clientHeight];
      const state = JSON.stringify([description, name, query.filter(bears), size, darkness.matches]);
      if (state === chart.drawn || !chart.isConnected || !chart.clientWidth) continue;
      if (isDragging || String(query) !== String([...new URLSearchParams(location.search)])) return (isDue = true);
      chart.drawn = state;
      await chart.draw(viewOf(name, group, runs));
      await new Promise((resume) => setTimeout(resume)); // so that the page answers meanwhile
    }
  }

  // Hovering

  const tip = element("div", "tip");
  let pointer = null;

  function text(value) {
    if (!Number.isFinite(value)) return String(value).replace("Infinity", "∞");
    const size = Math.abs(value);
    return size && (size < 1e-4 || size >= 1e9) ? value.toExponential(3) : String(+value.toPrecision(size < 1e5 ? 5 : 9));
  }

  function duration(seconds) {
    const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([one]) => seconds >= 2 * one) ?? [1, "s"];
    return `${+(seconds / size).toFixed(1)} ${unit}`;
  }

  /** From where the pointer is, so it also holds after new data has come. */
  function showTip() {
    for (const chart of all("line-chart")) chart.cursors?.replaceChildren();
    tip.remove();
    const chart = pointer && !isDragging && document.elementFromPoint(pointer.x, pointer.y);
    if (!chart?.view?.lines.length || !chart.frame.layout) return;
    const { view } = chart;
    const box = chart.getBoundingClientRect();
    const [[left, right], [bottom, top]] = [chart.frame.layout.xaxis.range, chart.frame.layout.yaxis.range ?? [0, 1]];
    const [width, height] = [box.width - MARGIN.l - MARGIN.r, box.height - MARGIN.t - MARGIN.b];
    const across = Math.min(Math.max(pointer.x - box.x - MARGIN.l, 0), width);
    const [place, reach] = [left + (across / width) * (right - left), (6 / width) * (right - left)];
    const found = view.lines.map((line) => {
      const index = nearest(line.x, place);
      const share = ((view.isLog ? Math.log10(line.y[index]) : line.y[index]) - bottom) / (top - bottom);
      const [x, y] = [MARGIN.l + ((line.x[index] - left) / (right - left)) * width, MARGIN.t + (1 - share) * height];
      const distance = Math.hypot(box.x + x - pointer.x, box.y + (Number.isFinite(y) ? y : MARGIN.t) - pointer.y);
      return { line, index, x, y, distance, hasEnded: line.x.at(-1) < place - reach };
    });
    const shown = found.sort((one, other) => one.distance - other.distance).slice(0, MOST_IN_A_TIP);
    const closest = shown[0];
    const rank = ({ line, index }) => (Number.isNaN(line.y[index]) ? Infinity : line.y[index]);
    shown.sort((one, other) => one.hasEnded - other.hasEnded || rank(other) - rank(one));

    const cursor = element("div", "cursor");
    cursor.style.left = `${MARGIN.l + across}px`;
    chart.cursors.append(cursor);
    const rows = shown.map((one) => {
      const { line, index, x, y } = one;
      const [swatch, dot] = [element("i", ""), element("div", "dot")];
      swatch.style.background = line.run.colour;
      Object.assign(dot.style, { background: line.run.colour, left: `${x}px`, top: `${y}px` });
      if (y >= MARGIN.t && y <= MARGIN.t + height && x >= MARGIN.l && x <= MARGIN.l + width) chart.cursors.append(dot);
      const marks = line.marks.filter((mark) => Math.abs(line.x[mark.index] - line.x[index]) <= reach);
      const remark = marks.slice(-2).map(({ kind, step, detail }) => (detail ? `${kind} at ${step}: ${detail}` : kind));
      const cells = [
        element("td", "name", swatch, view.group.runs.length > 1 ? line.run.name : ""),
        element("td", "value", text(line.values[index])),
        element("td", "dim", view.weight ? `smoothed ${text(line.y[index])}` : ""),
        element("td", "dim", view.group.isUsage ? "" : `step ${line.steps[index].toLocaleString("en")}`),
        element("td", "dim time", duration(Number(line.times[index]))),
        element("td", "remark", remark.join("; ")),
      ];
      return element("tr", one === closest ? "closest" : one.hasEnded ? "ended" : "", ...cells);
    });
    const rest = found.length > shown.length ? `the nearest ${shown.length} of ${found.length}` : "";
    tip.replaceChildren(element("table", "", ...rows), element("div", "dim", rest));
    document.body.append(tip);
    const fitsBelow = box.bottom + tip.offsetHeight < innerHeight;
    const x = Math.min(pointer.x - tip.offsetWidth / 2, document.documentElement.clientWidth - tip.offsetWidth - 8);
    tip.style.left = `${Math.max(8, x)}px`;
    tip.style.top = `${fitsBelow ? box.bottom : Math.max(8, box.top - tip.offsetHeight)}px`;
  }

  function light(target) {
    const { run, lights } = target.closest?.("[data-run], [data-lights]")?.dataset ?? {};
    const key = run ?? lights;
    const rule = key && !switchedOff().has(key) ? `.trace:not([class*="trace${key}"]) { opacity: 0.12 !important; }` : "";
    for (const chart of all("line-chart")) chart.lighting.textContent = rule;
  }

  function point(event) {
    pointer = { x: event.clientX, y: event.clientY };
    if (tip.isConnected || event.target.view) showTip();
  }

  addEventListener("pointermove", point);
  addEventListener("pointerover", (event) => event.pointerType === "mouse" && light(event.target));
  addEventListener("scroll", showTip, { passive: true });
  document.documentElement.addEventListener("mouseleave", () => ((pointer = null), showTip()));
  addEventListener("pointerdown", (event) => (isDragging = Boolean(event.target.view)));
  for (const end of ["pointerup", "pointercancel"]) {
    // Plotly hears of the end of a drag after this.
    addEventListener(end, (event) => isDragging && setTimeout(() => ((isDragging = false), point(event), drawAll())));
  }

  customElements.define("line-chart", LineChart);
  darkness.addEventListener("change", drawAll);
  const watched = { subtree: true, attributeFilter: ["data-charts", "data-name"] };
  new MutationObserver(drawAll).observe(document.querySelector("main"), watched);
}
