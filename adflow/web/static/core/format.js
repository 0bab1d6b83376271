// Numbers and times for people. Times follow the worker's zone and clock, whatever the browser's are.

const integers = new Intl.NumberFormat("en-US");
let zone, clock, skewMs;
setClock("UTC", Date.now());

export function setClock(name, workerNowMs) {
  skewMs = workerNowMs - Date.now() || 0;
  if (name === zone) return;
  zone = name;
  // Swedish writes dates in the ISO order.
  clock = new Intl.DateTimeFormat("sv-SE", { timeZone: name, dateStyle: "short", timeStyle: "medium" });
}

export const zoneName = () => zone;

export const now = () => Date.now() + skewMs;

export const number = (value) => integers.format(value);

export const counted = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

export const signed = (value) => `${value > 0 ? "+" : value < 0 ? "−" : ""}${number(Math.abs(value))}`;

export const sum = (values) => values.reduce((total, value) => total + value, 0);

export function percent(part, whole) {
  const share = whole ? (100 * part) / whole : 0;
  return share > 0 && share < 0.05 ? "<0.1%" : `${share.toFixed(1)}%`;
}

export function bytes(value) {
  const power = Math.min(4, Math.floor(Math.log2(value || 1) / 10));
  return `${(value / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(seconds) {
  if (seconds < 120) return `${Math.round(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

// Each takes epoch milliseconds or an ISO time.
export const dateTime = (time) => clock.format(new Date(time));
export const dayOf = (time) => dateTime(time).slice(0, 10);
export const timeOfDay = (time) => dateTime(time).slice(11);
export const minuteOfDay = (time) => timeOfDay(time).slice(0, 5);
export const today = () => dayOf(now());
export const secondsSince = (time) => Math.max(0, (now() - new Date(time)) / 1000);

/** A ban of every open day is stored as a ban from the year 1. */
export const banDay = (day) => (day < "2000" ? "all open days" : day);

/** With its date, unless that is today's. */
export const moment = (time) => (dayOf(time) === today() ? timeOfDay(time) : dateTime(time));
