// The first screen: what was earned and waived, what needs a person, and one day's traffic.

import { linkToPage, linkWith, query, usePin } from "../core/address.js";
import { nameAds, useAnswer, useAnswerWithAds, useReading } from "../core/api.js";
import { chart, figure, figures, ranking, SERIES_COLOURS, swatch } from "../core/chart.js";
import { filter, switcher } from "../core/controls.js";
import {
  counted,
  dateTime,
  dayOf,
  hourName,
  micros,
  minuteOfDay,
  money,
  now,
  number,
  percent,
  sum,
  today,
} from "../core/format.js";
import { download, listing } from "../core/listing.js";
import { box, card, gone, noClicks, panel } from "../core/panel.js";
import { adLabel, caution, current, empty, finality, html, id, link, muted, note } from "../core/widgets.js";
import { NearLimit, RecentBans } from "./bans.js";
import { atLeast, isWhole, lagOf, Status } from "./health.js";
import { KeywordsOfDay } from "./sessions.js";

const { useContext, useRef } = preactHooks;

const MINUTE_MS = 60_000;
const QUARTER_MS = 15 * MINUTE_MS;
const HOUR_MS = 60 * MINUTE_MS;

export function OverviewPage({ choices, app }) {
  const { day, ad, end, by, area } = choices;
  const month = (day ?? today()).slice(0, 7);
  const bill = useAnswer("bill", { month, by: "advertiser", largest: 3 });
  return html`
    <div class="column">${earnings(month, bill)}</div>
    <div class="column"><${NeedsYou} bill=${bill} month=${month} /></div>
    <div class="column">
      <${DayChart} ...${{ day, ad, end }} />
      <${Trend} ...${{ day, ad, end }} />
      <${TopAds} ...${{ day, by, area }} />
    </div>
    <div class="column">
      <${RecentBans} />
      <${NearLimit} size=${5} day=${day} />
      ${app.jobs.includes("searches") && html`<${KeywordsOfDay} day=${day} />`}
    </div>
    <${Ledger} />`;
}

// Money, and what needs a person.

function earnings(month, reading) {
  const toBill = (content, choices = {}) => link(`#${query({ page: "bill", month, ...choices })}`, content);
  const largest = (row, at) => [
    at > 0 && " · ",
    toBill(id(row.advertiser), { advertiser: row.advertiser }),
    ` ${money(row.net)}`,
  ];
  return panel({
    title: "The month",
    hint: ["What the clicks of ", month, " come to. ", toBill("Open the bill")],
    classes: "earnings",
    reading,
    draw: ({ total, final, bill: lines }) => [
      figures(
        figure(
          "Earned",
          money(total.net),
          [`${counted(total.valid, "valid click")} `, finality(final)],
          "good",
        ),
        figure(
          "Waived",
          money(total.waived),
          `${counted(total.invalid, "invalid click")}, ${percent(total.invalid, total.gross)}`,
        ),
        micros(total.adjusted) !== 0n &&
          figure("Adjusted", money(total.adjusted), "after the closing, and part of Earned"),
      ),
      lines.length > 0 && note("Most from ", lines.map(largest)),
    ],
  });
}

function NeedsYou({ bill, month }) {
  const { outages, warnings } = useContext(Status);
  const latest = useAnswer("suspects/latest", {}, { everyMs: 10_000 });
  const { total, late, rejected, undated } = bill.answer ?? {};
  const suspects = latest.answer?.suspects ?? [];
  const items = [
    ["bad", outages.length, "outage", "", "#page=health"],
    ["bad", suspects.length, "suspect", " among the valid clicks", "#page=suspects"],
    [
      "warn",
      total?.unpriced,
      "valid click",
      " with no price",
      `#${query({ page: "bill", month, by: "ad", "bill.sort": "-unpriced" })}`,
    ],
    ["warn", rejected + undated, "rejected record", " to mend", "#page=health&job=clicks"],
    ["warn", late, "click", " that came after the closing", "#page=health&job=clicks&reason=late"],
    ["warn", warnings.length, "warning", " from the workers", "#page=health"],
  ].filter(([, count]) => count > 0);
  const lines = items.map(
    ([tone, count, noun, rest, href]) =>
      html`<li class=${tone}>${link(href, counted(count, noun) + rest)}</li>`,
  );
  const unknown = [
    (!bill.answer || bill.error || bill.isStale) && "prices and rejects",
    (!latest.answer?.checked_ms || latest.error) && total?.valid !== 0 && "suspects",
  ].filter(Boolean);
  return card(
    { title: "Needs you" },
    html`<ul class="needs">${lines}</ul>`,
    !items.length && !unknown.length && empty("Nothing needs you now."),
    unknown.length > 0 && note(`Not yet checked: ${unknown.join("; ")}.`),
  );
}

