// What each rule marks through one day, and whom it marks most.

import { get, NO_TIMEOUT } from "../core/api.js";
import { Chart, SERIES_COLOURS, swatch } from "../core/chart.js";
import { clicksLink } from "../core/click-links.js";
import { el } from "../core/dom.js";
import { Download } from "../core/download.js";
import { counted, now, number, percent, sum } from "../core/format.js";
import { linkWith } from "../core/link.js";
import { Listing } from "../core/listing.js";
import { Panel } from "../core/panel.js";
import { Snapshot } from "../core/snapshot.js";
import { badge, bar, caution, empty, finality, gone, id, note, section, userLink } from "../core/widgets.js";

const QUARTER_MS = 15 * 60_000;
const MOST_VALUES = 1000;
const FIELDS = { user: ["User", "user"], ip: ["IP", "IP"], publisher: ["Publisher", "publisher"] };

export const mode = (name) => (name === "shadow" ? badge("shadow") : badge("enforced", "good"));

export function ruleActivity() {
  const chart = new Chart({ label: "Marked clicks per quarter of an hour", height: 220 });
  const listing = new Listing({ name: "rules", noun: "rule", sort: "position", size: 100 });
  return new Panel({
    title: "Rules",
    hint: "Marked clicks per quarter of an hour. A rule in shadow is counted, and makes no click invalid.",
    ask: ({ day }) => ({ day }),
    async load(question) {
      const [answer, timeline] = await Promise.all([
        get("rules", question),
        question.day && get("rules/timeline", question),
      ]);
      return { ...answer, timeline };
    },
    draw(answer, choices, question) {
      const [totals] = answer.days;
      const drawn = totals && answer.timeline ? plot(chart, answer.timeline, choices.rule) : new Map();
      const rows = answer.rules.map((row, position) => ({ ...row, position }));
      const footer = { Rule: "In all", Invalid: sum(rows.map((row) => row.invalid)) };
      const columns = columnsOf(rows, totals, drawn, choices);
      const isCut = !drawn.has(choices.rule) || drawn.size > 1;
      const undrawn = isCut && rows.some((row) => row.marked && !drawn.has(row.rule));
      return [
        state(answer, question.day),
        !answer.judged &&
          !totals?.final &&
          caution("The open days are being judged again, so these figures are partial."),
        drawn.size > 0 && chart.element,
        undrawn &&
          note(`The chart has the ${SERIES_COLOURS} rules that mark most. Choose another to see it.`),
        answer.timeline?.note && note(answer.timeline.note),
        answer.expired.length
          ? gone(answer.expired)
          : listing.draw({ columns, rows, footer, download: { path: "rules", list: "rules", question } }),
      ];
    },
  });
}

function state({ days: [totals], version }, day) {
  const judgedBy = totals?.rules_version ?? version;
  return note(
    totals
      ? [totals.day, " ", finality(totals.final), ` ${counted(totals.gross, "click")}. `]
      : day && `No clicks on ${day}. `,
    judgedBy ? `Version ${judgedBy} of the rules.` : "No rules, only the blacklist.",
    judgedBy !== version && ` Version ${version} is in force for the open days.`,
  );
}

/** Gives the colour of each rule that it draws: the chosen one, or those that mark most. */
function plot(chart, { rules, quarters }, chosenRule) {
  const busiest = rules.toSorted((a, b) => sum(b.marked) - sum(a.marked)).slice(0, SERIES_COLOURS);
  const only = rules.filter(({ rule }) => rule === chosenRule);
  const shown = only.length ? only : rules.filter((row) => busiest.includes(row) && sum(row.marked));
  const length = quarters.findLastIndex((ms, at) => ms <= now() || shown.some((row) => row.marked[at])) + 1;
  const series = shown.map(({ rule, mode: name, marked }) => ({
    rule,
    label: name === "shadow" ? `${rule} (shadow)` : rule,
    colour: `series-${(rules.length > SERIES_COLOURS ? shown : rules).findIndex((row) => row.rule === rule)}`,
    values: marked.slice(0, length),
  }));
  const xs = quarters.slice(0, length).map((ms) => ms / 1000);
  if (!series.length || !length) return new Map();
  chart.set(xs, series, now() < quarters[length - 1] + QUARTER_MS);
  return new Map(series.map(({ rule, colour }) => [rule, colour]));
}

function columnsOf(rows, { day, gross } = {}, colours, choices) {
  const most = Math.max(...rows.map((row) => row.marked));
  const name = ({ rule }) => {
    const isChosen = rule === choices.rule;
    const link = { href: linkWith({ rule: isChosen ? null : rule }), ariaCurrent: isChosen ? "true" : null };
    return el("a.rule", link, swatch(colours.get(rule) ?? "line"), id(rule));
  };
  return [
    ["Rule", name, "position"],
    ["Mode", (row) => mode(row.mode), "mode"],
    ["", (row) => bar(row.marked, most, row.mode === "shadow" ? "plain" : "bad", percent(row.marked, gross))],
    ["Marked#", (row) => clicksLink(row.marked, { day, rule: row.rule }), "marked"],
    ["Invalid#", (row) => clicksLink(row.invalid, { day, reason: row.rule }), "invalid"],
  ];
}

export function ruleTop() {
  const listing = ([field, [, noun]]) => [
    field,
    new Listing({ name: `top-${field}`, noun, sort: "-marked", size: 10 }),
  ];
  const listings = Object.fromEntries(Object.entries(FIELDS).map(listing));
  const download = new Download();
  return new Snapshot({
    title: "Marked most",
    hint: "The users, IPs and publishers with most clicks that one rule marks. A click may lack the last two.",
    ask: ({ day, rule }) => (day && rule ? { day, rule } : null),
    idle: empty("Choose a rule above."),
    read: (question) => get("rules/top", { ...question, limit: MOST_VALUES }, NO_TIMEOUT),
    draw: ({ top, note: lost }, _, question) => [
      el(
        ".line",
        note("Rule ", el("b", id(question.rule)), ` on ${question.day}`),
        top.length > 0 && download.of({ path: "rules/top", list: "top.values", question }),
      ),
      lost && caution(lost),
      el(".thirds", ...top.map((part) => ranking(part, listings[part.field], question))),
    ],
  });
}

function ranking({ field, values, total, marked }, listing, question) {
  const [title] = FIELDS[field];
  const columns = [
    [title, ({ value }) => (field === "user" ? userLink(value) : id(value)), "value"],
    ["Marked#", (row) => clicksLink(row.marked, { ...question, [field]: row.value }), "marked"],
  ];
  return section(
    `${title}s`,
    total > values.length &&
      note(`Only the ${number(values.length)} with most of ${number(total)} are here.`),
    listing.draw({ columns, rows: values, footer: { [title]: "In all", Marked: marked } }),
  );
}
