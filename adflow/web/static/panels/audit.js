// Who changed what, when and why, newest first.

import { get } from "../core/api.js";
import { el } from "../core/dom.js";
import { Listing } from "../core/listing.js";
import { Panel } from "../core/panel.js";
import { badge, filter, id, note, switcher, time, userLink } from "../core/widgets.js";

const ACTIONS = {
  ban: "Banned",
  unban: "Unbanned",
  allow: "Allowed",
  apply_rules: "Applied rules",
  close_days: "Closed days",
  forget: "Forgot",
  create_token: "Made a token",
  revoke_token: "Revoked a token",
};
const KINDS = {
  Blacklist: ["ban", "unban", "allow"],
  Rules: ["apply_rules"],
  Days: ["close_days"],
  Forgetting: ["forget"],
  Tokens: ["create_token", "revoke_token"],
};

const COLUMNS = [
  ["When", (row) => time(row.time_ms)],
  ["Who", (row) => (row.actor ? id(row.actor) : el("span.muted", "No name"))],
  ["What", (row) => [ACTIONS[row.action], " ", target(row), !row.settled && [" ", badge("in progress", "warn")]]],
  ["Why", (row) => [row.reason && id(row.reason), row.detail && note(id(row.detail))]],
  ["Taken back#", (row) => row.taken_back],
  ["Restored#", (row) => row.restored],
];

function target({ action, target: text }) {
  if (KINDS.Blacklist.includes(action)) return userLink(text);
  return [{ apply_rules: "version ", close_days: "through " }[action], id(text)];
}

export function audit() {
  const listing = new Listing({ name: "audit", noun: "change", paging: "cursor" });
  const kinds = [["", "All"], ...Object.keys(KINDS).map((kind) => [kind, kind])];
  return new Panel({
    title: "Audit",
    hint: "Every change by an operator, with the clicks that it moved. A change made with no token has no name.",
    controls: (choices) => [
      switcher("kind", kinds, choices),
      filter("actor", "Who", choices),
      filter("target", "User or token", choices),
    ],
    ask: ({ kind, actor, target }) => ({ action: KINDS[kind], actor, target, ...listing.ask() }),
    load: (question) => get("audit", question),
    draw: ({ audit: rows, next }, _, question) =>
      listing.draw({
        columns: COLUMNS,
        rows,
        next,
        none: "No such change has been made.",
        download: { path: "audit", list: "audit", question },
      }),
  });
}