// The ledger.

const RATE_OVER_MS = 30_000;

/** Clicks read per second lately, or null until there are two readings. */
function useRate(read) {
  const readings = useRef(/** @type {any[]} */ ([]));
  const timeMs = performance.now();
  if (read == null) return null;
  const kept = readings.current.filter((each) => timeMs - each.timeMs < RATE_OVER_MS && each.read <= read);
  readings.current = [...kept, { timeMs, read }];
  const seconds = (timeMs - readings.current[0].timeMs) / 1000;
  return seconds > 1 ? Math.round((read - readings.current[0].read) / seconds) : null;
}

function Ledger() {
  const { status } = useContext(Status);
  const reading = useAnswer("ledger", {});
  const rate = useRate(reading.answer?.ledger.read);
  const whole = status && isWhole(status);
  const lag = atLeast(lagOf(status?.workers ?? []), whole);
  return panel({
    title: "Ledger",
    hint: "Of every day: read = valid + invalid + rejected + skipped + duplicate + removed + in flight",
    reading,
    draw({ ledger, impressions, conversions }) {
      const share = (label, value, tone, page, words) =>
        figure(
          label,
          number(value),
          [percent(value, ledger.read), " · ", link(linkToPage(page), words)],
          value ? tone : "plain",
        );
      const other = (label, { read, counted: count, rejected, skipped, removed, in_flight: inFlight }) =>
        note(
          `${label}: ${number(read)} read = ${number(count)} counted + ${number(rejected)} rejected`,
          ` + ${number(skipped)} skipped + ${number(removed)} removed + ${number(inFlight)} in flight`,
        );
      return [
        figures(
          figure("Read", number(ledger.read), rate === null ? "from Kafka" : `${number(rate)} a second`),
          share("Valid", ledger.valid, "good", "counts", "counts"),
          share("Invalid", ledger.invalid, "bad", "rules", "rules"),
          share("Rejected", ledger.rejected, "warn", "health", "reasons"),
          figure("Skipped", number(ledger.skipped), "not clicks"),
          figure("Duplicate", number(ledger.duplicate), "sent again"),
          figure("Removed", number(ledger.removed), "by clearing a day"),
          figure("In flight", number(ledger.in_flight), "not yet counted"),
          figure("Lag", lag, whole ? "records to read" : "a worker is not running"),
        ),
        impressions && other("Impressions", impressions),
        conversions && other("Conversions", conversions),
      ];
    },
  });
}

// The day by hour.

function DayChart({ day, ad, end }) {
  const question = day ? { day, ad, by: "hour", sort: "hour", brief: true } : null;
  return panel({
    title: "The day",
    hint: "Clicks by hour. Open an hour to see its minutes in the trend.",
    reading: useAnswer("counts", question),
    idle: noClicks({}, {}),
    draw(answer, asked) {
      if (!answer.days.length) return noClicks(answer, asked);
      const { valid, invalid } = answer.totals;
      const legend = note(
        [asked.day, " ", finality(answer.final), asked.ad && [" Ad ", id(asked.ad)], " "],
        [swatch("accent"), ` ${number(valid)} valid `],
        invalid !== null && [swatch("bad"), ` ${number(invalid)} invalid`],
      );
      return [
        box("line", legend, download("counts", "counts", question ?? asked)),
        hourColumns(asked.day, answer.counts, end),
        answer.notes?.map((text) => note(text)),
      ];
    },
  });
}

