// What a changed rules file would mark on the open days, beside what is marked now.

import { el } from "../core/dom.js";
import { number, signed, sum } from "../core/format.js";
import { badge, caution, empty, figure, figures, id, nameDays, note, table } from "../core/widgets.js";
import { mode } from "./rules.js";

export function trialOutcome({ rules, rules_now: now, days, warnings, note: lost }) {
  const advice = [warnings.map((text) => caution(text)), lost && note(lost)];
  if (!days.length) return [empty("The file is sound. No open day has clicks to try it on."), advice];
  const figureOf = (label, name) => {
    const [before, after] = [name, `${name}_after`].map((key) => sum(days.map((day) => day[key])));
    return figure(label, signed(after - before), `${number(before)} → ${number(after)}`);
  };
  const names = new Set([...rules, ...now].map((row) => row.rule));
  const find = (rows, name) => rows.find((row) => row.rule === name);
  const rows = [...names].map((rule) => ({ rule, before: find(now, rule), after: find(rules, rule) }));
  return [
    note(`A trial on ${nameDays(days.map(({ day }) => day))}. Nothing was changed.`),
    figures(figureOf("Valid clicks", "valid"), figureOf("Invalid clicks", "invalid")),
    table(COLUMNS, rows),
    advice,
  ];
}

const change = (name) => (row) => {
  const [before, after] = [row.before?.[name] ?? 0, row.after?.[name] ?? 0];
  return before === after ? after : [el("span.quiet", `${number(before)} → `), el("b", number(after))];
};

const COLUMNS = [
  ["Rule", (row) => id(row.rule)],
  ["Would be", ({ after }) => (after ? mode(after.mode) : badge("removed", "warn"))],
  ["Marked#", change("marked")],
  ["Invalid#", change("invalid")],
];
