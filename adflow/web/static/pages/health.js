// The workers' state, which every page shows at its top, and the page of workers, rejects and enrichment.

import { chosen, linkWith } from "../core/address.js";
import { useAnswer } from "../core/api.js";
import { figure, figures, ranking } from "../core/chart.js";
import {
  bytes,
  counted,
  duration,
  moment,
  now,
  number,
  percent,
  secondsSince,
  sentence,
  sum,
  timeOfDay,
  zoneName,
} from "../core/format.js";
import { download, listing, table } from "../core/listing.js";
import { box, panel, section } from "../core/panel.js";
import {
  badge,
  caution,
  code,
  current,
  empty,
  html,
  id,
  link,
  muted,
  note,
  problem,
  time,
} from "../core/widgets.js";

const { useContext, useEffect, useState } = preactHooks;

const LIVE_WITHIN_S = 15;
const OUTAGES_SHOWN = 3;
// A worker that left or was silent is a warning for this long. The Health page names it for a day.
const LATELY_S = 600;

/** Holds {reading, status, offline, absences, outages, warnings}. */
export const Status = preact.createContext(/** @type {any} */ (null));

export function StatusProvider({ heartbeat, children }) {
  const reading = useAnswer("status", heartbeat.answer ? {} : null, { rest: 0 });
  const offline = heartbeat.error;
  // No other worker can tell this page of its own worker's absence.
  const [own, setOwn] = useState(/** @type {any} */ (null));
  useEffect(() => {
    if (offline) setOwn({ url: null, since_ms: heartbeat.checkedMs || now(), back_ms: null });
    else if (own) setOwn({ ...own, back_ms: now() });
  }, [Boolean(offline)]);
  const absences = [...(own?.back_ms ? [own] : []), ...(heartbeat.answer?.app.absences ?? [])];
  const status = reading.answer?.status;
  const found = { outages: outagesOf(status, absences), warnings: warningsOf(status, absences) };
  if (offline) found.outages = [`The worker that serves this page, ${location.host}: ${offline.message}.`];
  else if (reading.error) found.outages.push(`The workers' state is not known. ${reading.error.message}.`);
  return html`
    <${Status.Provider} value=${{ reading, status, offline, absences, ...found }}>
      <div class=${offline ? "offline" : undefined}>${children}</div>
    <//>`;
}

const outputsOf = (worker) => Object.entries(worker.notes?.sinks ?? {});
const outputName = (key) => ({ redis: "Redis", mysql: "MySQL" })[key] ?? key;
const workerAt = (url) => (url ? `The worker at ${url}` : "The worker that serves this page");
const sentences = (texts) => [...new Set(texts)].map(sentence);
const isSilent = (absence) => !absence.back_ms && absence.in_group;

/** What has stopped. A silent worker comes first, since the rest may follow from it. */
function outagesOf(status, absences) {
  const texts = absences
    .filter(isSilent)
    .map(({ url, since_ms: ms }) => `${workerAt(url)} has not answered since ${moment(ms)}.`);
  const lately = absences.filter((each) => !each.back_ms && secondsSince(each.since_ms) < LATELY_S);
  const isNamed = (text) => absences.some((each) => isSilent(each) && text.includes(each.url));
  texts.push(...(status?.problems ?? []).filter((text) => !isNamed(text)));
  for (const worker of status?.workers ?? []) {
    for (const [job, cause] of Object.entries(worker.paused ?? {}))
      texts.push(`The ${job} job is paused: ${cause}`);
    // A frozen worker keeps its locks in the outputs.
    const suspect = lately.length
      ? ` It may be held up by the worker at ${lately[0].url}, which is silent.`
      : "";
    for (const [key, { state, error }] of outputsOf(worker))
      if (state === "failing")
        texts.push(`The ${outputName(key)} output waits, and will catch up.${suspect} ${error}`);
  }
  return sentences(texts);
}

/** What else needs a person's attention. */
function warningsOf(status, absences) {
  const texts = [];
  for (const { url, since_ms: sinceMs, back_ms: backMs } of absences)
    if (backMs && secondsSince(backMs) < LATELY_S)
      texts.push(`${workerAt(url)} did not answer from ${moment(sinceMs)} to ${moment(backMs)}.`);
  for (const { url, left_ms: ms } of status?.left ?? [])
    if (secondsSince(ms) < LATELY_S)
      texts.push(`${workerAt(url)} left at ${moment(ms)}, and its partitions moved.`);
  for (const worker of status?.workers ?? [])
    texts.push(...Object.values(worker.warnings ?? {}), ...(worker.notes?.resources?.problems ?? []));
  return sentences(texts);
}

