// The server draws every view. This script keeps it fresh, searches as you type, and moves the graph.
"use strict";

const SHORTEST_PAUSE_MS = 2000;
const DUTY = 10; // the server works for this tab at most a tenth of the time
const $ = (selector) => document.querySelector(selector);

// Staying fresh

let timer = null;
let latestRequest = 0;

/** Changes only what differs, so that scrolling, focus and hovering survive. */
function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName || old.nodeType !== Node.ELEMENT_NODE) return old.replaceWith(fresh);
  for (const { name } of [...old.attributes]) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  const [before, after] = [[...old.childNodes], [...fresh.childNodes]];
  before.slice(after.length).forEach((node) => node.remove());
  after.forEach((node, index) => (before[index] ? morph(before[index], node) : old.append(node)));
}

function show(page) {
  const log = $("pre.log");
  const follows = !log || log.scrollTop + log.clientHeight >= log.scrollHeight - 8;
  document.title = page.title;
  morph($("main"), page.querySelector("main"));
  morph($("#search-state"), page.querySelector("#search-state"));
  placeGraph();
  if (follows) showEndOfLog();
}

function showEndOfLog() {
  $("pre.log")?.scrollTo(0, $("pre.log").scrollHeight);
}

async function refresh() {
  clearTimeout(timer);
  const [request, began] = [++latestRequest, performance.now()];
  let page = null;
  try {
    const response = await fetch(location.href);
    page = new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {
    // The server has ended, or the tunnel is down: keep what is shown, and go on trying.
  }
  if (request !== latestRequest) return;
  const isLive = Boolean(page?.querySelector("main"));
  $("#pulse").textContent = $("#pulse").className = isLive ? "live" : "offline";
  if (isLive) show(page);
  timer = setTimeout(refreshUnlessBusy, Math.max(SHORTEST_PAUSE_MS, DUTY * (performance.now() - began)));
}

function refreshUnlessBusy() {
  const isCopying = !getSelection().isCollapsed;
  if (document.hidden || isCopying || drag) timer = setTimeout(refreshUnlessBusy, SHORTEST_PAUSE_MS / 4);
  else refresh();
}

// Searching

function search() {
  const form = $("#search");
  const address = `${form.getAttribute("action")}?${new URLSearchParams(new FormData(form))}`;
  history[location.pathname === form.getAttribute("action") ? "replaceState" : "pushState"](null, "", address);
  clearTimeout(timer);
  latestRequest++;
  timer = setTimeout(refresh, 150);
}

$("#search").addEventListener("input", search);
addEventListener("popstate", () => location.reload());
addEventListener("keydown", (event) => {
  if (event.key === "/" && event.target === document.body) {
    event.preventDefault();
    $("#search [name=q]").select();
  }
});

// The graph

const READABLE_SCALE = 0.8;
const MARGIN = 32;
let view = null; // x, y, scale, and the address for which they were chosen
let drag = null;

function fittedView(leastScale) {
  const { width, height } = $("#graph").getBoundingClientRect();
  const drawing = $("#drawing").getBBox();
  const fitting = Math.min((width - 2 * MARGIN) / drawing.width, (height - 2 * MARGIN) / drawing.height, 1.15);
  const scale = Math.max(fitting, leastScale);
  const [focusX, focusY] = $("#drawing").dataset.focus.split(" ").map(Number);
  const offset = (room, size, focus) =>
    size * scale <= room - 2 * MARGIN + 1
      ? (room - size * scale) / 2
      : Math.min(MARGIN, Math.max(room - MARGIN - size * scale, room / 2 - focus * scale));
  const [x, y] = [offset(width, drawing.width, focusX), offset(height, drawing.height, focusY)];
  return { x, y, scale, address: location.href };
}

function placeGraph() {
  if (!$("#drawing")) return;
  if (view?.address !== location.href) view = fittedView(READABLE_SCALE);
  $("#drawing").setAttribute("transform", `translate(${view.x} ${view.y}) scale(${view.scale})`);
}

function zoom(factor, at) {
  const frame = $("#graph").getBoundingClientRect();
  const [x, y] = at ? [at.clientX - frame.x, at.clientY - frame.y] : [frame.width / 2, frame.height / 2];
  const change = Math.min(3, Math.max(0.02, view.scale * factor)) / view.scale;
  view = { ...view, x: x - (x - view.x) * change, y: y - (y - view.y) * change, scale: view.scale * change };
  placeGraph();
}

addEventListener(
  "wheel",
  (event) => {
    if (!event.target.closest?.("#graph")) return;
    event.preventDefault();
    zoom(Math.exp(-event.deltaY * (event.deltaMode ? 0.05 : event.ctrlKey ? 0.01 : 0.002)), event);
  },
  { passive: false },
);

addEventListener("pointerdown", (event) => {
  if (event.button === 0 && event.target.closest("#graph")) drag = { from: event, view };
});

addEventListener("pointermove", (event) => {
  if (!drag) return readChart(event);
  const [dx, dy] = [event.clientX - drag.from.clientX, event.clientY - drag.from.clientY];
  if (Math.hypot(dx, dy) > 4) $("#graph").setPointerCapture(event.pointerId); // so that it is no click on a box
  view = { ...view, x: drag.view.x + dx, y: drag.view.y + dy };
  placeGraph();
});

for (const end of ["pointerup", "pointercancel"]) addEventListener(end, () => (drag = null));
addEventListener("dragstart", (event) => drag && event.preventDefault());

addEventListener("click", (event) => {
  const wanted = event.target.dataset?.zoom;
  if (wanted === "fit") view = fittedView(0);
  if (wanted) zoom(Number(wanted) || 1);
});

addEventListener("pointerover", (event) => {
  const box = event.target.closest?.("[data-box]")?.dataset.box;
  for (const edge of document.querySelectorAll("#drawing .edge")) {
    edge.classList.toggle("lit", edge.dataset.ends.split(" ").includes(box));
  }
});

// Charts

function readChart(event) {
  const chart = event.target.closest?.("svg[data-readings]");
  if (!chart) return;
  const { x } = new DOMPoint(event.clientX, event.clientY).matrixTransform(chart.getScreenCTM().inverse());
  const nearer = (best, next) => (Math.abs(next[0] - x) < Math.abs(best[0] - x) ? next : best);
  const [cx, cy, where, value] = JSON.parse(chart.dataset.readings).reduce(nearer);
  const [cursor, reading] = [chart.querySelector(".cursor"), chart.parentNode.querySelector(".reading")];
  cursor.setAttribute("cx", cx);
  cursor.setAttribute("cy", cy);
  [reading.firstChild.textContent, reading.lastChild.textContent] = [where, value];
}

placeGraph();
showEndOfLog();
timer = setTimeout(refreshUnlessBusy, SHORTEST_PAUSE_MS);
