// Who is banned, and who is close to it. Each user opens to their evidence.

import { get } from "../core/api.js";
import { el } from "../core/dom.js";
import { banDay, counted, number } from "../core/format.js";
import { choose, linkToPage } from "../core/link.js";
import { Panel } from "../core/panel.js";
import { bar, empty, id, note, pager, switcher, table, time, userLink } from "../core/widgets.js";

const RECENT_ROWS = 5;
const PAGE_ROWS = 50;
const ORDERS = [
  ["newest", "Newest first"],
  ["user", "By user"],
];

const USER = ["User", (row) => userLink(row.user)];
const CAUSE = ["Cause", (row) => (row.cause === "offence" ? ["Clicks on ad ", id(row.ad)] : "A ban command")];
const WHEN = ["Banned at#", (row) => time(row.changed_ms)];

export const recentBans = () =>
  new Panel({
    title: "Recent bans",
    hint: "Open a user to see why, or to unban",
    load: () => get("blacklist", { order: "newest", limit: RECENT_ROWS }),
    draw({ blacklist: rows, total }) {
      if (!rows.length) return empty("Nobody is banned.");
      const all = el("a", { href: linkToPage("blacklist") }, `${counted(total, "user")} on the blacklist`);
      return [table([USER, CAUSE, WHEN], rows), note(all)];
    },
  });

export const blacklist = () =>
  new Panel({
    title: "Blacklist",
    hint: "A ban makes every click from its first day on invalid",
    ask: ({ order = ORDERS[0][0], cursor }) => ({ order, cursor }),
    load: (question) => get("blacklist", { ...question, limit: PAGE_ROWS }),
    controls: (choices) => [lookUp(), switcher("order", ORDERS, choices, { cursor: null })],
    draw(answer, choices) {
      const from = ["From", (row) => el("time", banDay(row.day))];
      const nobody = empty(choices.cursor ? "No more users." : "Nobody is banned.");
      return [
        answer.total > 0 && note(counted(answer.total, "user")),
        answer.blacklist.length ? table([USER, CAUSE, from, WHEN], answer.blacklist) : nobody,
        pager(answer, choices),
      ];
    },
  });

export const nearLimit = (limit) =>
  new Panel({
    title: "Near the limit",
    hint: "Past half of it on one ad, and not banned",
    ask: ({ day }) => ({ day }),
    load: ({ day }) => get("near-limit", { day, limit }),
    draw({ near_limit: rows, threshold, more, note: detailGone }, { day }) {
      if (day && detailGone) return empty(detailGone);
      const when = day ? "this day" : "an open day";
      if (!rows.length) return empty(`Nobody is near the limit of ${number(threshold)} on ${when}.`);
      const columns = [
        USER,
        ["Ad", (row) => id(row.ad)],
        ["", (row) => bar(row.clicks, threshold, "warn")],
        ["Clicks#", (row) => [number(row.clicks), el("span.muted", ` / ${number(threshold)}`)]],
      ];
      return [table(columns, rows), more > 0 && note(`${counted(more, "more row")} not shown.`)];
    },
  });

function lookUp() {
  const input = el("input", { ariaLabel: "Any user's id", placeholder: "Any user's id", required: true });
  const onsubmit = (event) => {
    event.preventDefault();
    choose({ user: input.value.trim() });
  };
  return el("form.controls", { onsubmit }, input, el("button", "Look up"));
}