export function Pulse() {
  const { reading, status, offline, absences } = useContext(Status);
  const asOf = reading.answer?.as_of;
  const show = (tone, state, detail = "") =>
    link("#page=health", [state, detail && html`<span class="detail"> · ${detail}</span>`], {
      id: "pulse",
      class: `pulse ${tone}`,
    });
  if (offline) return show("bad", "Offline");
  if (reading.error || status?.ready === false || absences.some(isSilent)) return show("bad", "Not ready");
  if (!status) return show("", "Connecting…");
  if (!asOf) return show("warn", "Catching up");
  const [ageS, detail] = [secondsSince(asOf), `${timeOfDay(asOf)} ${zoneName()}`];
  return ageS > LIVE_WITHIN_S
    ? show("warn", `${duration(ageS)} behind`, detail)
    : show("good", "Live", detail);
}

/** Outages come first, and a warning never takes the place of one. */
export function Alarm() {
  const { outages, warnings } = useContext(Status);
  const lines = [...outages.slice(0, OUTAGES_SHOWN), ...warnings.slice(0, 1)];
  const more = outages.length + warnings.length - lines.length;
  if (more) lines.push(`And ${more} more, under Health.`);
  return html`
    <div id="alarm" class="alarm ${outages.length ? "bad" : "warn"}" role="alert" hidden=${!lines.length}>
      ${lines.map((line) => html`<p>${line}</p>`)}
    </div>`;
}

export const lagOf = (workers) => sum(workers.flatMap(({ lag }) => Object.values(lag ?? {})));

/** Only a running worker knows its lag, so a sum without one of them is only a part. */
export const isWhole = ({ ready, workers }) => ready && workers.every(({ phase }) => phase === "running");

export const atLeast = (value, whole) => (whole ? number(value) : value ? `≥ ${number(value)}` : "unknown");

export const HealthPage = ({ app }) => html`
  <${Workers} />
  <${Rejects} />
  ${app.jobs.includes("enrichment") && html`<${Enrichment} />`}`;

// Workers.

const workerName = ({ url }) =>
  html`<span class="unbroken">${url?.replace(/^https?:\/\//, "") ?? "This worker"}</span>`;

function Workers() {
  const { reading, absences, outages, warnings } = useContext(Status);
  return panel({
    title: "Workers",
    hint: "This one, all that hold a partition or a copy, and those that left in the last 24 hours",
    reading,
    draw({ status }) {
      const whole = isWhole(status) && !absences.some(isSilent);
      return [
        outages.map((text) => problem(text)),
        warnings.map((text) => caution(text)),
        states([...status.workers, ...status.left], absences),
        !whole && caution("Partial: the outputs and the lag leave out every worker that is not running."),
        box("halves", outputs(status.workers), lags(status.workers, whole)),
      ];
    },
  });
}

function states(rows, absences) {
  const ifReached = (read) => (row) => row.shards && read(row);
  function state(row) {
    const absence = absences.find(({ url }) => url === row.url);
    if (row.left_ms) return badge(`left at ${moment(row.left_ms)}`, "warn");
    if (absence && isSilent(absence)) return badge(`silent since ${moment(absence.since_ms)}`, "bad");
    const phase = row.to_restore ? `${row.phase}: ${number(row.to_restore)} left` : row.phase;
    const trace =
      absence?.back_ms && note(`Silent from ${moment(absence.since_ms)} to ${moment(absence.back_ms)}`);
    return [badge(phase, row.problem ? "bad" : "good"), trace];
  }
  function partitions({ shards, copies = {} }) {
    const [own, copied] = [shards.join(", ") || "none", Object.keys(copies).join(", ")];
    return copied ? `${own}; copies of ${copied} (${number(sum(Object.values(copies)))} behind)` : own;
  }
  const columns = [
    ["Worker", workerName],
    ["State", state],
    ["Partitions", ifReached(partitions)],
    ["Lag#", ifReached((row) => atLeast(lagOf([row]), !row.problem))],
    ["Read up to#", (row) => row.caught_up_ms && time(row.caught_up_ms)],
    ["Tables#", ifReached((row) => bytes(row.state_bytes))],
    ["Restarts#", (row) => row.restarts],
  ];
  return table(columns, rows);
}

const OUTPUT_COLUMNS = [
  ["Output", (row) => outputName(row.key)],
  ["Worker", workerName],
  ["State", (row) => badge(row.state, { ok: "good", failing: "bad" }[row.state] ?? "warn")],
  ["To write#", (row) => row.behind],
  ["Delay#", (row) => duration(row.delay_s)],
];

function outputs(workers) {
  const rows = workers.flatMap((each) =>
    outputsOf(each).map(([key, row]) => ({ ...row, key, url: each.url })),
  );
  const none = note("Neither Redis nor MySQL is being written.");
  return section("Outputs", rows.length ? table(OUTPUT_COLUMNS, rows) : none);
}

function lags(workers, whole) {
  const topics = new Set(workers.flatMap((worker) => Object.keys(worker.lag ?? {})));
  const columns = [
    ["Topic", id],
    ["Records to read#", (topic) => atLeast(sum(workers.map((worker) => worker.lag?.[topic] ?? 0)), whole)],
  ];
  const none = note(whole ? "No topic is being read." : "Unknown.");
  return section("Lag", topics.size ? table(columns, [...topics].sort()) : none);
}

