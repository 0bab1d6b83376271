// Who is banned, allowed or close to a ban, and what another threshold would change.

import { choose, chosen, linkToPage } from "../core/address.js";
import { DEAR, nameAds, ONCE, useAnswer, useAnswerWithAds, useReading } from "../core/api.js";
import { bar, figure, figures } from "../core/chart.js";
import { AS_DAY, button, field, filter, form } from "../core/controls.js";
import { banDay, counted, number, signed, sum } from "../core/format.js";
import { download, listing, pageOf, table } from "../core/listing.js";
import { box, panel, section } from "../core/panel.js";
import {
  adLabel,
  badge,
  caution,
  code,
  date,
  empty,
  html,
  id,
  link,
  muted,
  note,
  time,
  userLink,
} from "../core/widgets.js";

const { useState } = preactHooks;

export const BlacklistPage = ({ choices }) => html`
  <div class="column"><${FindUsers} contains=${choices.contains} /><${Blacklist} /></div>
  <div class="column"><${Allowed} /><${NearLimit} size=${50} day=${chosen().day} hasField /></div>`;

const BANS = { name: "bans", noun: "user", sort: "-changed_ms", paging: "offset" };
const FOUND = { name: "found", noun: "user", sort: "-clicks", size: 20, paging: "offset" };
const ALLOWED = { ...FOUND, name: "allowed" };

const USER = ["User", (row) => userLink(row.user), "user"];
const CAUSE = ["Cause", cause];
const WHEN = ["Banned at#", (row) => time(row.changed_ms), "changed_ms"];
const CLICKS = ["Clicks on open days#", (row) => row.clicks, "clicks"];
const STATES = { banned: ["banned", "bad"], allowed: ["allowed", "good"], clear: ["not banned"] };
const toned = ([text, tone]) => badge(text, tone);

function cause(row) {
  if (row.rule) return ["The rule ", id(row.rule)];
  return row.cause === "offence" ? ["Clicks on ", adLabel(row, "ad ")] : "A ban command";
}

export function RecentBans() {
  return panel({
    title: "Recent bans",
    hint: "Of any day. Open a user to see why, or to unban.",
    reading: useAnswerWithAds("blacklist", { order: "newest", limit: 5 }, (answer) => answer.blacklist),
    draw({ blacklist: rows, total }) {
      if (!rows.length) return empty("Nobody is banned.");
      const all = link(linkToPage("blacklist"), `${counted(total, "user")} on the blacklist`);
      return [table([USER, CAUSE, WHEN], rows), note(all)];
    },
  });
}

function Blacklist() {
  const question = pageOf(BANS);
  const columns = [USER, CAUSE, ["From", (row) => date(banDay(row.day)), "day"], WHEN];
  const save = download("blacklist", "blacklist", question);
  return panel({
    title: "Blacklist",
    hint: "A ban makes every click from its first day on invalid",
    reading: useAnswerWithAds("blacklist", question, (answer) => answer.blacklist),
    draw: ({ blacklist: rows, total }) =>
      listing(BANS, { columns, rows, total, download: save, none: "Nobody is banned." }),
  });
}

/** With no day it shows every open day. */
export function NearLimit({ size, day, hasField = false }) {
  const list = { name: "near", sort: "-clicks", size, paging: "offset" };
  const question = { day, ...pageOf(list) };
  return panel({
    title: "Near the limit",
    hint: "Past half of it on one ad, and not banned",
    controls: hasField && filter("day", { ...AS_DAY, label: "Only this day" }),
    reading: useAnswerWithAds("near-limit", question, (answer) => answer.near_limit),
    draw({ near_limit: rows, total, threshold, note: detailGone }, asked) {
      if (asked.day && detailGone) return empty(detailGone);
      const columns = [
        USER,
        !asked.day && ["Day", (row) => date(row.day), "day"],
        ["Ad", adLabel, "ad"],
        asked.day && ["", (row) => bar(row.clicks, threshold, "warn")],
        ["Clicks#", (row) => [number(row.clicks), muted(` / ${number(threshold)}`)], "clicks"],
      ];
      const none = `Nobody is near the limit of ${number(threshold)} on ${asked.day ?? "an open day"}.`;
      return listing(list, {
        columns,
        rows,
        total,
        none,
        download: download("near-limit", "near_limit", question),
      });
    },
  });
}

/** A search reads every open row. */
function FindUsers({ contains }) {
  const [text, setText] = useState(contains ?? "");
  const question = contains ? { contains, ...pageOf(FOUND) } : null;
  const onInput = ({ target }) => setText(target.value);
  const fields = html`
    <input aria-label="Any user's id" placeholder="Any user's id" required value=${text} onInput=${onInput} />
    <button>Look up</button>
    ${button("Search", () => choose({ contains: text.trim() }))}`;
  return panel({
    title: "Find a user",
    hint: "Look up a whole id, or search for a part of one",
    controls: form("controls", () => choose({ user: text.trim() }), fields),
    reading: useAnswer("users", question, DEAR),
    draw: ({ users: rows, total }, asked) => [
      note("Ids that hold “", id(asked.contains), "”."),
      listing(FOUND, {
        columns: [USER, ["State", (row) => toned(STATES[row.state]), "state"], CLICKS],
        rows,
        total,
        download: download("users", "users", question ?? asked),
        none: "No such user has a click on an open day, an offence or a command.",
      }),
    ],
  });
}

