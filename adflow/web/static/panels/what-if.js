// What another threshold would do to the open days. It is asked once, since it may read every open row.

import { get, NO_TIMEOUT } from "../core/api.js";
import { el } from "../core/dom.js";
import { banDay, counted, moment, number, signed, sum } from "../core/format.js";
import { choose, chosen } from "../core/link.js";
import { Panel } from "../core/panel.js";
import { badge, empty, figure, figures, id, note, section, table, userLink } from "../core/widgets.js";

const USERS_SHOWN = 100;
const RANKINGS_SHOWN = 100;
const CHANGES = {
  banned: ["banned", "bad"],
  freed: ["freed", "good"],
  earlier: ["banned earlier", "warn"],
  later: ["banned later", "warn"],
};

export function whatIf() {
  const panel = new Panel({
    title: "What-if",
    hint: "Try another limit of clicks by one user on one ad in one day. Nothing is changed.",
    ask: ({ threshold }) => ({ threshold }),
    load: ({ threshold }) =>
      threshold
        ? get("what-if", { threshold, limit: USERS_SHOWN }, NO_TIMEOUT)
        : get("near-limit", { limit: 1 }),
    isLast: () => true,
    controls({ threshold = "" }) {
      const input = el("input", { type: "number", min: 0, required: true, value: threshold });
      const onsubmit = (event) => {
        event.preventDefault();
        if (input.value === chosen().threshold) panel.poll.now();
        else choose({ threshold: input.value });
      };
      return [
        el(
          "form.controls",
          { onsubmit },
          el("label.field", "Threshold", input),
          el("button.primary", "Try it"),
        ),
      ];
    },
    draw: (answer) =>
      answer.what_if
        ? outcome(answer.what_if, answer.as_of)
        : empty(
            `The limit is now ${number(answer.threshold)}. Enter another to see who would be banned or freed.`,
          ),
  });
  return panel;
}

function outcome({ threshold, current_threshold: current, changes, users, days, top, note: gone }, asOf) {
  if (!days.length) return empty(gone ?? "No open day has clicks, so no threshold would change anything.");
  const [before, after] = ["valid", "valid_after"].map((name) => sum(days.map((day) => day[name])));
  const changed = sum(Object.values(changes));
  return [
    figures(
      figure("Threshold", number(threshold), `now ${number(current)}`),
      figure(
        "Newly banned",
        number(changes.banned),
        `and ${number(changes.earlier)} from an earlier day`,
        changes.banned ? "bad" : "plain",
      ),
      figure(
        "Freed",
        number(changes.freed),
        `and ${number(changes.later)} from a later day`,
        changes.freed ? "good" : "plain",
      ),
      figure("Valid clicks", signed(after - before), `${number(before)} → ${number(after)}`),
    ),
    note(
      `Over ${counted(days.length, "open day")}`,
      asOf && `, as of ${moment(asOf)}`,
      ". To apply it, restart the workers with ",
      el("code", `ADFLOW_BAN_THRESHOLD=${threshold}`),
      ".",
    ),
    gone && note(gone),
    changed ? el(".halves", userChanges(users, changed), moves(top)) : empty("No ban would change on the open days."),
  ];
}

function userChanges(users, total) {
  const columns = [
    ["User", (row) => userLink(row.user)],
    ["Would be", (row) => badge(...CHANGES[row.change])],
    ["From", (row) => row.day_after && el("time", banDay(row.day_after))],
    ["Most on an ad#", (row) => row.clicks],
    ["Valid clicks#", (row) => signed(row.valid_change)],
  ];
  return section(
    "Users",
    table(columns, users),
    total > users.length && note(`The first ${users.length} of ${number(total)}.`),
  );
}

function moves(top) {
  const ads = (ranked) =>
    el(
      "ol.plain-list",
      ranked.map(({ ad, clicks }) => el("li", "Ad ", id(ad), el("span.muted", ` ${number(clicks)}`))),
    );
  const columns = [
    [
      "Area or province",
      (row) => [
        id(row.place),
        " ",
        row.reordered && badge("new order", "warn"),
        note(`${row.by}, ${row.day}`),
      ],
    ],
    ["Now", (row) => ads(row.ads)],
    ["Would be", (row) => ads(row.ads_after)],
  ];
  const rows = top.toSorted((a, b) => b.reordered - a.reordered).slice(0, RANKINGS_SHOWN);
  return section(
    "Top ads",
    rows.length ? table(columns, rows) : note("No ranking would change."),
    top.length > rows.length && note(`The first ${rows.length} of ${number(top.length)}.`),
  );
}