// Rejects.

const REJECTS = { name: "rejects", noun: "reject", sort: "-time_ms", size: 20 };
const VALUE_CHARACTERS = 200;

const INTAKE_COLUMNS = [
  ["Job", (row) => row.job],
  ["Read#", (row) => row.read],
  ["Skipped#", (row) => row.skipped],
  ["Rejected#", (row) => row.rejected],
  ["Share#", (row) => percent(row.rejected, row.read)],
];

const placeOf = (row) =>
  row.partition === null ? `line ${row.line}` : `partition ${row.partition}, offset ${row.offset}`;

const REJECT_COLUMNS = [
  ["When", (row) => time(row.time_ms), "time_ms"],
  ["Record", record],
  [
    "Reason",
    (row) => [row.reason, " ", row.replayed && badge("replayed", "good"), note(id(row.detail))],
    "reason",
  ],
  ["From", (row) => [id(row.topic), note(placeOf(row))]],
];

function record({ value, base64, truncated }) {
  if (value === null) return muted("null");
  const isCut = truncated || value.length > VALUE_CHARACTERS;
  return [
    code(id(value.slice(0, VALUE_CHARACTERS))),
    isCut && "…",
    base64 && note("Not UTF-8, so shown in base64"),
  ];
}

function Rejects() {
  const question = { job: chosen().job, reason: chosen().reason };
  return panel({
    title: "Rejects",
    hint: "Records that could not be used. The stream goes on without them.",
    reading: useAnswer("rejects", question),
    draw({ intake, reasons, rejects: rows }, { job, reason }) {
      const total = sum(reasons.filter((row) => !reason || row.reason === reason).map((row) => row.count));
      const kept = `The newest ${number(rows.length)} of ${number(total)} are kept here.`;
      const newest = section(
        ["Newest", reason && [": ", id(reason)]],
        (job || reason) && note(link(linkWith({ job: null, reason: null }), "Show every job and reason")),
        total > rows.length && note(kept, " Kafka's rejects topic has the others."),
        listing(REJECTS, {
          columns: REJECT_COLUMNS,
          rows,
          download: download("rejects", "rejects", question),
        }),
      );
      return [
        intake.map(losses),
        box("halves", section("By job", table(INTAKE_COLUMNS, intake)), byReason(reasons, reason)),
        (rows.length > 0 || job || reason) && newest,
      ];
    },
  });
}

function losses({ job, lost, truncated }) {
  const cut = `Kafka lost the last ${counted(truncated, "offset")} of the ${job} job's input after they were read.`;
  return [
    lost > 0 && problem(`Kafka deleted ${counted(lost, "record")} of the ${job} job before they were read.`),
    truncated > 0 && problem(cut, " Their records stay counted, once."),
  ];
}

function byReason(reasons, open) {
  const rows = reasons.map(({ job, reason, count }) => [
    [link(linkWith({ job, reason }), reason, current(reason === open)), muted(` ${job}`)],
    count,
  ]);
  const whole = sum(reasons.map(({ count }) => count));
  return section("By reason", rows.length ? ranking(rows, whole) : note("Nothing has been rejected."));
}

// Enrichment.

const FILES = { name: "files", noun: "file", sort: "-file", size: 20 };
const FILE_COLUMNS = [
  ["File", (row) => id(row.file), "file"],
  ["State", (row) => badge(row.state, { loaded: "good", stopped: "bad" }[row.state] ?? "warn"), "state"],
  ["Rows#", (row) => row.rows, "rows"],
  ["Rejected#", (row) => row.rejected, "rejected"],
];

function Enrichment() {
  return panel({
    title: "Enrichment",
    hint: "Events read = matched + unmatched + waiting + rejected + skipped + in flight",
    reading: useAnswer("enrichment", {}),
    draw({ enrichment: { events, files: rows } }) {
      if (!events.read && !rows.length) return empty("No events and no resource files yet.");
      const { matched, unmatched, waiting, rejected, skipped } = events;
      const placed = matched + unmatched + waiting + rejected + skipped;
      // Partitions are read one after another, so the join may be seen ahead of its source.
      const read = Math.max(events.read, placed);
      const save = download("enrichment", "enrichment.files");
      return [
        figures(
          figure("Read", number(read), "events"),
          figure("Matched", number(matched), "left with a resource"),
          figure("Unmatched", number(unmatched), "left with nulls"),
          figure("Waiting", number(waiting), "for a file"),
          figure("Rejected", number(rejected), "could not be used", rejected ? "warn" : "plain"),
          figure("Skipped", number(skipped), "left out on purpose"),
          figure("In flight", number(read - placed), "not yet joined"),
        ),
        listing(FILES, { columns: FILE_COLUMNS, rows, download: save, none: "No resource files yet." }),
      ];
    },
  });
}