function Allowed() {
  const question = { allowed: true, ...pageOf(ALLOWED) };
  const save = download("users", "users", question);
  return panel({
    title: "Allowed",
    hint: "Every click of these users is valid",
    reading: useAnswer("users", question),
    draw: ({ users: rows, total }) =>
      listing(ALLOWED, { columns: [USER, CLICKS], rows, total, download: save, none: "Nobody is allowed." }),
  });
}

// What-if.

const MOST_USERS = 10_000;
const CHANGES = {
  banned: ["banned", "bad"],
  freed: ["freed", "good"],
  earlier: ["banned earlier", "warn"],
  later: ["banned later", "warn"],
};

const CHANGE_COLUMNS = [
  USER,
  ["Would be", (row) => toned(CHANGES[row.change]), "change"],
  ["From", (row) => row.day_after && date(banDay(row.day_after)), "day_after"],
  ["Most on an ad#", (row) => row.clicks, "clicks"],
  ["Valid clicks#", (row) => signed(row.valid_change), "valid_change"],
];

const placeOf = (row) => [
  id(row.place),
  " ",
  row.reordered && badge("new order", "warn"),
  note(`${row.by}, ${row.day}`),
];
const adsOf = (ads) => ads.map((row) => box("", adLabel(row, "Ad "), muted(` ${number(row.clicks)}`)));
const MOVE_COLUMNS = [
  ["Area or province", placeOf, "place"],
  ["Now", (row) => adsOf(row.ads)],
  ["Would be", (row) => adsOf(row.ads_after)],
];

export function WhatIfPage({ choices: { threshold } }) {
  async function load({ get }) {
    const { what_if: result } = await get("what-if", { threshold, limit: MOST_USERS });
    const ads = result.top.flatMap(({ day, ads, ads_after: after }) =>
      [...ads, ...after].map((row) => Object.assign(row, { day })),
    );
    await nameAds(get, ads);
    return result;
  }
  const reading = useReading(threshold ?? null, load, ONCE);
  const limit = useAnswer("near-limit", threshold ? null : { limit: 1 }).answer?.threshold;
  const attempt = (values) => (values.threshold === threshold ? reading.refresh() : choose(values));
  const input = {
    key: threshold,
    name: "threshold",
    type: "number",
    min: 0,
    required: true,
    defaultValue: threshold,
  };
  return panel({
    title: "What-if",
    hint: "Try another limit of clicks by one user on one ad in one day. Nothing is changed.",
    controls: form(
      "controls",
      attempt,
      field("Threshold", input),
      html`<button class="primary">Try it</button>`,
    ),
    reading,
    idle: empty(
      limit != null && `The limit is now ${number(limit)}. `,
      "Enter one to see who would be banned or freed.",
    ),
    draw: outcome,
  });
}

function outcome({ threshold, current_threshold: limit, changes, users, days, top, note: lost }) {
  if (!days.length) return empty(lost ?? "No open day has clicks, so no threshold would change anything.");
  const [before, after] = ["valid", "valid_after"].map((name) => sum(days.map((day) => day[name])));
  const { banned, freed, earlier, later } = changes;
  const total = sum(Object.values(changes));
  const save = (list) => download("what-if", `what_if.${list}`, { threshold });
  const changedUsers = section(
    "Users",
    total > users.length && caution(`Only the first ${number(users.length)} of ${number(total)} are here.`),
    listing(
      { name: "changed", noun: "user" },
      { columns: CHANGE_COLUMNS, rows: users, download: save("users") },
    ),
  );
  const moves = listing(
    { name: "moves", noun: "ranking", sort: "-reordered", size: 20 },
    { columns: MOVE_COLUMNS, rows: top, download: save("top"), none: "No ranking would change." },
  );
  const setting = code(`ADFLOW_BAN_THRESHOLD=${threshold}`);
  return [
    figures(
      figure("Threshold", number(threshold), `now ${number(limit)}`),
      figure(
        "Newly banned",
        number(banned),
        `and ${number(earlier)} from an earlier day`,
        banned ? "bad" : "plain",
      ),
      figure("Freed", number(freed), `and ${number(later)} from a later day`, freed ? "good" : "plain"),
      figure("Valid clicks", signed(after - before), `${number(before)} → ${number(after)}`),
    ),
    note(`Over ${counted(days.length, "open day")}. To apply it, restart the workers with `, setting, "."),
    lost && note(lost),
    total
      ? box("halves", changedUsers, section("Top ads", moves))
      : empty("No ban would change on the open days."),
  ];
}
