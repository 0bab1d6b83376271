// Numbers, money and times for people. Times follow the worker's zone and clock, whatever the browser's are.

const integers = new Intl.NumberFormat("en-US");
// Swedish writes dates in the ISO order.
const clockIn = (timeZone) =>
  new Intl.DateTimeFormat("sv-SE", { timeZone, dateStyle: "short", timeStyle: "medium" });
let [zone, clock, skewMs] = ["UTC", clockIn("UTC"), 0];

export function setClock(name, workerNowMs) {
  skewMs = workerNowMs - Date.now() || 0;
  if (name !== zone) [zone, clock] = [name, clockIn(name)];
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
  const parts = [];
  let left = Math.round(seconds);
  for (const [unit, size] of Object.entries({ d: 86_400, h: 3600, min: 60, s: 1 })) {
    if (left >= size || parts.length) parts.push(left >= size && `${Math.floor(left / size)} ${unit}`);
    left %= size;
  }
  return parts.slice(0, 2).filter(Boolean).join(" ") || "0 s";
}

/** An amount is an exact decimal in text, and never passes through a float. No digit is ever dropped. */
export function money(amount, places = 2) {
  const [whole, part = ""] = amount.split(".");
  return `${whole.replace(/\B(?=(\d{3})+$)/g, ",").replace("-", "−")}.${part.padEnd(places, "0")}`;
}

/** An amount in whole millionths, to compare and to add. */
export function micros(amount) {
  const [whole, part = ""] = amount.split(".");
  return BigInt(whole + part.padEnd(6, "0"));
}

/** The decimal places that make the points of a column line up. */
export const placesOf = (amounts) =>
  amounts.reduce((most, amount) => Math.max(most, amount?.split(".")[1]?.length ?? 0), 2);

export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export const nameDays = (days) =>
  days.length > 4 ? `${days.length} days (${days[0]} to ${days.at(-1)})` : days.join(", ");

// Each takes epoch milliseconds or an ISO time.
export const dateTime = (time) => clock.format(new Date(time));
export const dayOf = (time) => dateTime(time).slice(0, 10);
export const timeOfDay = (time) => dateTime(time).slice(11);
export const minuteOfDay = (time) => timeOfDay(time).slice(0, 5);
export const today = () => dayOf(now());
export const secondsSince = (time) => Math.max(0, (now() - new Date(time).getTime()) / 1000);

/** The minute on the clock, and its offset from UTC if daylight saving makes the clock show it twice. */
export function hourName(time) {
  const ms = new Date(time).getTime();
  const isRepeated = [-60, -30, 30, 60].some((minutes) => dateTime(ms + minutes * 60_000) === dateTime(ms));
  if (!isRepeated) return minuteOfDay(ms);
  const offset = new Date(ms).toLocaleString("en-US", { timeZone: zone, timeZoneName: "shortOffset" });
  return `${minuteOfDay(ms)} UTC${offset.split("GMT")[1]}`;
}

/** A ban of every open day is stored as a ban from 1999-12-31. */
export const banDay = (day) => (day < "2000" ? "all open days" : day);

/** With its date, unless that is today's. */
export const moment = (time) => (dayOf(time) === today() ? timeOfDay(time) : dateTime(time));
