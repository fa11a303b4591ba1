// The server draws every view. This script keeps it fresh, searches as you type, and moves the graph.
"use strict";

const SHORTEST_PAUSE_MS = 2000;
const PATIENCE_MS = 10000;
const DUTY = 10; // the server works for this tab at most a tenth of the time
const $ = (selector) => document.querySelector(selector);

// Staying fresh

let timer = null;
let latestRequest = 0;
let pulse = $("#pulse").textContent;
let shownAt = new Date();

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
  const [log, freshLog] = [$("pre.log"), page.querySelector("pre.log")];
  const readAt = isReadingBack() ? log.scrollTop : null;
  if (readAt !== null && freshLog) freshLog.textContent = log.textContent; // or its first lines would slide away
  document.title = page.title;
  for (const part of ["main", "#search-state", "#notices"]) morph($(part), page.querySelector(part));
  placeGraph();
  if (readAt === null) showEndOfLog();
  else $("pre.log")?.scrollTo(0, readAt);
}

function isReadingBack() {
  const log = $("pre.log");
  return Boolean(log) && log.scrollTop + log.clientHeight < log.scrollHeight - 8;
}

function showEndOfLog() {
  $("pre.log")?.scrollTo(0, $("pre.log").scrollHeight);
}

function showPulse() {
  const pause = !getSelection().isCollapsed ? "paused" : isReadingBack() ? "log paused" : null;
  $("#pulse").textContent = (pulse === "live" && pause) || pulse;
  $("#pulse").className = pulse === "live" && pause ? "paused" : pulse;
  $("#pulse").title = pause ? "Updates go on when no text is selected, and the log's when you are at its end." : "";
}

function showOutage(status) {
  const since = `This is how things stood at ${shownAt.toLocaleTimeString()}.`;
  if (status === 403) {
    $("#outage").textContent = `sis was started again, and has printed a new address. Open that one. ${since}`;
  } else if (pulse !== "ended") {
    const fault = status ? "could not make this page, and its terminal says why" : "has ended, or cannot be reached";
    $("#outage").textContent = `The server ${fault}. ${since}`;
  }
  if (status || pulse !== "ended") pulse = "offline";
}

async function refresh() {
  clearTimeout(timer);
  const [request, began] = [++latestRequest, performance.now()];
  const patience = setTimeout(() => pulse === "live" && ((pulse = "delayed"), showPulse()), PATIENCE_MS);
  let [page, status] = [null, null];
  try {
    const response = await fetch(location.href);
    page = new DOMParser().parseFromString(await response.text(), "text/html");
    status = response.status;
  } catch {
    // The server has ended, or the tunnel is down: keep what is shown, and go on trying.
  }
  clearTimeout(patience);
  if (request !== latestRequest) return;
  if (page?.querySelector("main")) {
    [pulse, shownAt, $("#outage").textContent] = [page.querySelector("#pulse").textContent, new Date(), ""];
    show(page);
  } else showOutage(status);
  showPulse();
  timer = setTimeout(refreshUnlessBusy, Math.max(SHORTEST_PAUSE_MS, DUTY * (performance.now() - began)));
}

function refreshUnlessBusy() {
  const isCopying = !getSelection().isCollapsed;
  if (document.hidden || isCopying || drag) timer = setTimeout(refreshUnlessBusy, SHORTEST_PAUSE_MS / 4);
  else refresh();
}

/** A manager that is ending waits for the tabs that ask this, hidden and paused ones too, to get its last news. */
async function listenForTheEnd() {
  let lastNews = null;
  while (pulse !== "ended") {
    const answer = await fetch($("#pulse").dataset.address).then((response) => response.text(), String);
    if (answer === "ending") lastNews ??= refresh().then(() => (lastNews = null));
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
}

document.addEventListener("selectionchange", showPulse);
document.addEventListener("scroll", showPulse, { capture: true });
document.addEventListener("visibilitychange", () => {
  if (document.hidden && pulse === "live") pulse = "paused"; // until it has caught up
  showPulse();
});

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
  if (!drag) return;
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

placeGraph();
showEndOfLog();
listenForTheEnd();
timer = setTimeout(refreshUnlessBusy, SHORTEST_PAUSE_MS);
