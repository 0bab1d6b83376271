// A session task's progress, and then its statistics, with the filters that they are for.

import { get } from "../core/api.js";
import { el } from "../core/dom.js";
import { counted, dateTime, duration, moment, percent, sum } from "../core/format.js";
import { linkWith } from "../core/link.js";
import { Listing } from "../core/listing.js";
import { Panel } from "../core/panel.js";
import { bar, caution, empty, gone, id, note, ranking, section } from "../core/widgets.js";
import { describeTask } from "./session-task.js";

// By name and in order: an object's key "60" would come first.
const VISITS = {
  buckets: ["0s", "1s_3s", "4s_6s", "7s_9s", "10s_30s", "30s_60s", "1m_3m", "3m_10m", "10m_30m", "30m"],
  labels: ["0s", "1–3s", "4–6s", "7–9s", "10–30s", "31–60s", "1–3m", "3–10m", "10–30m", ">30m"],
};
const STEPS = {
  buckets: ["1_3", "4_6", "7_9", "10_30", "30_60", "60"],
  labels: ["1–3", "4–6", "7–9", "10–30", "31–60", ">60"],
};

const SAMPLE_COLUMNS = [
  ["Session", (row) => id(row.session), "session"],
  ["User", (row) => id(row.user), "user"],
  ["Start", (row) => el("time", dateTime(row.start_time)), "start_time"],
  ["Length#", (row) => duration(row.seconds), "seconds"],
  ["Steps#", (row) => row.steps, "steps"],
  ["Searched for", (row) => id(row.search_keywords.join(", "))],
  ["Clicked categories", (row) => id(row.click_category_ids.join(", "))],
];

export function sessionResults(onTask) {
  const listings = {
    categories: new Listing({ name: "categories", noun: "row" }),
    sessions: new Listing({ name: "top-sessions", noun: "session" }),
    sample: new Listing({ name: "sample", noun: "session", sort: "start_time" }),
  };
  let last;
  return new Panel({
    title: "Session statistics",
    ask: ({ task }) => ({ task }),
    async load({ task }) {
      if (!task) return {};
      // A finished answer never changes, so only its freshness is asked for again.
      const isKnown = last?.task_id === task && last.state === "done";
      const answer = (last = isKnown ? last : await get(`sessions/${encodeURIComponent(task)}`));
      if (answer.state !== "done") return answer;
      return { ...answer, run: (await get("sessions", { task_id: task })).tasks[0] };
    },
    everyMs: 1500,
    draw(answer, choices) {
      if (!answer.state) return empty("Run a task to see its statistics.");
      if (answer.state === "failed") return el("p.problem", { role: "alert" }, answer.error);
      if (answer.state === "running")
        return [note(`Running: ${percent(answer.progress, 1)}`), bar(answer.progress, 1)];
      onTask(answer.task);
      if (!answer.sessions)
        return [basis(answer), gone(answer.expired) || empty("No session matches this task.")];
      return [basis(answer), gone(answer.expired), statistics(answer, choices, listings)];
    },
  });
}

function basis({ task, task_id: taskId, sessions, run }) {
  const newer = run?.newer_records;
  return [
    el("p", el("strong", counted(sessions, "session")), " · ", describeTask(task)),
    note("Task ", el("code", taskId), run && `, run at ${moment(run.time_ms)}`),
    newer > 0 &&
      caution(`Stale: ${counted(newer, "record")} came in after it began. Run it again to count them.`),
    newer == null && note("Whether records came in after it ran is not known."),
  ];
}

function statistics(answer, choices, listings) {
  const download = (list) => ({ path: `sessions/${answer.task_id}`, list });
  const sample = listings.sample.draw({
    columns: SAMPLE_COLUMNS,
    rows: answer.sample,
    download: download("sample"),
  });
  return [
    el(
      ".halves",
      histogram("Visit length", VISITS, answer.visit_length),
      histogram("Steps", STEPS, answer.step_length),
      categories(answer.categories, choices, listings, download),
    ),
    answer.sample.length > 0 && section("Random sample", sample),
  ];
}

function histogram(title, { buckets, labels }, counts) {
  const rows = buckets.map((name, at) => [labels[at], counts[name]]);
  return section(title, ranking(rows, sum(Object.values(counts))));
}

function categories(rows, choices, listings, download) {
  if (!rows.length) return note("No category was clicked, ordered or paid for.");
  const open = rows.find(({ category }) => category === choices.category) ?? rows[0];
  const link = (row) =>
    el(
      "a",
      { href: linkWith({ category: row.category }), ariaCurrent: row === open ? "true" : null },
      id(row.category),
    );
  const clicks = ["Clicks#", (row) => row.clicks, "clicks"];
  const top = listings.categories.draw({
    columns: [
      ["Category", link, "category"],
      ["", (row) => bar(row.clicks, rows[0].clicks)],
      clicks,
      ["Orders#", (row) => row.orders, "orders"],
      ["Payments#", (row) => row.payments, "payments"],
    ],
    rows,
    download: download("categories"),
  });
  const sessions = listings.sessions.draw({
    columns: [["Session", (row) => id(row.session), "session"], clicks],
    rows: open.sessions,
    download: download("categories.sessions"),
    none: "It has no clicks.",
  });
  return [
    section("Top categories", top),
    section(["Top sessions of category ", id(open.category)], sessions),
  ];
}