function hourColumns(day, rows, end) {
  const byStart = new Map(rows.map((row) => [Date.parse(row.hour), row]));
  const most = Math.max(1, ...rows.map((row) => row.gross ?? row.valid));
  const part = (tone, value) =>
    value > 0 && html`<span class=${tone} style=${{ height: `${(100 * value) / most}%` }} />`;
  function column({ startMs, endMs }) {
    const { valid = 0, invalid = 0 } = byStart.get(startMs) ?? {};
    const others = invalid === null ? "" : `, ${number(invalid)} invalid`;
    const label = `${hourName(startMs)}: ${number(valid)} valid${others}`;
    const content = html`
      <span class="parts">${part("bad", invalid)}${part("plain", valid)}</span>
      <span class="tick">${minuteOfDay(startMs).slice(0, 2)}</span>`;
    if (startMs > now() && !byStart.has(startMs)) return html`<span>${content}</span>`;
    const attributes = { title: label, "aria-label": label, ...current(end === String(endMs)) };
    return link(linkWith({ day, end: endMs }), content, attributes);
  }
  return box("day", muted(number(most)), box("hours", hoursOf(day).map(column)));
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
    if (isNew) hours.push({ startMs: ms, endMs: ms });
    hours[hours.length - 1].endMs = ms + QUARTER_MS - MINUTE_MS;
  }
  return hours;
}

// The trend.

const LIVE = "now";

function Trend({ day, ad, end }) {
  async function load({ get }) {
    // Today is decided at each request, so that at midnight the chart stays on the day that the page names.
    const hour = end ? { end: end === LIVE ? null : end } : { day: day === today() ? null : day };
    const { trend, expired } = await get("trend", { ...hour, ad, busiest: SERIES_COLOURS });
    // An object's keys of digits lose their order, so the ads are ranked again.
    const rows = Object.entries(trend.ads).map(([each, values]) => ({
      ad: each,
      values,
      clicks: sum(values),
    }));
    await nameAds(get, rows, { from: dayOf(trend.end_ms - 59 * MINUTE_MS), to: dayOf(trend.end_ms) });
    const isLive = Math.abs(now() - trend.end_ms - MINUTE_MS / 2) < MINUTE_MS;
    return { rows: rows.sort((a, b) => b.clicks - a.clicks), endMs: trend.end_ms, isLive, expired };
  }
  const reading = useReading({ day: end ? null : day, ad, end }, load);
  const shown = reading.answer;
  const colours = useColours(shown?.rows.map((row) => row.ad) ?? []);
  usePin("end", shown?.endMs);
  // A past day opens on its last hour with clicks, which another ad would move.
  const sameHour = shown && !shown.isLive ? { day, end: end ?? shown.endMs } : {};
  const asHour = { type: "datetime-local", min: "2000-01-01T00:00", value: asInput(end) };
  return panel({
    title: "Trend",
    hint: `Valid clicks per minute, of the ${SERIES_COLOURS} busiest ads or of one`,
    controls: [
      filter("ad", { placeholder: "The busiest", also: sameHour }),
      filter("end", { ...asHour, also: (text) => (text ? { day: text.slice(0, 10) } : {}) }),
    ],
    reading,
    draw({ rows, endMs, isLive, expired }, asked) {
      const head = hourPicker(endMs, isLive && (asked.end ?? LIVE) === LIVE);
      if (!rows.length)
        return [
          head,
          gone(expired) || empty("No valid clicks in this hour", asked.ad && [" on ad ", id(asked.ad)], "."),
        ];
      const xs = Array.from({ length: 60 }, (_, at) => (endMs - (59 - at) * MINUTE_MS) / 1000);
      const series = rows.map((row) => ({ ...row, label: adLabel(row, "Ad "), colour: colours.get(row.ad) }));
      const chip = (each, content) => link(linkWith({ ad: each, ...sameHour }), content, { class: "chip" });
      const chips = series.map((row) =>
        chip(row.ad, [swatch(row.colour), adLabel(row, "Ad "), html`<b>${number(row.clicks)}</b>`]),
      );
      return [
        head,
        chart({ label: "Valid clicks per minute", height: 280, xs, series, unfinished: isLive }),
        box("chips", chips, asked.ad && chip(null, "Show the busiest ads")),
        gone(expired),
      ];
    },
  });
}

