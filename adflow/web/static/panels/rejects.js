// The records that could not be used: how many, why, and the newest of them.

import { get } from "../core/api.js";
import { el } from "../core/dom.js";
import { counted, number, percent, sum } from "../core/format.js";
import { linkWith } from "../core/link.js";
import { Listing } from "../core/listing.js";
import { Panel } from "../core/panel.js";
import { badge, id, note, ranking, section, table, time } from "../core/widgets.js";

const VALUE_CHARACTERS = 200;

export function rejects() {
  const listing = new Listing({ name: "rejects", noun: "reject", sort: "-time_ms", size: 20 });
  return new Panel({
    title: "Rejects",
    hint: "Records that could not be used. The stream goes on without them.",
    ask: ({ job, reason }) => ({ job, reason }),
    load: (question) => get("rejects", question),
    draw: (answer, choices, question) => [
      answer.intake.map(losses),
      el(".halves", byJob(answer.intake), byReason(answer.reasons, question)),
      newest(answer, question, listing),
    ],
  });
}

function losses({ job, lost, truncated }) {
  const deleted = `Kafka deleted ${counted(lost, "record")} of the ${job} job before they were read.`;
  const cut = `Kafka lost the last ${counted(truncated, "offset")} of the ${job} job's input after they were read.`;
  return [
    lost > 0 && el("p.problem", deleted),
    truncated > 0 && el("p.problem", cut, " Their records stay counted, once."),
  ];
}

function newest({ rejects: rows, reasons }, question, listing) {
  const isFiltered = Boolean(question.job || question.reason);
  if (!rows.length && !isFiltered) return null;
  const total = sum(
    reasons.filter(({ reason }) => reason === (question.reason ?? reason)).map(({ count }) => count),
  );
  const all = el("a", { href: linkWith({ job: null, reason: null }) }, "Show every job and reason");
  return section(
    ["Newest", question.reason && [": ", id(question.reason)]],
    isFiltered && note(all),
    total > rows.length &&
      note(
        `The newest ${number(rows.length)} of ${number(total)} are kept here. Kafka's rejects topic has the others.`,
      ),
    listing.draw({ columns: COLUMNS, rows, download: { path: "rejects", list: "rejects", question } }),
  );
}

const COLUMNS = [
  ["When", (row) => time(row.time_ms), "time_ms"],
  ["Record", record],
  [
    "Reason",
    (row) => [
      el("span.unbroken", row.reason),
      " ",
      row.replayed && badge("replayed", "good"),
      note(id(row.detail)),
    ],
    "reason",
  ],
  [
    "From",
    (row) => [
      id(row.topic),
      note(row.partition === null ? `line ${row.line}` : `partition ${row.partition}, offset ${row.offset}`),
    ],
  ],
];

function record({ value, base64, truncated }) {
  if (value === null) return el("span.muted", "null");
  const cut = truncated || value.length > VALUE_CHARACTERS;
  return [
    el("code", id(value.slice(0, VALUE_CHARACTERS))),
    cut && "…",
    base64 && note("Not UTF-8, so shown in base64"),
  ];
}

function byJob(intake) {
  const columns = [
    ["Job", (row) => row.job],
    ["Read#", (row) => row.read],
    ["Skipped#", (row) => row.skipped],
    ["Rejected#", (row) => row.rejected],
    ["Share#", (row) => percent(row.rejected, row.read)],
  ];
  return section("By job", table(columns, intake));
}

function byReason(reasons, question) {
  const link = ({ job, reason }) => {
    const ariaCurrent = reason === question.reason ? "true" : null;
    return el("a", { href: linkWith({ job, reason }), ariaCurrent }, reason);
  };
  const rows = reasons.map((row) => [[link(row), el("span.muted", ` ${row.job}`)], row.count]);
  const whole = sum(reasons.map(({ count }) => count));
  return section("By reason", rows.length ? ranking(rows, whole) : note("Nothing has been rejected."));
}
