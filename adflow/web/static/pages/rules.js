// What each rule marks through one day and whom it marks most, and the trial of a changed rules file.

import { linkToPage, linkWith } from "../core/address.js";
import { DEAR, ONCE, useAnswer, useReading } from "../core/api.js";
import { bar, chart, figure, figures, SERIES_COLOURS, swatch } from "../core/chart.js";
import { LABELS } from "../core/controls.js";
import { Editor, Versions } from "../core/editor.js";
import { counted, nameDays, now, number, percent, signed, sum } from "../core/format.js";
import { download, listing, pageOf, table } from "../core/listing.js";
import { box, gone, noClicks, panel, readingOf, section } from "../core/panel.js";
import {
  badge,
  caution,
  clicksLink,
  current,
  empty,
  finality,
  html,
  id,
  link,
  note,
  userLink,
} from "../core/widgets.js";
import { fewClicks, invalidShare } from "./counts.js";

const { useEffect } = preactHooks;

const QUARTER_MS = 15 * 60_000;
const MOST_VALUES = 1000;
const CHANGES = { added: "Added", changed: "Changed", removed: "Removed" };

/** @type {import("../core/editor.js").FileKind} */
const RULES_FILE = {
  path: "rules",
  noun: "rules",
  hint: "Try shows what the file would do, and changes nothing. Apply judges every open day again.",
  hasLists: true,
  isSettled: (answer) => answer.judged,
  warn: (text) => !/^\s*[^#\s]/m.test(text) && "This file has no rules, so every rule will be removed.",
  describe: (row) =>
    Object.entries(CHANGES).map(
      ([key, verb]) => row[key].length > 0 && note(`${verb}: `, id(row[key].join(", "))),
    ),
  Trial,
};

export const RulesPage = ({ choices: { day, rule, version, add } }) => html`
  <div class="column"><${Activity} day=${day} rule=${rule} /><${MarkedMost} day=${day} rule=${rule} /></div>
  <div class="column"><${Publishers} day=${day} /><${Versions} kind=${RULES_FILE} /></div>
  <${Editor} kind=${RULES_FILE} version=${version} prepared=${add} />`;

const mode = (name) => (name === "shadow" ? badge("shadow") : badge("enforced", "good"));

function Activity({ day, rule }) {
  async function load({ get }) {
    const [answer, timeline] = await Promise.all([
      get("rules", { day }),
      day && get("rules/timeline", { day }),
    ]);
    return { ...answer, timeline };
  }
  return panel({
    title: "Rules",
    hint: "Marked clicks per quarter of an hour. A rule in shadow is counted, and makes no click invalid.",
    reading: useReading({ day }, load),
    draw(answer, asked) {
      const [totals] = answer.days;
      const lines = totals && answer.timeline ? linesOf(answer.timeline, rule) : null;
      const colours = new Map(lines?.series.map((each) => [each.rule, each.colour]));
      const rows = answer.rules.map((row, position) => ({ ...row, position }));
      const footer = { Rule: "In all", Invalid: sum(rows.map((row) => row.invalid)) };
      const isCut =
        colours.size === SERIES_COLOURS && rows.some((row) => row.marked && !colours.has(row.rule));
      const content = {
        columns: columnsOf(rows, totals ?? {}, colours, rule),
        rows,
        footer,
        download: download("rules", "rules", { day }),
      };
      return [
        state(answer, asked.day),
        !answer.judged &&
          !totals?.final &&
          caution("The open days are being judged again, so these figures are partial."),
        lines && chart({ label: "Marked clicks per quarter of an hour", height: 220, ...lines }),
        isCut && note(`The chart has the ${SERIES_COLOURS} rules that mark most. Choose another to see it.`),
        answer.timeline?.note && note(answer.timeline.note),
        gone(answer.expired) ||
          listing({ name: "rules", noun: "rule", sort: "position", size: 100 }, content),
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

/** The chart of the chosen rule, or of those that mark most. Null if there is nothing to draw. */
function linesOf({ rules, quarters }, chosenRule) {
  const busiest = rules.toSorted((a, b) => sum(b.marked) - sum(a.marked)).slice(0, SERIES_COLOURS);
  const only = rules.filter(({ rule }) => rule === chosenRule);
  const shown = only.length ? only : rules.filter((row) => busiest.includes(row) && sum(row.marked));
  const length = quarters.findLastIndex((ms, at) => ms <= now() || shown.some((row) => row.marked[at])) + 1;
  const series = shown.map((row) => ({
    rule: row.rule,
    label: row.mode === "shadow" ? `${row.rule} (shadow)` : row.rule,
    colour: `series-${(rules.length > SERIES_COLOURS ? shown : rules).indexOf(row)}`,
    values: row.marked.slice(0, length),
  }));
  const xs = quarters.slice(0, length).map((ms) => ms / 1000);
  return series.length && length
    ? { xs, series, unfinished: now() < quarters[length - 1] + QUARTER_MS }
    : null;
}

function columnsOf(rows, { day, gross }, colours, chosenRule) {
  const most = Math.max(...rows.map((row) => row.marked));
  const name = ({ rule }) => {
    const href = linkWith({ rule: rule === chosenRule ? null : rule });
    return link(href, [swatch(colours.get(rule) ?? "line"), id(rule)], {
      class: "rule",
      ...current(rule === chosenRule),
    });
  };
  return [
    ["Rule", name, "position"],
    ["Mode", (row) => mode(row.mode), "mode"],
    ["", (row) => bar(row.marked, most, row.mode === "shadow" ? "plain" : "bad", percent(row.marked, gross))],
    ["Marked#", (row) => clicksLink(row.marked, { day, rule: row.rule }), "marked"],
    ["Invalid#", (row) => clicksLink(row.invalid, { day, reason: row.rule }), "invalid"],
  ];
}

function MarkedMost({ day, rule }) {
  const question = day && rule ? { day, rule, limit: MOST_VALUES } : null;
  return panel({
    title: "Marked most",
    hint: "The users, IPs and publishers with most clicks that one rule marks. A click may lack the last two.",
    reading: useAnswer("rules/top", question, DEAR),
    idle: empty("Choose a rule above."),
    draw: ({ top, note: lost }, asked) => [
      box(
        "line",
        note("Rule ", id(asked.rule), ` on ${asked.day}`),
        top.length > 0 && download("rules/top", "top.values", question ?? asked),
      ),
      lost && caution(lost),
      box(
        "thirds",
        top.map((part) => markedValues(part, asked)),
      ),
    ],
  });
}

function markedValues({ field, values: rows, total, marked }, { day, rule }) {
  const title = LABELS[field];
  const columns = [
    [title, ({ value }) => (field === "user" ? userLink(value) : id(value)), "value"],
    ["Marked#", (row) => clicksLink(row.marked, { day, rule, [field]: row.value }), "marked"],
  ];
  const list = { name: `top-${field}`, noun: field === "ip" ? title : field, sort: "-marked", size: 10 };
  return section(
    `${title}s`,
    total > rows.length && note(`Only the ${number(rows.length)} with most of ${number(total)} are here.`),
    listing(list, { columns, rows, footer: { [title]: "In all", Marked: marked } }),
  );
}

const PUBLISHERS = {
  name: "publishers",
  noun: "publisher",
  sort: "-invalid_bound",
  size: 10,
  paging: "offset",
};

function Publishers({ day }) {
  const question = day ? { day, by: "publisher", brief: true, ...pageOf(PUBLISHERS) } : null;
  const reasons = ({ publisher }) =>
    link(linkToPage("counts", { day, publisher, by: "reason" }), id(publisher));
  const columns = [
    ["Publisher", reasons, "publisher"],
    ["Clicks#", ({ gross, publisher }) => clicksLink(gross, { day, publisher }), "gross"],
    ["Invalid#", ({ invalid, publisher }) => clicksLink(invalid, { day, publisher, invalid }), "invalid"],
    ["Share#", invalidShare, "invalid_bound"],
  ];
  return panel({
    title: "Publishers",
    hint: "By the invalid share that their clicks prove, at 95% confidence, so a few clicks rank low",
    reading: useAnswer("counts", question),
    idle: noClicks({}, {}),
    draw(answer, asked) {
      if (!answer.days.length) return noClicks(answer, asked);
      const { counts: rows, total, totals } = answer;
      const footer = {
        Publisher: "In all",
        Clicks: totals.gross,
        Invalid: totals.invalid,
        Share: invalidShare(totals),
      };
      const save = download("counts", "counts", question ?? asked);
      return [listing(PUBLISHERS, { columns, rows, total, footer, download: save }), fewClicks(rows)];
    },
  });
}

// What a changed file would mark on the open days, beside what is marked now.

function Trial({ request, turn, isOutdated, onError }) {
  const reading = useReading(turn, ({ post }) => post("what-if", request), ONCE);
  useEffect(() => void (reading.error && onError(reading.error.message)), [reading.error]);
  // An error in a text that has been edited since would only mislead.
  if (isOutdated && !reading.answer) return null;
  return html`
    ${isOutdated && caution("Stale: the file has changed since this trial.")}
    <div aria-live="polite" aria-busy=${reading.isBusy || undefined}>${readingOf(reading, trialOutcome)}</div>`;
}

function trialOutcome({ rules, rules_now: inForce, days, bans, banned, warnings, note: lost }) {
  const advice = [warnings.map((text) => caution(text)), lost && note(lost)];
  if (!days.length) return [empty("The file is sound. No open day has clicks to try it on."), advice];
  const figureOf = (label, name) => {
    const [before, after] = [name, `${name}_after`].map((key) => sum(days.map((day) => day[key])));
    return figure(label, signed(after - before), `${number(before)} → ${number(after)}`);
  };
  const names = new Set([...rules, ...inForce].map((row) => row.rule));
  const find = (rows, name) => rows.find((row) => row.rule === name);
  const row = (rule) => ({
    rule,
    before: find(inForce, rule),
    after: find(rules, rule),
    ...find(bans, rule),
  });
  return [
    note(`A trial on ${nameDays(days.map(({ day }) => day))}. Nothing was changed.`),
    figures(
      figureOf("Valid clicks", "valid"),
      figureOf("Invalid clicks", "invalid"),
      figure("Newly banned", number(banned), "users", banned ? "bad" : "plain"),
    ),
    table(TRIAL_COLUMNS, [...names].map(row)),
    advice,
  ];
}

const change = (name) => (row) => {
  const [before, after] = [row.before?.[name] ?? 0, row.after?.[name] ?? 0];
  return before === after
    ? after
    : html`<span class="quiet">${number(before)} → </span><b>${number(after)}</b>`;
};

const TRIAL_COLUMNS = [
  ["Rule", (row) => id(row.rule)],
  ["Would be", ({ after }) => (after ? mode(after.mode) : badge("removed", "warn"))],
  ["Marked#", change("marked")],
  ["Invalid#", change("invalid")],
  ["Users banned#", (row) => row.users],
];
