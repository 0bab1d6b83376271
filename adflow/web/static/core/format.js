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

/** In its two largest units, such as "2 h 38 min". */
export function duration(seconds) {
  const units = Object.entries({ d: 86_400, h: 3600, min: 60, s: 1 });
  const whole = Math.round(seconds);
  const amounts = units.map(([name, size], at) => [
    Math.floor((whole % (units[at - 1]?.[1] ?? Infinity)) / size),
    name,
  ]);
  const first = amounts.findIndex(([amount]) => amount);
  if (first < 0) return "0 s";
  return amounts
    .slice(first, first + 2)
    .filter(([amount]) => amount)
    .flat()
    .join(" ");
}

// Each takes epoch milliseconds or an ISO time.
export const dateTime = (time) => clock.format(new Date(time));
export const dayOf = (time) => dateTime(time).slice(0, 10);
export const timeOfDay = (time) => dateTime(time).slice(11);
export const minuteOfDay = (time) => timeOfDay(time).slice(0, 5);
export const today = () => dayOf(now());
export const secondsSince = (time) => Math.max(0, (now() - new Date(time)) / 1000);

/** The minute on the clock, and its offset from UTC if daylight saving makes the clock show it twice. */
export function hourName(time) {
  const ms = new Date(time).getTime();
  const isRepeated = [-60, -30, 30, 60].some((minutes) => dateTime(ms + minutes * 60_000) === dateTime(ms));
  if (!isRepeated) return minuteOfDay(ms);
  const parts = new Intl.DateTimeFormat("en-US", {
    timeZone: zone,
    timeZoneName: "shortOffset",
  }).formatToParts(ms);
  return `${minuteOfDay(ms)} ${parts.at(-1).value.replace("GMT", "UTC")}`;
}

/** A ban of every open day is stored as a ban from 1999-12-31. */
export const banDay = (day) => (day < "2000" ? "all open days" : day);

/** With its date, unless that is today's. */
export const moment = (time) => (dayOf(time) === today() ? timeOfDay(time) : dateTime(time));
