// The pages of the search and session jobs: top keywords, and session tasks with their statistics.

import { choose, chosen, linkToPage, linkWith } from "../core/address.js";
import { post, segment, useAction, useAnswer, useReading } from "../core/api.js";
import { bar, ranking } from "../core/chart.js";
import { AS_DAY, field, filter, form, switcher } from "../core/controls.js";
import { counted, dateTime, duration, moment, percent, sum } from "../core/format.js";
import { download, listing, pageOf } from "../core/listing.js";
import { box, card, gone, panel, section } from "../core/panel.js";
import {
  badge,
  caution,
  code,
  current,
  date,
  empty,
  finality,
  html,
  id,
  link,
  note,
  problem,
  time,
} from "../core/widgets.js";

const { useEffect, useState } = preactHooks;

// Keywords.

const KEYWORDS = { name: "keywords", noun: "day", sort: "-total", size: 12 };
const ORDERS = { "-total": "Most first", "-day": "Newest first" };

const ranked = ({ keywords }) => ranking(keywords.map(({ keyword, users }) => [id(keyword), users]));

export function KeywordsOfDay({ day }) {
  return panel({
    title: "Top keywords",
    hint: "By distinct users",
    reading: useAnswer("keywords", { day }),
    draw({ days, expired }, asked) {
      if (asked.day && (days.length || expired.length)) return gone(expired) || ranked(days[0]);
      const all = link(linkToPage("keywords", { day: null }), "See all days");
      return empty(asked.day ? `No searches on ${asked.day}. ` : "No day is chosen. ", all);
    },
  });
}

export function KeywordsPage() {
  // Days with searches need not have clicks, so the newest day with clicks is no default here.
  const question = { day: chosen().day };
  const tile = (each) => box("tile", html`<h3>${each.day}${finality(each.final)}</h3>`, ranked(each));
  return panel({
    title: "Keywords",
    hint: "Each day's top keywords by distinct users",
    controls: [
      switcher("keywords.sort", ORDERS, { "keywords.page": null }),
      filter("day", { ...AS_DAY, label: "Only this day" }),
    ],
    reading: useAnswer("keywords", question),
    draw({ days: rows, expired }, { day }) {
      if (!rows.length && expired.length) return gone(expired);
      const advice = ["No searches yet. Send some with ", code("adflow feed searches FILE"), "."];
      const list = listing(KEYWORDS, {
        rows,
        show: (days) => box("tiles wide", days.map(tile)),
        download: download("keywords", "days.keywords", question),
        none: day ? `No searches on ${day}.` : advice,
      });
      return [list, gone(expired)];
    },
  });
}

// A session task. Its id goes into the address, so its results can be shared.

const WHOLE = { type: "number", min: 0 };
const LIST = { placeholder: "a, b" };
const FIELDS = {
  startDate: { label: "First day", type: "date" },
  endDate: { label: "Last day", type: "date" },
  startAge: { label: "Youngest", ...WHOLE },
  endAge: { label: "Oldest", ...WHOLE },
  sex: { label: "Sex" },
  professionals: { label: "Professions", ...LIST },
  cities: { label: "Users' cities", ...LIST },
  keywords: { label: "Searched for", ...LIST },
  categoryIds: { label: "Clicked categories", ...LIST },
  sampleSize: { label: "Sample size", ...WHOLE, placeholder: "100" },
  seed: { label: "Seed", placeholder: "0" },
};

const asText = (value) => [value ?? []].flat().join(", ");

function describeTask(task) {
  const given = Object.keys(FIELDS).filter((name) => name in task);
  const parts = given.map((name) => [`${FIELDS[name].label}: `, id(asText(task[name]))]);
  if (given.every((name) => name === "sampleSize" || name === "seed")) parts.unshift(["No filter"]);
  return parts.map((part, at) => [at > 0 && " · ", part]);
}

export function SessionsPage({ choices: { task, category } }) {
  const reading = useReading(task ?? null, ({ get }) => get(`sessions/${segment(task)}`), { everyMs: 1000 });
  const run = useAnswer("sessions", reading.answer?.state === "done" ? { task_id: task } : null);
  const results = panel({
    title: "Session statistics",
    reading,
    idle: empty("Run a task to see its statistics."),
    draw(answer) {
      if (answer.state === "failed") return problem(answer.error);
      if (answer.state === "running")
        return [note(`Running: ${percent(answer.progress, 1)}`), bar(answer.progress, 1)];
      const none = !answer.expired && empty("No session matches this task.");
      const past = run.answer?.tasks.find((row) => row.task_id === answer.task_id);
      return [
        basis(answer, past),
        gone(answer.expired),
        answer.sessions ? statistics(answer, category) : none,
      ];
    },
  });
  return html`
    <${TaskForm} id=${task} task=${!reading.isBusy && reading.answer?.task} />
    ${results}
    <${EarlierTasks} task=${task} />`;
}

