// The records that could not be used: how many, why, and the newest of them.

import { get } from "../core/api.js";
import { el } from "../core/dom.js";
import { counted, percent } from "../core/format.js";
import { Panel } from "../core/panel.js";
import { badge, id, note, ranking, section, table, time } from "../core/widgets.js";

const NEWEST_ROWS = 20;
const VALUE_CHARACTERS = 200;

export const rejects = () =>
  new Panel({
    title: "Rejects",
    hint: "Records that could not be used. The stream goes on without them.",
    load: () => get("rejects", { limit: NEWEST_ROWS }),
    draw: ({ intake, reasons, rejects: newest }) => [
      intake
        .filter(({ lost }) => lost)
        .map(({ job, lost }) =>
          el(
            "p.problem",
            `Kafka deleted ${counted(lost, "record")} of the ${job} job before they were read.`,
          ),
        ),
      intake
        .filter(({ truncated }) => truncated)
        .map(({ job, truncated }) =>
          el(
            "p.problem",
            `Kafka lost the last ${counted(truncated, "offset")} of the ${job} job's input after they were read. `,
            "Their records stay counted, once.",
          ),
        ),
      el(".halves", byJob(intake), byReason(reasons)),
      newest.length > 0 && section("Newest", table(COLUMNS, newest)),
    ],
  });

const COLUMNS = [
  ["When", (row) => time(row.time_ms)],
  ["Record", record],
  [
    "Reason",
    (row) => [
      el("span.unbroken", row.reason),
      " ",
      row.replayed && badge("replayed", "good"),
      note(id(row.detail)),
    ],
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

function byReason(reasons) {
  const rows = reasons.map(({ job, reason, count }) => [[reason, el("span.muted", ` ${job}`)], count]);
  return section("By reason", rows.length ? ranking(rows) : note("Nothing has been rejected."));
}
