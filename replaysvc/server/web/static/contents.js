// Episode returns and lengths, and the spread of sampled ages and of priorities.

import { clear, dotChart, histogram } from "./charts.js";
import { $, counted, mean, precise, short, whole } from "./common.js";
import { openWindow } from "./viewer.js";

export function resetContents() {
  for (const id of ["returns", "lengths", "ages", "priorities"]) show(id, "");
}

export function showContents({ episodes, ages, priorities }, settings) {
  showEpisodes("returns", episodes, "return");
  showEpisodes("lengths", episodes, "length");
  showAges(ages, settings);
  showPriorities(priorities);
}

function show(id, note, draw) {
  const box = $(`#${id} .chart`);
  $(`#${id} .note`).textContent = note;
  box.hidden = !draw;
  (draw ?? clear)(box);
}

function showEpisodes(id, episodes, column) {
  if (!episodes) return show(id, "No field marks episodes, as is_first or is_last would.");
  if (!episodes[column]) return show(id, "The table has no scalar field named reward.");
  const all = episodes[column].map(Number).map((value, at) => ({
    at: episodes.ended[at],
    value,
    title: `${column} ${precise(value)}: stream ${episodes.stream[at]}, from ${whole(episodes.start[at])}`,
    open: () => openWindow(episodes.stream[at], episodes.start[at]),
  }));
  if (!episodes.searched) return show(id, "No steps yet.");
  if (!all.length) return show(id, `No whole episode in the latest ${counted(episodes.searched, "step")}.`);
  const points = all.filter(({ value }) => Number.isFinite(value));
  const odd = points.length < all.length ? ` ${whole(all.length - points.length)} not finite.` : "";
  if (!points.length) return show(id, odd);
  const note = `Mean ${short(mean(points.map(({ value }) => value)))} over ${counted(points.length, "recent episode")}.`;
  const labels = [`step ${short(points[0].at)}`, short(points.at(-1).at)];
  show(id, note + odd, (box) => dotChart(box, points, labels));
}

function showAges(ages, { selector }) {
  if (selector.kind === "fifo") return show("ages", "A Fifo table serves each step once, in order.");
  if (!ages.count) return show("ages", "No training batch has been drawn since the server started.");
  const note = `Median ${short(ages.median)} steps, in the last ${counted(ages.count, "row")}.`;
  show("ages", note, (box) => histogram(box, ages));
}

function showPriorities(spread) {
  if (!spread) return show("priorities", "This table's selector does not use priorities.");
  const counts = [
    `${spread.whole ? "All" : "A sample of"} ${counted(spread.count, "step")}`,
    ...(spread.zero ? [`${whole(spread.zero)} at zero`] : []),
    ...(spread.infinite ? [`${whole(spread.infinite)} infinite`] : []),
  ].join(", ");
  if (!spread.bins.length) return show("priorities", `${counts}.`);
  const note = `Median ${short(spread.median)}${spread.log ? ", log scale" : ""}. ${counts}.`;
  show("priorities", note, (box) => histogram(box, spread));
}
