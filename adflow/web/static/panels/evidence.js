// Why one user is banned or not: the rule, the clicks per minute, what was taken back, and the history.

import { get, segment, userPath } from "../core/api.js";
import { Chart } from "../core/chart.js";
import { el } from "../core/dom.js";
import { counted, number, today } from "../core/format.js";
import { linkWith } from "../core/link.js";
import { Listing } from "../core/listing.js";
import { Panel } from "../core/panel.js";
import { figure, figures, finality, id, note, section, time } from "../core/widgets.js";

// Quiet minutes on both sides, so that a burst looks like one.
const MARGIN_MINUTES = 7;

export function evidence(user, onBanState) {
  const chart = new Chart({ label: "Clicks per minute", height: 150, bars: true });
  const [byAd, past] = [
    new Listing({ name: "user.ads", size: 20 }),
    new Listing({ name: "user.history", noun: "command", sort: "-time_ms", size: 10 }),
  ];
  const download = (list) => ({ path: userPath(user), list });
  return new Panel({
    title: "Evidence",
    async load() {
      const [why, { preview }] = await Promise.all([
        get(userPath(user)),
        get(`users/${segment(user)}/preview`),
      ]);
      // The day is part of what the buttons say.
      return { ...why, preview, today: today() };
    },
    draw(why, choices) {
      onBanState(why);
      const { gross, valid, invalid } = why.totals;
      return [
        verdict(why),
        !why.settled && note("This user's clicks are still being moved to match."),
        figures(
          figure("Clicks", number(gross), "on the days with detail"),
          figure("Valid", number(valid), "counted"),
          figure("Invalid", number(invalid), "refused or taken back", invalid ? "bad" : "plain"),
        ),
        why.offences.length > 0 && offences(why, Number(choices.offence), chart),
        why.clicks.length > 0 && clicksByAd(why, byAd, download("clicks")),
        why.note && note(why.note),
        why.history.length > 0 && history(why.history, past, download("history")),
      ];
    },
  });
}

function verdict(why) {
  const hasOffence = why.offences.length > 0 || why.rule_offences?.length > 0;
  const usual = el(why.banned ? "p.verdict.bad" : "p.verdict.good", why.rule);
  if (why.totals.gross || hasOffence) return usual;
  const when = why.detail_gone.length ? " on the days that still have detail" : "";
  const unseen = el(
    "p.verdict.warn",
    `This id was never seen${when}. Check its spelling, or search for a part.`,
  );
  return [unseen, why.history.length > 0 && usual];
}

function offences(why, index, chart) {
  const shown = why.offences[index] ?? why.offences[0];
  const name = ({ day, ad, forgiven }) => ["Ad ", id(ad), ` on ${day}`, forgiven && " (forgiven)"];
  const chip = (offence, at) =>
    el(
      "a.chip",
      { href: linkWith({ offence: at }), ariaCurrent: offence === shown ? "true" : null },
      el("span", name(offence)),
    );
  return section(
    "Clicks per minute",
    why.offences.length > 1 && el(".chips", why.offences.map(chip)),
    shown.minutes.length
      ? [
          note(
            name(shown),
            `: ${counted(shown.clicks, "click")}, against a limit of ${number(shown.threshold)}.`,
          ),
          perMinute(shown, chart),
        ]
      : note(name(shown), ": the detail of this day has expired."),
    why.more_offences > 0 && note(`${counted(why.more_offences, "more offence")} not shown.`),
  );
}

function perMinute({ minutes }, chart) {
  const clicks = new Map(minutes.map((minute) => [minute.time_ms / 1000, minute.clicks]));
  const first = minutes[0].time_ms / 1000 - MARGIN_MINUTES * 60;
  const length = (minutes.at(-1).time_ms - minutes[0].time_ms) / 60_000 + 1 + 2 * MARGIN_MINUTES;
  const xs = Array.from({ length }, (_, at) => first + at * 60);
  chart.set(xs, [{ label: "Clicks", colour: "bad", values: xs.map((x) => clicks.get(x) ?? 0) }]);
  return chart.element;
}

function clicksByAd({ clicks, more_clicks: more }, listing, download) {
  const columns = [
    ["Day", (row) => [el("time", row.day), " ", row.final && finality(true)], "day"],
    ["Ad", (row) => id(row.ad), "ad"],
    ["Clicks#", (row) => row.gross, "gross"],
    ["Valid#", (row) => row.valid, "valid"],
    ["Taken back#", (row) => row.invalid, "invalid"],
  ];
  return section(
    "By day and ad",
    listing.draw({ columns, rows: clicks, download }),
    more > 0 && note(`${counted(more, "smaller row")} not shown.`),
  );
}

function history(commands, listing, download) {
  const columns = [
    ["When", (row) => time(row.time_ms), "time_ms"],
    [
      "Command",
      (row) => [
        row.action,
        row.source === "mysql" && " from MySQL",
        row.ignored && " (no effect)",
        row.ended_allow && note("Ended an allow"),
        row.seen === false && note("The id was never seen on the open days"),
        !row.settled && note("Under way"),
      ],
    ],
    ["Taken back#", (row) => row.taken_back],
    ["Restored#", (row) => row.restored],
    [
      "Reason",
      (row) => [
        id(row.reason),
        row.final_days.length > 0 && note(`Already final: ${row.final_days.join(", ")}`),
        row.more_final_days > 0 && note(`And ${counted(row.more_final_days, "earlier day")}.`),
      ],
    ],
  ];
  return section("History", listing.draw({ columns, rows: commands.toReversed(), download }));
}
