// Valid clicks per minute over an hour: the busiest ads, or one.

import { adName } from "../core/ad-names.js";
import { get } from "../core/api.js";
import { Chart, SERIES_COLOURS, swatch } from "../core/chart.js";
import { el } from "../core/dom.js";
import { dateTime, dayOf, hourName, now, number, sum, today } from "../core/format.js";
import { linkWith } from "../core/link.js";
import { Panel } from "../core/panel.js";
import { button, empty, filter, gone, id } from "../core/widgets.js";

const MINUTE_MS = 60_000;
const HOUR_MS = 60 * MINUTE_MS;
const LIVE = "now";

export function trend() {
  const chart = new Chart({ label: "Valid clicks per minute", height: 320 });
  let colours = new Map();
  return new Panel({
    title: "Trend",
    hint: `Valid clicks per minute, of the ${SERIES_COLOURS} busiest ads or of one`,
    ask: ({ day, end, ad }) => (end ? { end: end === LIVE ? null : end, ad } : { day, ad }),
    // Today is decided at each request, so that at midnight the chart stays on the day that the page names.
    load: ({ day, ...question }) =>
      get("trend", { ...question, day: day === today() ? null : day, busiest: SERIES_COLOURS }),
    pins: ({ trend: { end_ms: end } }) => ({ end }),
    controls: (choices) => [
      filter("ad", "Ad", choices, { placeholder: "The busiest" }),
      filter(
        "end",
        "Hour ending",
        { end: asInput(choices.end) },
        { type: "datetime-local", min: "2000-01-01T00:00" },
        (end) => (end ? { day: end.slice(0, 10) } : {}),
      ),
    ],
    draw({ trend: { ads, end_ms: endMs }, expired }, choices) {
      // An object's keys of digits lose their order, so the ads are ranked again.
      const ranked = Object.entries(ads).sort(([, a], [, b]) => sum(b) - sum(a));
      const isLive = Math.abs(now() - endMs - MINUTE_MS / 2) < MINUTE_MS;
      const head = hourPicker(endMs, isLive && (choices.end ?? LIVE) === LIVE);
      if (!ranked.length && expired.length) return [head, gone(expired)];
      if (!ranked.length)
        return [head, empty("No valid clicks in this hour", choices.ad && [" on ad ", id(choices.ad)], ".")];
      colours = keepColours(
        colours,
        ranked.map(([ad]) => ad),
      );
      const xs = Array.from({ length: 60 }, (_, at) => (endMs - (59 - at) * MINUTE_MS) / 1000);
      const days = { from: dayOf(xs[0] * 1000), to: dayOf(endMs) };
      const series = ranked.map(([ad, values]) => ({
        ad,
        label: adName(ad, days, "Ad "),
        colour: colours.get(ad),
        values,
      }));
      chart.set(xs, series, isLive);
      const chip = ({ ad, colour, values }) =>
        el(
          "a.chip",
          { href: linkWith({ ad }) },
          swatch(colour),
          adName(ad, days, "Ad "),
          el("b", number(sum(values))),
        );
      const all = choices.ad && el("a.chip", { href: linkWith({ ad: null }) }, "Show the busiest ads");
      return [head, chart.element, el(".chips", series.map(chip), all), gone(expired)];
    },
  });
}

/** The arrows choose an hour by its epoch time, since a local one can occur twice. */
function hourPicker(endMs, isLive) {
  const step = (label, ariaLabel, end) =>
    button(label, linkWith(hourEnding(end)), { ariaLabel, title: ariaLabel });
  const startMs = endMs - 59 * MINUTE_MS;
  const span = `${dayOf(startMs)} ${hourName(startMs)} to ${hourName(endMs)}`;
  return el(
    ".hour",
    step("‹", "The hour before", endMs - HOUR_MS),
    !isLive && step("›", "The hour after", endMs + HOUR_MS + MINUTE_MS < now() ? endMs + HOUR_MS : LIVE),
    el("span.muted", isLive ? `The last hour: ${span}` : span),
    !isLive && el("a", { href: linkWith(hourEnding(LIVE)) }, "Go live"),
  );
}

/** The page's day follows the hour. */
const hourEnding = (end) => ({ end, day: end === LIVE ? null : dayOf(end) });

function asInput(end = LIVE) {
  if (end === LIVE) return "";
  return /^\d{12,13}$/.test(end) ? dateTime(Number(end)).slice(0, 16).replace(" ", "T") : end;
}

/** An ad keeps its colour for as long as it is on the chart. */
function keepColours(before, ads) {
  const taken = ads.map((ad) => before.get(ad));
  const free = Array.from({ length: SERIES_COLOURS }, (_, at) => `series-${at}`).filter(
    (name) => !taken.includes(name),
  );
  return new Map(ads.map((ad, at) => [ad, taken[at] ?? free.shift()]));
}
