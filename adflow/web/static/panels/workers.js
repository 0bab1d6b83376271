// Each worker's state, its lag by topic, and its outputs.

import { get } from "../core/api.js";
import { el } from "../core/dom.js";
import { bytes, duration, moment, number, sum } from "../core/format.js";
import { Panel } from "../core/panel.js";
import { atLeast, isWhole, lagOf, outages, outputName, outputsOf, warnings } from "../core/status.js";
import { badge, caution, id, note, section, table, time } from "../core/widgets.js";

const OUTPUT_TONES = { ok: "good", failing: "bad" };

const name = ({ url }) => el("span.unbroken", url ? url.replace(/^https?:\/\//, "") : "This worker");

export const workers = () =>
  new Panel({
    title: "Workers",
    hint: "The one that serves this page, all that hold a partition or a copy, and those that left in the last 24 hours",
    load: () => get("status"),
    draw: ({ status }) => [
      outages(status).map((text) => el("p.problem", text)),
      warnings(status).map((text) => caution(text)),
      states([...status.workers, ...status.left]),
      !isWhole(status) &&
        caution("Partial: the outputs and the lag leave out every worker that is not running."),
      el(".halves", outputs(status.workers), lags(status.workers, isWhole(status))),
    ],
  });

function states(rows) {
  const ifReached = (read) => (row) => row.shards && read(row);
  const phase = (row) => (row.to_restore ? `${row.phase}: ${number(row.to_restore)} left` : row.phase);
  const partitions = ({ shards, copies = {} }) => {
    const [own, copied] = [shards.join(", ") || "none", Object.keys(copies).join(", ")];
    return copied ? `${own}; copies of ${copied} (${number(sum(Object.values(copies)))} behind)` : own;
  };
  const state = (row) =>
    row.left_ms
      ? badge(`left at ${moment(row.left_ms)}`, "warn")
      : badge(phase(row), row.problem ? "bad" : "good");
  const columns = [
    ["Worker", name],
    ["State", (row) => state(row)],
    ["Partitions", ifReached(partitions)],
    ["Lag#", ifReached((row) => atLeast(lagOf([row]), !row.problem))],
    ["Read up to#", (row) => row.caught_up_ms && time(row.caught_up_ms)],
    ["Tables#", ifReached((row) => bytes(row.state_bytes))],
    ["Restarts#", (row) => row.restarts],
  ];
  return table(columns, rows);
}

function outputs(all) {
  const rows = all.flatMap((worker) =>
    outputsOf(worker).map(([key, output]) => ({ worker, key, ...output })),
  );
  const columns = [
    ["Output", (row) => outputName(row.key)],
    ["Worker", (row) => name(row.worker)],
    ["State", (row) => badge(row.state, OUTPUT_TONES[row.state] ?? "warn")],
    ["To write#", (row) => row.behind],
    ["Delay#", (row) => duration(row.delay_s)],
  ];
  return section(
    "Outputs",
    rows.length ? table(columns, rows) : note("Neither Redis nor MySQL is being written."),
  );
}

function lags(all, whole) {
  const byTopic = new Map();
  for (const [topic, lag] of all.flatMap((worker) => Object.entries(worker.lag ?? {}))) {
    byTopic.set(topic, (byTopic.get(topic) ?? 0) + lag);
  }
  const columns = [
    ["Topic", ([topic]) => id(topic)],
    ["Records to read#", ([, lag]) => atLeast(lag, whole)],
  ];
  const none = note(whole ? "No topic is being read." : "Unknown.");
  return section("Lag", byTopic.size ? table(columns, [...byTopic].sort()) : none);
}
