// The fields of one window. Each becomes { track, screen?, seek(t), dispose? }.

import { GUTTER, clear, scale, stepChart } from "./charts.js";
import { element, extent, precise, userName, whole } from "./common.js";

const HEAT_COLOURS = [[24, 20, 70], [50, 95, 170], [35, 165, 140], [250, 230, 90]];
const NOT_FINITE_COLOUR = [255, 40, 70];

// `moveTo` is called with the step that the user points at.
export function makeTrack(field, view, moveTo) {
  return { film, lines, heat }[field.kind](field, view, moveTo);
}

function framed(name, readout, body) {
  return element("div", { className: "track" }, element("p", {}, userName(name), readout), body);
}

function canvasOf(width, height, paint) {
  const image = new ImageData(width, height);
  paint(image.data.fill(255));
  const canvas = element("canvas", { width, height });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

function film({ name, width, height, channels, pixels, note }, { start, stop, firsts, lasts }, moveTo) {
  const data = atob(pixels);
  const area = width * height;
  const frames = Array.from({ length: stop - start }, (_, t) => {
    const canvas = canvasOf(width, height, (rgba) => {
      for (let pixel = 0; pixel < area; pixel++) {
        const from = (t * area + pixel) * channels;
        for (let colour = 0; colour < 3; colour++) rgba[4 * pixel + colour] = data.charCodeAt(from + (colour % channels));
      }
    });
    const mark = firsts.includes(t) ? "first" : lasts.includes(t) ? "last" : "";
    const properties = { className: `frame ${mark}`, onclick: () => moveTo(t) };
    return element("div", properties, canvas, mark || whole(start + t));
  });
  const strip = element("div", { className: "strip" }, ...frames);
  const large = element("canvas", { width, height });
  return {
    track: framed(name, element("output", {}, note), strip),
    screen: element("figure", { title: name }, large),
    seek(t) {
      const frame = frames[t];
      strip.querySelector(".now")?.classList.remove("now");
      frame.classList.add("now");
      large.getContext("2d").drawImage(frame.firstChild, 0, 0);
      const left = frame.offsetLeft - strip.scrollLeft;
      if (left < 0 || left + frame.offsetWidth > strip.clientWidth) strip.scrollLeft = frame.offsetLeft - 4;
    },
  };
}

// A box over the window's steps, with the cursor and the episodes' boundaries.
function timeline(className, { start, stop, firsts, lasts }, moveTo) {
  const length = stop - start;
  const place = (rule, at) => rule.style.setProperty("--at", at / length);
  const boundaries = [...new Set([...firsts, ...lasts.map((t) => t + 1)])].map((t) => {
    const rule = element("div", { className: "rule boundary" });
    place(rule, t);
    return rule;
  });
  const cursor = element("div", { className: "rule now" });
  const box = element("div", { className: `chart ${className}` }, ...boundaries, cursor);
  box.style.setProperty("--gutter", `${GUTTER}px`);
  box.onpointerdown = box.onpointermove = (event) => {
    const { left, width } = box.getBoundingClientRect();
    if (event.buttons) moveTo(Math.floor(((event.clientX - left - GUTTER) / (width - GUTTER)) * length));
  };
  return [box, (t) => place(cursor, t + 0.5)];
}

function lines({ name, series: sent, whole: isWhole }, view, moveTo) {
  const series = sent.map((values) => values.map(Number));
  const [low, high] = extent(series.flat());
  const isSlight = low === high || (isWhole && low === 0 && high === 1);
  const [box, moveCursor] = timeline(isSlight ? "flag" : "", view, moveTo);
  const readouts = series.map((_, number) => element("span", { className: series.length > 1 ? `c${number}` : "" }));
  const odd = series.flat().filter((value) => !Number.isFinite(value)).length;
  const warning = odd ? element("span", { className: "c4" }, `${whole(odd)} not finite `) : "";
  stepChart(box, series, isWhole);
  return {
    track: framed(name, element("output", {}, warning, ...readouts), box),
    seek(t) {
      moveCursor(t);
      series.forEach((values, number) => {
        readouts[number].textContent = ` ${isWhole ? values[t] : precise(values[t])}`;
      });
    },
    dispose: () => clear(box),
  };
}

function heat({ name, series, note, not_finite: odd }, view, moveTo) {
  const values = series.flat().map(Number);
  const [low, high] = extent(values);
  const along = scale([low, high], 0, HEAT_COLOURS.length - 1.001);
  const colour = (value) => {
    if (!Number.isFinite(value)) return NOT_FINITE_COLOUR;
    const [from, to] = HEAT_COLOURS.slice(Math.floor(along(value)));
    return from.map((level, channel) => level + (to[channel] - level) * (along(value) % 1));
  };
  const [box, seek] = timeline("heat", view, moveTo);
  box.prepend(canvasOf(series[0].length, series.length, (rgba) => values.forEach((v, at) => rgba.set(colour(v), 4 * at))));
  const text = `${odd ? `${whole(odd)} not finite; ` : ""}${note}, ${precise(low, 3)} to ${precise(high, 3)}`;
  return { track: framed(name, element("output", {}, text), box), seek };
}
