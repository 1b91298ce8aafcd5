// Chooses the table, and keeps its parts of the page up to date while the tab is visible.

import { $, element, fill, get, short, userName } from "./common.js";
import { resetContents, showContents } from "./contents.js";
import { resetOverview, showOverview } from "./overview.js";
import { offerWindow, resetViewer } from "./viewer.js";
import { showWorkers } from "./workers.js";

const REFRESH_MS = 1000;
const CONTENTS_MS = 5000; // these read steps, so they are asked for less often, and only after a change
let current = null; // the table that is shown, with the state of its requests
let rounds = 0;
let timer = null;

async function refresh() {
  clearTimeout(timer);
  const round = ++rounds;
  if (document.hidden) return;
  const isLatest = () => round === rounds;
  let trouble = null;
  try {
    await update(isLatest);
  } catch (error) {
    trouble = error.message;
  }
  if (!isLatest()) return;
  $("#trouble").hidden = !trouble;
  $("#trouble").textContent = `${trouble} Trying again.`;
  $("main").classList.toggle("stale", Boolean(trouble));
  $("#link").classList.toggle("on", !trouble);
  $("#link").textContent = trouble ? "offline" : "live";
  timer = setTimeout(refresh, REFRESH_MS);
}

async function update(isLatest) {
  const { tables, version } = await get("tables");
  if (!isLatest()) return;
  const place = new URLSearchParams(location.hash.slice(1));
  const named = (wanted) => tables.find(({ name }) => name === wanted);
  const linked = named(place.get("table"));
  const table = linked ?? named(current?.name) ?? tables[0];
  $("h1").title = `version ${version}`;
  $("#empty").hidden = Boolean(table);
  showTables(tables, table);
  if (!table || table.id !== current?.id) {
    $("main").hidden = true;
    if (!table) return;
    current = { id: table.id, name: table.name, contentsDue: 0 };
    document.title = `${table.name} · replaysvc`;
    $("#tables [aria-current]").scrollIntoView({ block: "nearest", inline: "nearest" });
    resetOverview();
    resetContents();
    resetViewer(table.name, linked ? place : new URLSearchParams());
  }
  const overview = await get("table", { table: table.name });
  if (!isLatest()) return;
  $("main").hidden = false;
  showOverview(overview);
  showWorkers(overview.workers);
  offerWindow(overview.stats);
  updateContents(current, overview);
}

function showTables(tables, chosen) {
  const link = (name) =>
    element("a", { href: `#${new URLSearchParams({ table: name })}` }, userName(name), element("span"));
  fill($("#tables"), tables.map(({ name }) => name), (names) => names.map(link));
  tables.forEach((table, at) => {
    const tab = $("#tables").children[at];
    tab.ariaCurrent = table === chosen ? "page" : null;
    tab.lastChild.textContent = short(table.steps);
  });
}

async function updateContents(table, { stats, settings }) {
  const change = JSON.stringify([stats.inserted, stats.steps, stats.batches, stats.updated, settings]);
  if (change === table.change || performance.now() < table.contentsDue) return;
  table.contentsDue = Infinity;
  try {
    const contents = await get("contents", { table: table.name });
    if (table === current) showContents(contents, settings);
    table.change = change;
  } catch (error) {
    if (table === current) $("#returns .note").textContent = error.message;
  }
  table.contentsDue = performance.now() + CONTENTS_MS;
}

window.addEventListener("hashchange", () => {
  current = null;
  refresh();
});
document.addEventListener("visibilitychange", refresh);
refresh();