/** An ad keeps its colour for as long as it is on the chart. */
function useColours(ads) {
  const colours = useRef(new Map());
  const taken = ads.map((ad) => colours.current.get(ad));
  const all = Array.from({ length: SERIES_COLOURS }, (_, at) => `series-${at}`);
  const free = all.filter((name) => !taken.includes(name));
  colours.current = new Map(ads.map((ad, at) => [ad, taken[at] ?? free.shift()]));
  return colours.current;
}

/** The arrows choose an hour by its epoch time, since a local one can occur twice. The page's day follows. */
function hourPicker(endMs, isLive) {
  const to = (end) => linkWith({ end, day: end === LIVE ? null : dayOf(end) });
  const step = (sign, label, end) =>
    link(to(end), sign, { class: "button", "aria-label": label, title: label });
  const startMs = endMs - 59 * MINUTE_MS;
  const span = `${dayOf(startMs)} ${hourName(startMs)} to ${hourName(endMs)}`;
  return box(
    "hour",
    step("‹", "The hour before", endMs - HOUR_MS),
    !isLive && step("›", "The hour after", endMs + HOUR_MS + MINUTE_MS < now() ? endMs + HOUR_MS : LIVE),
    muted(isLive ? `The last hour: ${span}` : span),
    !isLive && link(to(LIVE), "Go live"),
  );
}

function asInput(end = LIVE) {
  if (end === LIVE) return "";
  return /^\d{12,13}$/.test(end) ? dateTime(Number(end)).slice(0, 16).replace(" ", "T") : end;
}

// The top ads. An area opens to its provinces, and a province to its counts.

const MOST_RANKINGS = 1000;
const RANKINGS = { name: "top", noun: "ranking", sort: "-most", size: 24 };

function TopAds({ day, by, area }) {
  const question = day ? { day, by, area, limit: MOST_RANKINGS } : null;
  return panel({
    title: "Top ads",
    hint: "By valid clicks",
    controls: switcher("by", { area: "By area", province: "By province" }, { area: null }),
    reading: useAnswerWithAds("top-ads", question, (answer) => answer.top.flatMap((row) => row.ads)),
    idle: noClicks({}, {}),
    draw(answer, asked) {
      if (!answer.days.length) return noClicks(answer, asked);
      const everywhere = link(linkWith({ area: null }), "show all areas");
      return [
        note(
          asked.day,
          " ",
          finality(answer.days[0].final),
          asked.area && [" Only ", id(asked.area), " · ", everywhere],
        ),
        answer.next &&
          caution(`Only the first ${number(MOST_RANKINGS)} by name are here. The download has all.`),
        listing(RANKINGS, {
          rows: answer.top.map((row) => ({ ...row, most: row.ads[0].clicks })),
          show: (rows) => box("tiles", rows.map(tile)),
          download: download("top-ads", "top.ads", question ?? asked),
          none: "No valid clicks here on this day.",
        }),
      ];
    },
  });
}

function tile({ area, province, ads }) {
  const href = province
    ? linkToPage("counts", { province, by: "detail" })
    : linkWith({ by: "province", area });
  const onClick = () => document.querySelector("[aria-label=Trend]")?.scrollIntoView({ block: "center" });
  const rows = ads.map((row) => [
    link(linkWith({ ad: row.ad }), adLabel(row, "Ad "), { onClick }),
    row.clicks,
  ]);
  const within = province && province !== area && muted(id(area));
  const title = html`<h3>${link(href, id(province ?? area))}${within}</h3>`;
  return box("tile", title, ranking(rows));
}
