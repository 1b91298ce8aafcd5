// Each worker's rate and last step. Rows are updated in place, so that they can be clicked while they change.

import { $, counted, duration, element, extent, fill, short, userName, whole } from "./common.js";
import { openWindow } from "./viewer.js";

const ROWS = 512;
const MAP_FROM = 9; // workers; fewer are seen at a glance in the list
const SILENT_SECONDS = 10;
const ORDERS = {
  name: () => 0, // as the server sends them
  slowest: (a, b) => b.connected - a.connected || a.rate - b.rate,
  idle: (a, b) => b.connected - a.connected || b.idle_seconds - a.idle_seconds,
};
let latest = [];

$("#worker-order").onchange = () => showWorkers(latest);

const condition = (worker) => (!worker.connected ? "" : worker.idle_seconds > SILENT_SECONDS ? "silent" : "on");

export function showWorkers(workers) {
  latest = workers;
  const listed = [...workers].sort(ORDERS[$("#worker-order").value]).slice(0, ROWS);
  const silent = workers.filter((worker) => condition(worker) === "silent").length;
  $("#worker-count").textContent = [
    `${whole(workers.filter(({ connected }) => connected).length)} of ${whole(workers.length)} connected`,
    ...(silent ? [`${whole(silent)} silent`] : []),
    ...(workers.length > ROWS ? [`${ROWS} listed`] : []),
  ].join(", ");
  update($("#workers"), listed, newRow, showRow);

  const [, fastest] = extent(workers.map(({ rate }) => rate));
  const mapped = workers.length < MAP_FROM ? [] : workers.slice(0, 2 * ROWS);
  update($("#worker-map"), mapped, () => element("i"), (cell, worker) => {
    cell.className = condition(worker);
    cell.title = `${worker.worker}: ${short(worker.rate)} steps/s`;
    cell.style.setProperty("--pace", fastest ? worker.rate / fastest : 0);
    cell.onclick = () => openWindow(worker.stream);
  });
}

function update(parent, items, make, show) {
  while (parent.children.length > items.length) parent.lastChild.remove();
  items.forEach((item, at) => show(parent.children[at] ?? parent.appendChild(make()), item));
}

function newRow() {
  const numbers = ["number", "number wide", "number", "number"].map((className) => element("td", { className }));
  return element("tr", {}, element("td", {}, element("button")), ...numbers);
}

function showRow(row, worker) {
  const [name, rate, held, last, active] = row.children;
  const idle = worker.idle_seconds;
  name.className = `dot ${condition(worker)}`;
  fill(name.firstChild, worker.worker, (text) => [userName(text)]);
  name.firstChild.onclick = () => openWindow(worker.stream);
  rate.textContent = short(worker.rate);
  held.textContent = short(worker.steps);
  held.title = `in ${counted(worker.streams, "stream")}`;
  last.textContent = worker.last_step === null ? "–" : whole(worker.last_step);
  last.title = `of stream ${worker.stream}`;
  active.textContent = idle === null ? "before restart" : idle < 2 ? "now" : `${duration(idle)} ago`;
}
