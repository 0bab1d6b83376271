// Who is banned, and who is close to it. Each user opens to their evidence.

import { adName } from "../core/ad-names.js";
import { get } from "../core/api.js";
import { el } from "../core/dom.js";
import { banDay, counted, number } from "../core/format.js";
import { chosen, linkToPage } from "../core/link.js";
import { Listing } from "../core/listing.js";
import { Panel } from "../core/panel.js";
import { bar, empty, filter, id, note, table, time, userLink } from "../core/widgets.js";

const RECENT_ROWS = 5;

const USER = ["User", (row) => userLink(row.user), "user"];
const CAUSE = ["Cause", cause];
const FROM = ["From", (row) => el("time", banDay(row.day)), "day"];
const WHEN = ["Banned at#", (row) => time(row.changed_ms), "changed_ms"];

function cause(row) {
  if (row.rule) return ["The rule ", id(row.rule)];
  return row.cause === "offence" ? ["Clicks on ", adName(row.ad, { day: row.day }, "ad ")] : "A ban command";
}

export const recentBans = () =>
  new Panel({
    title: "Recent bans",
    hint: "Of any day. Open a user to see why, or to unban.",
    load: () => get("blacklist", { order: "newest", limit: RECENT_ROWS }),
    draw({ blacklist: rows, total }) {
      if (!rows.length) return empty("Nobody is banned.");
      const all = el("a", { href: linkToPage("blacklist") }, `${counted(total, "user")} on the blacklist`);
      return [table([USER, CAUSE, WHEN], rows), note(all)];
    },
  });

export function blacklist() {
  const listing = new Listing({ name: "bans", noun: "user", sort: "-changed_ms", paging: "offset" });
  return new Panel({
    title: "Blacklist",
    hint: "A ban makes every click from its first day on invalid",
    ask: () => listing.ask(),
    load: (question) => get("blacklist", question),
    draw: ({ blacklist: rows, total }, choices, question) =>
      listing.draw({
        columns: [USER, CAUSE, FROM, WHEN],
        rows,
        total,
        download: { path: "blacklist", list: "blacklist", question },
        none: "Nobody is banned.",
      }),
  });
}

/** With `ownDay` it has a field for the day, and shows every open day until that is filled. */
export function nearLimit({ size, ownDay = false }) {
  const listing = new Listing({ name: "near", sort: "-clicks", size, paging: "offset" });
  return new Panel({
    title: "Near the limit",
    hint: "Past half of it on one ad, and not banned",
    ask: ({ day }) => ({ day: ownDay ? chosen().day : day, ...listing.ask() }),
    load: (question) => get("near-limit", question),
    controls: () =>
      ownDay ? [filter("day", "Only this day", chosen(), { type: "date", min: "2000-01-01" })] : [],
    draw({ near_limit: rows, total, threshold, note: detailGone }, choices, question) {
      if (question.day && detailGone) return empty(detailGone);
      const columns = [
        USER,
        !question.day && ["Day", (row) => el("time", row.day), "day"],
        ["Ad", (row) => adName(row.ad, row), "ad"],
        question.day && ["", (row) => bar(row.clicks, threshold, "warn")],
        ["Clicks#", (row) => [number(row.clicks), el("span.muted", ` / ${number(threshold)}`)], "clicks"],
      ].filter(Boolean);
      const none = `Nobody is near the limit of ${number(threshold)} on ${question.day ?? "an open day"}.`;
      const download = { path: "near-limit", list: "near_limit", question };
      return listing.draw({ columns, rows, total, download, none });
    },
  });
}