/** It has the filters of the task on screen, until the next one is typed. */
function TaskForm({ id: taskId, task }) {
  const [typed, setTyped] = useState(/** @type {any} */ (null));
  const values = typed ?? (task || {});
  const { run, isRunning, outcome } = useAction(JSON.stringify(values));
  useEffect(() => setTyped(null), [taskId]);
  const start = (body) =>
    run(async () => choose({ task: (await post("sessions/start", body)).task_id, category: null }));
  const input = ([name, { label, ...attributes }]) => {
    const onInput = ({ target }) => setTyped({ ...values, [name]: target.value });
    return field(label, { name, value: asText(values[name]), onInput, ...attributes });
  };
  // The API names a field by its key. Quoted text is what was typed, and stays.
  const message = outcome?.text
    .replace(/^task: /, "")
    .replace(/'[^']*'|\w+/g, (word) => FIELDS[word]?.label ?? word);
  const submit = html`<button class="primary" aria-disabled=${isRunning || undefined}>Run the task</button>`;
  return card(
    { title: "Session task", hint: "An empty field is no filter" },
    message && problem(message),
    form("fields", start, Object.entries(FIELDS).map(input), submit),
  );
}

function basis({ task, task_id: taskId, sessions }, run) {
  const newer = run?.newer_records;
  return [
    html`<p><strong>${counted(sessions, "session")}</strong> · ${describeTask(task)}</p>`,
    note("Task ", code(taskId), run && `, run at ${moment(run.time_ms)}`),
    newer > 0 &&
      caution(`Stale: ${counted(newer, "record")} came in after it began. Run it again to count them.`),
    newer == null && note("Whether records came in after it ran is not known."),
  ];
}

// By name and in order: an object's key "60" would come first.
const VISITS = {
  buckets: ["0s", "1s_3s", "4s_6s", "7s_9s", "10s_30s", "30s_60s", "1m_3m", "3m_10m", "10m_30m", "30m"],
  labels: ["0s", "1–3s", "4–6s", "7–9s", "10–30s", "31–60s", "1–3m", "3–10m", "10–30m", ">30m"],
};
const STEPS = {
  buckets: ["1_3", "4_6", "7_9", "10_30", "30_60", "60"],
  labels: ["1–3", "4–6", "7–9", "10–30", "31–60", ">60"],
};
const SAMPLE = { name: "sample", noun: "session", sort: "start_time" };
const SESSION = ["Session", (row) => id(row.session), "session"];
const CLICKS = ["Clicks#", (row) => row.clicks, "clicks"];
const SAMPLE_COLUMNS = [
  SESSION,
  ["User", (row) => id(row.user), "user"],
  ["Start", (row) => date(dateTime(row.start_time)), "start_time"],
  ["Length#", (row) => duration(row.seconds), "seconds"],
  ["Steps#", (row) => row.steps, "steps"],
  ["Searched for", (row) => id(row.search_keywords.join(", "))],
  ["Clicked categories", (row) => id(row.click_category_ids.join(", "))],
];

function statistics(answer, category) {
  const path = `sessions/${answer.task_id}`;
  const sample = listing(SAMPLE, {
    columns: SAMPLE_COLUMNS,
    rows: answer.sample,
    download: download(path, "sample"),
  });
  const shares = [
    histogram("Visit length", VISITS, answer.visit_length),
    histogram("Steps", STEPS, answer.step_length),
  ];
  return [
    box("halves", shares, categories(answer.categories, category, path)),
    answer.sample.length > 0 && section("Random sample", sample),
  ];
}

function histogram(title, { buckets, labels }, counts) {
  const rows = buckets.map((name, at) => [labels[at], counts[name]]);
  return section(title, ranking(rows, sum(Object.values(counts))));
}

function categories(rows, category, path) {
  if (!rows.length) return note("No category was clicked, ordered or paid for.");
  const open = rows.find((row) => row.category === category) ?? rows[0];
  const columns = [
    [
      "Category",
      (row) => link(linkWith({ category: row.category }), id(row.category), current(row === open)),
      "category",
    ],
    ["", (row) => bar(row.clicks, rows[0].clicks)],
    CLICKS,
    ["Orders#", (row) => row.orders, "orders"],
    ["Payments#", (row) => row.payments, "payments"],
  ];
  const top = listing({ name: "categories" }, { columns, rows, download: download(path, "categories") });
  const save = download(path, "categories.sessions", { category: open.category });
  const sessions = {
    columns: [SESSION, CLICKS],
    rows: open.sessions,
    download: save,
    none: "It has no clicks.",
  };
  return [
    section("Top categories", top),
    section(
      ["Top sessions of category ", id(open.category)],
      listing({ name: "top-sessions", noun: "session" }, sessions),
    ),
  ];
}

const TASKS = { name: "tasks", noun: "task", size: 10, paging: "offset" };

function stateOf(row) {
  if (row.state !== "done") return badge(row.state, row.state === "failed" ? "bad" : "plain");
  return row.newer_records > 0 ? badge("stale", "warn") : badge("done", "good");
}

function EarlierTasks({ task }) {
  function runAt(row) {
    const href = linkWith({ task: row.task_id, category: null, "tasks.page": chosen()["tasks.page"] });
    return link(href, time(row.time_ms), { ...current(row.task_id === task), onClick: () => scrollTo(0, 0) });
  }
  const columns = [
    ["Run at", runAt],
    ["Filters", (row) => row.task && describeTask(row.task)],
    ["Sessions#", (row) => row.sessions],
    ["State#", stateOf],
  ];
  const save = download("sessions", "tasks");
  return panel({
    title: "Earlier tasks",
    hint: "The newest first",
    reading: useAnswer("sessions", pageOf(TASKS)),
    draw: ({ tasks: rows, total }) =>
      listing(TASKS, { columns, rows, total, download: save, none: "No task has been run." }),
  });
}
