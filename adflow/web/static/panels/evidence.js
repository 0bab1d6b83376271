// Why one user is banned or not: the rule, the clicks per minute, what was taken back, and the history.

import { adName } from "../core/ad-names.js";
import { get, segment, userPath } from "../core/api.js";
import { Chart } from "../core/chart.js";
import { clicksLink, linkToClicks } from "../core/click-links.js";
import { el } from "../core/dom.js";
import { counted, duration, number, today } from "../core/format.js";
import { linkWith } from "../core/link.js";
import { Listing } from "../core/listing.js";
import { Panel } from "../core/panel.js";
import { figure, figures, finality, id, note, section, time } from "../core/widgets.js";

// Quiet minutes on both sides, so that a burst looks like one.
const MARGIN_MINUTES = 7;
const EARLIEST_DAY = "2000-01-01";

export function evidence(user, onBanState) {
  const chart = new Chart({ label: "Clicks per minute", height: 150, bars: true });
  const [broken, byAd, past] = [
    new Listing({ name: "user.rules", noun: "offence", sort: "day", size: 10 }),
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
        why.reasons.length > 0 && reasons(why),
        why.offences.length > 0 && offences(why, Number(choices.offence), chart),
        why.rule_offences.length > 0 && ruleOffences(why, broken, download("rule_offences")),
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

function reasons({ user, reasons: rows, clicks, more_clicks: more }) {
  const from = more ? EARLIEST_DAY : clicks.map(({ day }) => day).sort()[0];
  const part = ({ reason, clicks: count }) => [
    " ",
    id(reason),
    " ",
    clicksLink(count, { user, reason, from }),
  ];
  return note(
    "Invalid by reason:",
    rows.map((row, at) => [at > 0 && ",", part(row)]),
  );
}

function offences(why, index, chart) {
  const shown = why.offences[index] ?? why.offences[0];
  const name = ({ day, ad, forgiven }) => [
    adName(ad, { day }, "Ad "),
    ` on ${day}`,
    forgiven && " (forgiven)",
  ];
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

function ruleOffences({ user, rule_offences: rows, more_rule_offences: more }, listing, download) {
  const limit = ({ over, distinct, per_ms: perMs }) =>
    `Over ${number(over)} ${distinct ? `values of ${distinct}` : "clicks"} in ${windowOf(perMs)}`;
  const rule = ({ day, rule: name, forgiven }) => [
    el("a", { href: linkToClicks({ user, day, rule: name }) }, id(name)),
    forgiven && " (forgiven)",
  ];
  const columns = [
    ["Day", (row) => el("time", row.day), "day"],
    ["Rule", rule, "rule"],
    ["Limit", limit],
    ["First window", (row) => row.per_ms > 0 && time(row.window_ms)],
  ];
  return section(
    "Offences against rules",
    listing.draw({ columns, rows, download }),
    more > 0 && note(`${counted(more, "more offence")} not shown.`),
  );
}

const windowOf = (ms) => (!ms ? "a day" : ms % 1000 ? `${number(ms)} ms` : duration(ms / 1000));

function clicksByAd({ user, clicks, more_clicks: more }, listing, download) {
  const columns = [
    ["Day", (row) => [el("time", row.day), " ", row.final && finality(true)], "day"],
    ["Ad", (row) => adName(row.ad, row), "ad"],
    ["Clicks#", ({ gross, day, ad }) => clicksLink(gross, { user, day, ad }), "gross"],
    ["Valid#", (row) => row.valid, "valid"],
    ["Taken back#", ({ invalid, day, ad }) => clicksLink(invalid, { user, day, ad, invalid }), "invalid"],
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
