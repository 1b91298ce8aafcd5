// Choosing a window, and playing it.

import { $, counted, get, precise, whole } from "./common.js";
import { makeTrack } from "./tracks.js";

const FRAME_MS = 1000 / 15;
// The dashed lines on every plot already show these.
const BOUNDARY_FIELDS = ["is_first", "is_last"];
let table = null;
let shown = null;
let tracks = [];
let timer = null;
let requests = 0; // only the latest request's reply is shown
let isUntouched = true;

// `place` has the stream, start and length of a link to a window, if the address is one.
export function resetViewer(name, place) {
  table = name;
  requests++;
  isUntouched = true;
  $("#filter").value = $("#stream").value = $("#start").value = "";
  $("#filter-label").hidden = true;
  display(null);
  say("The table holds no steps yet.");
  if (place.has("stream")) {
    $("#length").value = place.get("length") ?? 64;
    load(place.get("stream"), place.get("start"));
  }
}

// Opens with something to see, as soon as there is something.
export function offerWindow({ steps, long_term_steps: longTerm }) {
  if (isUntouched && (steps || longTerm)) load();
}

export function openWindow(stream, start) {
  $("#viewer").scrollIntoView({ behavior: "smooth", block: "nearest" });
  load(stream, start);
}

function say(text, hasFailed = false) {
  $("#window-note").textContent = text;
  $("#window-note").classList.toggle("failed", hasFailed);
}

async function load(stream, start) {
  const request = ++requests;
  const length = $("#length").value;
  const isAutomatic = isUntouched && stream === undefined;
  isUntouched = false;
  $("#viewer").ariaBusy = true;
  try {
    const view = await get("window", { table, stream, start, length, fields: $("#filter").value });
    if (request !== requests) return;
    display(view);
    const moved = start != null && start !== "" && (start < view.start || start >= view.stop);
    say((moved ? `Step ${whole(start)} is not held; these are the nearest. ` : "") + caption(view));
    const place = new URLSearchParams({ table, stream: view.stream, start: view.start, length });
    if (!isAutomatic) history.replaceState(null, "", `#${place}`);
  } catch (error) {
    if (request === requests) say(error.message, true);
  } finally {
    if (request === requests) $("#viewer").ariaBusy = false;
  }
}

function caption({ worker, stream, start, stop, held, age, drawn, shortened, fields_left_out: leftOut }) {
  const range = (from, to) => `${whole(from)} to ${whole(to - 1)}`;
  const sentences = [
    `Worker ${worker}, stream ${stream}: steps ${range(start, stop)} of ${range(...held)}, ${counted(age, "step")} old.`,
  ];
  if (drawn) {
    const source = drawn.long_term ? "from the reservoir" : "by the selector";
    const what = drawn.length ? `a window of ${drawn.length}` : "a transition";
    sentences.push(`Drawn ${source} as ${what}, with probability ${precise(drawn.probability, 2)}.`);
  }
  if (shortened) sentences.push("Shortened, as these steps are large.");
  if (leftOut) sentences.push(`${counted(leftOut, "more field")} not shown: choose them under Fields.`);
  return sentences.join(" ");
}

function display(view) {
  shown = view;
  tracks.forEach((track) => track.dispose?.());
  tracks = view ? fieldsOf(view).map((field) => makeTrack(field, view, moveTo)) : [];
  const screens = tracks.flatMap(({ screen }) => screen ?? []);
  $("#window").hidden = !view;
  $("#window").classList.toggle("filmed", screens.length > 0);
  $("#screens").replaceChildren(...screens);
  $("#tracks").replaceChildren(...tracks.map(({ track }) => track));
  $("#earlier").disabled = !view || view.start <= view.held[0];
  $("#later").disabled = $("#newest").disabled = !view;
  if (!view) return play(false);
  if (view.fields_left_out || view.shortened) $("#filter-label").hidden = false;
  $("#stream").value = view.stream;
  $("#start").value = view.start;
  $("#cursor").max = view.stop - view.start - 1;
  seek(0);
}

function fieldsOf({ fields, priorities }) {
  const films = fields.filter(({ kind }) => kind === "film");
  const plots = fields.filter(({ kind }) => kind !== "film");
  const others = plots.filter(({ name, series }) => !BOUNDARY_FIELDS.includes(name) || series.length > 1);
  const priority = priorities ? [{ name: "(priority)", kind: "lines", series: [priorities] }] : [];
  return [...films, ...(others.length ? others : plots), ...priority];
}

function seek(t) {
  $("#cursor").value = t; // which keeps it within the window
  const at = $("#cursor").valueAsNumber;
  $("#position").textContent = whole(shown.start + at);
  tracks.forEach((track) => track.seek(at));
}

function moveTo(t) {
  play(false);
  seek(t);
}

function play(isOn) {
  clearInterval(timer);
  const advance = () => seek(($("#cursor").valueAsNumber + 1) % (shown.stop - shown.start));
  timer = isOn ? setInterval(advance, FRAME_MS) : null;
  $("#play").textContent = isOn ? "Pause" : "Play";
}

$("#draw").onclick = () => load(null);
$("#earlier").onclick = () => load(shown.stream, Math.max(0, 2 * shown.start - shown.stop));
$("#later").onclick = () => load(shown.stream, shown.stop >= shown.held[1] ? null : shown.stop);
$("#newest").onclick = () => load(shown.stream);
$("#play").onclick = () => play(timer === null);
$("#cursor").oninput = () => moveTo($("#cursor").valueAsNumber);
$("#place").onsubmit = (event) => {
  event.preventDefault();
  load($("#stream").value, $("#start").value);
};
document.addEventListener("keydown", (event) => {
  const isTyping = event.target.matches("input, select") || (event.key === " " && event.target.matches("button"));
  if (!shown || isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  const step = (by) => () => moveTo($("#cursor").valueAsNumber + by);
  const action = { d: $("#draw").onclick, " ": $("#play").onclick, ArrowLeft: step(-1), ArrowRight: step(1) }[event.key];
  if (action) event.preventDefault();
  action?.();
});
