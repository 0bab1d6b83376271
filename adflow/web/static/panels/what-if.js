// What another threshold would do to the open days. It is asked once, since it may read every open row.

import { adName } from "../core/ad-names.js";
import { get, NO_TIMEOUT } from "../core/api.js";
import { commands } from "../core/commands.js";
import { el } from "../core/dom.js";
import { banDay, counted, moment, number, signed, sum } from "../core/format.js";
import { choose, chosen } from "../core/link.js";
import { Listing } from "../core/listing.js";
import { Panel } from "../core/panel.js";
import { badge, caution, empty, figure, figures, id, note, section, userLink } from "../core/widgets.js";

const MOST_USERS = 10_000;
const CHANGES = {
  banned: ["banned", "bad"],
  freed: ["freed", "good"],
  earlier: ["banned earlier", "warn"],
  later: ["banned later", "warn"],
};

let commandsApplied = 0;
commands.addEventListener("applied", () => commandsApplied++);

/** What an outcome rests on. */
const basis = async () => ({ ...(await get("ledger")).ledger, commandsApplied });

export function whatIf() {
  const listings = {
    users: new Listing({ name: "changed", noun: "user" }),
    top: new Listing({ name: "moves", noun: "ranking", sort: "-reordered", size: 20 }),
  };
  let last;

  /** It runs once for a threshold. After that only its basis is asked for again. */
  async function load({ threshold }) {
    if (!threshold) return get("near-limit", { limit: 1 });
    const now = await basis();
    if (last?.threshold !== threshold) {
      last = { threshold, before: now, answer: get("what-if", { threshold, limit: MOST_USERS }, NO_TIMEOUT) };
    }
    const { before, answer } = last;
    return { ...(await answer), staleness: staleness(before, now) };
  }

  const panel = new Panel({
    title: "What-if",
    hint: "Try another limit of clicks by one user on one ad in one day. Nothing is changed.",
    ask: ({ threshold }) => ({ threshold }),
    load,
    controls({ threshold = "" }) {
      const input = el("input", {
        name: "threshold",
        type: "number",
        min: 0,
        required: true,
        value: threshold,
      });
      const onsubmit = (event) => {
        event.preventDefault();
        last = null;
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
        ? [answer.staleness && caution(answer.staleness), outcome(answer.what_if, answer.as_of, listings)]
        : empty(
            `The limit is now ${number(answer.threshold)}. Enter another to see who would be banned or freed.`,
          ),
  });
  return panel;
}

function staleness(before, now) {
  const newer = now.read - before.read;
  const stale = (what) => `Stale: ${what} since this was worked out. Press Try it for a fresh answer.`;
  if (now.commandsApplied !== before.commandsApplied) return stale("a user was banned, unbanned or allowed");
  if (newer > 0) return stale(`${counted(newer, "click")} came in`);
  return now.valid !== before.valid && stale("verdicts have changed");
}

function outcome(result, asOf, listings) {
  const { threshold, current_threshold: current, changes, users, days, top, note: gone } = result;
  const download = (list) => ({ path: "what-if", list: `what_if.${list}`, question: { threshold } });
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
    changed
      ? el(
          ".halves",
          userChanges(users, changed, listings.users, download("users")),
          moves(top, listings.top, download("top")),
        )
      : empty("No ban would change on the open days."),
  ];
}

function userChanges(users, total, listing, download) {
  const columns = [
    ["User", (row) => userLink(row.user), "user"],
    ["Would be", (row) => badge(...CHANGES[row.change]), "change"],
    ["From", (row) => row.day_after && el("time", banDay(row.day_after)), "day_after"],
    ["Most on an ad#", (row) => row.clicks, "clicks"],
    ["Valid clicks#", (row) => signed(row.valid_change), "valid_change"],
  ];
  return section(
    "Users",
    total > users.length && caution(`Only the first ${number(users.length)} of ${number(total)} are here.`),
    listing.draw({ columns, rows: users, download }),
  );
}

function moves(top, listing, download) {
  const ads = (ranked, day) =>
    el(
      "ol.plain-list",
      ranked.map(({ ad, clicks }) =>
        el("li", adName(ad, { day }, "Ad "), el("span.muted", ` ${number(clicks)}`)),
      ),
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
      "place",
    ],
    ["Now", (row) => ads(row.ads, row.day)],
    ["Would be", (row) => ads(row.ads_after, row.day)],
  ];
  return section("Top ads", listing.draw({ columns, rows: top, download, none: "No ranking would change." }));
}
