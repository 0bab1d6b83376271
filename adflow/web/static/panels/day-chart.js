// A whole day's valid and invalid clicks by hour. Each hour opens in the trend.

import { adName } from "../core/ad-names.js";
import { get } from "../core/api.js";
import { swatch } from "../core/chart.js";
import { el } from "../core/dom.js";
import { Download } from "../core/download.js";
import { dateTime, dayOf, hourName, minuteOfDay, now, number } from "../core/format.js";
import { linkWith } from "../core/link.js";
import { Panel } from "../core/panel.js";
import { finality, note, validOnly } from "../core/widgets.js";
import { noClicks } from "./top-ads.js";

const MINUTE_MS = 60_000;
const QUARTER_MS = 15 * MINUTE_MS;

export function dayChart() {
  const download = new Download();
  return new Panel({
    title: "The day",
    hint: "Clicks by hour. Open an hour to see its minutes in the trend.",
    ask: ({ day, ad }) => ({ day, ad, by: "hour", sort: "hour" }),
    load: (question) => (question.day ? get("counts", question) : { days: [], expired: [] }),
    draw(answer, choices, question) {
      if (!answer.days.length) return noClicks(answer, { day: choices.day });
      const [{ day, final }] = answer.days;
      const { valid, invalid } = answer.totals;
      const legend = note(
        [day, " ", finality(final), choices.ad && [" ", adName(choices.ad, { day }, "Ad ")], " "],
        [swatch("accent"), ` ${number(valid)} valid `],
        invalid !== null && [swatch("bad"), ` ${number(invalid)} invalid`],
      );
      return [
        el(".line", legend, download.of({ path: "counts", list: "counts", question })),
        columns(day, answer.counts, choices),
        validOnly(answer.valid_only),
      ];
    },
  });
}

function columns(day, rows, choices) {
  const byStart = new Map(rows.map((row) => [Date.parse(row.hour), row]));
  const most = Math.max(1, ...rows.map((row) => row.gross ?? row.valid));
  const column = ({ startMs, endMs }) => {
    const { valid = 0, invalid = 0 } = byStart.get(startMs) ?? {};
    const figures = `${number(valid)} valid${invalid === null ? "" : `, ${number(invalid)} invalid`}`;
    const label = `${hourName(startMs)}: ${figures}`;
    const ariaCurrent = choices.end === String(endMs) ? "true" : null;
    const parts = el("span.parts", part("bad", invalid / most), part("plain", valid / most));
    const content = [parts, el("span.tick", minuteOfDay(startMs).slice(0, 2))];
    if (startMs > now() && !byStart.has(startMs)) return el("span", content);
    return el(
      "a",
      { href: linkWith({ day, end: endMs }), title: label, ariaLabel: label, ariaCurrent },
      content,
    );
  };
  return el(".day", el("span.muted", number(most)), el(".hours", hoursOf(day).map(column)));
}

function part(tone, share) {
  const element = el(`span.${tone}`);
  element.style.height = `${100 * share}%`;
  return share > 0 && element;
}

/** Each hour's first and last minute. A day has 23 to 25, and in some zones they start at a quarter in UTC. */
function hoursOf(day) {
  const hours = [];
  const offsetAt = (ms) => Date.parse(`${dateTime(ms).replace(" ", "T")}Z`) - ms;
  // Every zone's day lies within 14 hours of the one in UTC.
  for (let quarter = -56; quarter < 152; quarter++) {
    const ms = Date.parse(day) + quarter * QUARTER_MS;
    if (dayOf(ms) !== day) continue;
    const isNew =
      !hours.length || minuteOfDay(ms).endsWith("00") || offsetAt(ms) !== offsetAt(ms - QUARTER_MS);
    if (isNew) hours.push({ startMs: ms });
    hours.at(-1).endMs = ms + QUARTER_MS - MINUTE_MS;
  }
  return hours;
}
