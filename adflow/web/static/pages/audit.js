// Who changed what, when and why, newest first.

import { useAnswer } from "../core/api.js";
import { filter, switcher } from "../core/controls.js";
import { money } from "../core/format.js";
import { download, listing, pageOf } from "../core/listing.js";
import { panel } from "../core/panel.js";
import { badge, id, muted, note, time, userLink } from "../core/widgets.js";

const AUDIT = { name: "audit", noun: "change", paging: "cursor" };

// For each kind, its actions, and the words that come before their target.
const KINDS = {
  Blacklist: { ban: "Banned", unban: "Unbanned", allow: "Allowed" },
  Rules: { apply_rules: "Applied rules version" },
  Prices: { apply_ads: "Applied prices version" },
  Adjustments: {
    credit: "Credited, in adjustment",
    reprice: "Repriced, in adjustment",
    undo: "Undid, in adjustment",
  },
  Days: { close_days: "Closed days through", clear_day: "Cleared" },
  Forgetting: { forget: "Forgot" },
  Tokens: { create_token: "Made a token", revoke_token: "Revoked a token" },
};
const WORDS = Object.assign({}, ...Object.values(KINDS));

function what({ action, target, settled }) {
  const named = action in KINDS.Blacklist ? userLink(target) : id(target);
  return [WORDS[action] ?? action, " ", named, !settled && [" ", badge("in progress", "warn")]];
}

const COLUMNS = [
  ["When", (row) => time(row.time_ms)],
  ["Who", (row) => (row.actor ? id(row.actor) : muted("No name"))],
  ["What", what],
  ["Why", (row) => [row.reason && id(row.reason), row.detail && note(id(row.detail))]],
  ["Taken back#", (row) => row.taken_back],
  ["Restored#", (row) => row.restored],
  ["Clicks moved#", (row) => row.clicks],
  ["Amount#", (row) => row.amount && money(row.amount)],
];

export function AuditPage({ choices: { kind, actor, target } }) {
  const question = { action: Object.keys(KINDS[kind] ?? {}), actor, target, ...pageOf(AUDIT) };
  const kinds = Object.fromEntries([["", "All"], ...Object.keys(KINDS).map((name) => [name, name])]);
  const save = download("audit", "audit", question);
  return panel({
    title: "Audit",
    hint: "Every change by an operator, with the clicks that it moved. One made with no token has no name.",
    controls: [switcher("kind", kinds), filter("actor"), filter("target", { label: "User or token" })],
    reading: useAnswer("audit", question),
    draw: ({ audit: rows, next }) =>
      listing(AUDIT, { columns: COLUMNS, rows, next, download: save, none: "No such change has been made." }),
  });
}
