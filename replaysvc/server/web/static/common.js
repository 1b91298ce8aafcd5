// Elements, requests and numbers as text. Names from users only ever become text nodes.

export const $ = (selector) => document.querySelector(selector);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Isolated, so that a right-to-left name cannot reorder its surroundings.
export const userName = (text) => element("bdi", { title: text }, text);

const shown = new WeakMap();

// Rebuilds only when `data` has changed, so that a refresh keeps focus and selected text.
export function fill(parent, data, build) {
  const key = JSON.stringify(data);
  if (shown.get(parent) !== key) parent.replaceChildren(...build(data));
  shown.set(parent, key);
}

export async function get(path, parameters = {}) {
  // Relative, to work behind a proxy. Without the page's credentials, which `fetch` refuses in an address.
  const url = new URL(`api/${path}`, location.origin + location.pathname);
  url.search = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value != null));
  let reply;
  try {
    reply = await fetch(url, { signal: AbortSignal.timeout(30_000) });
  } catch {
    throw new Error("The server does not answer.");
  }
  if (reply.ok) return reply.json();
  const isJson = reply.headers.get("content-type")?.includes("json");
  throw new Error(isJson ? (await reply.json()).error : await reply.text());
}

const formatter = (options) => new Intl.NumberFormat("en-US", options).format;
const compact = formatter({ notation: "compact", maximumSignificantDigits: 3 });
export const whole = formatter({ maximumFractionDigits: 0 });
export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

export function precise(value, digits = 5) {
  const size = Math.abs(value);
  if (!Number.isFinite(value) || value === 0) return String(value);
  if (size < 1e-3 || size >= 1e15) return Number(value.toPrecision(digits)).toExponential();
  return String(Number(value.toPrecision(digits)));
}

export function short(value) {
  if (value == null) return "–";
  const size = Math.abs(value);
  return size >= 1000 && size < 1e15 ? compact(value) : precise(value, size < 0.01 || size >= 1e15 ? 2 : 3);
}

export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, size)) / 10));
  return `${(size / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([s]) => seconds >= 2 * s) ?? [1, "s"];
  return `${Math.round(seconds / size)} ${unit}`;
}

// The least and the greatest finite value.
export function extent(values) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) {
    if (Number.isFinite(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
  }
  return low <= high ? [low, high] : [0, 0];
}

export const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
