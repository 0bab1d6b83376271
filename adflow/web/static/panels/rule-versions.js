// The versions of the rules, newest first.

import { get } from "../core/api.js";
import { el } from "../core/dom.js";
import { number } from "../core/format.js";
import { Listing } from "../core/listing.js";
import { Panel } from "../core/panel.js";
import { note, time } from "../core/widgets.js";

const CHANGES = { added: "Added", changed: "Changed", removed: "Removed" };

const COLUMNS = [
  ["Version", (row) => [String(row.version), note(time(row.time_ms))], "version"],
  ["Change", describe],
];

function describe(row) {
  const changes = Object.entries(CHANGES).filter(([key]) => row[key].length);
  return el(
    ".prose",
    el("bdi", row.reason),
    row.actor && note("By ", el("bdi", row.actor)),
    changes.map(([key, verb]) => note(`${verb}: `, el("bdi", row[key].join(", ")))),
    note(`Clicks taken back: ${number(row.taken_back)}. Restored: ${number(row.restored)}.`),
  );
}

async function load() {
  const rows = [];
  for (let cursor; cursor !== null;) {
    const { versions, next } = await get("rules/history", { cursor });
    rows.push(...versions);
    cursor = next;
  }
  return { rows };
}

export function ruleVersions() {
  const listing = new Listing({ name: "versions", noun: "version", sort: "-version", size: 5 });
  const download = { path: "rules/history", list: "versions" };
  return new Panel({
    title: "Versions",
    hint: "The newest is in force for the open days",
    load,
    draw: ({ rows }) =>
      listing.draw({ columns: COLUMNS, rows, download, none: "No rules have been applied." }),
  });
}
