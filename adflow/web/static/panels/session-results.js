// A session task's progress, and then its statistics.

import { get } from "../core/api.js";
import { Chart } from "../core/chart.js";
import { el } from "../core/dom.js";
import { counted, dateTime, duration, number, percent } from "../core/format.js";
import { linkWith } from "../core/link.js";
import { Panel } from "../core/panel.js";
import { bar, empty, gone, id, note, section, table } from "../core/widgets.js";

const SAMPLE_SHOWN = 100;
// By name and in order: an object's key "60" would come first.
const VISITS = {
  buckets: ["0s", "1s_3s", "4s_6s", "7s_9s", "10s_30s", "30s_60s", "1m_3m", "3m_10m", "10m_30m", "30m"],
  categories: ["0s", "1–3s", "4–6s", "7–9s", "10–30s", "31–60s", "1–3m", "3–10m", "10–30m", ">30m"],
};
const STEPS = {
  buckets: ["1_3", "4_6", "7_9", "10_30", "30_60", "60"],
  categories: ["1–3", "4–6", "7–9", "10–30", "31–60", ">60"],
};

export function sessionResults(onTask) {
  const [visits, steps] = [histogram("Visit length", VISITS), histogram("Steps", STEPS)];
  return new Panel({
    title: "Session statistics",
    ask: ({ task }) => ({ task }),
    load: async ({ task }) => (task ? get(`sessions/${encodeURIComponent(task)}`) : {}),
    everyMs: 1000,
    isLast: ({ state }) => state !== "running",
    draw(answer, choices) {
      if (!answer.state) return empty("Run a task to see its statistics.");
      if (answer.state === "failed") return el("p.problem", { role: "alert" }, answer.error);
      if (answer.state === "running")
        return [note(`Running: ${percent(answer.progress, 1)}`), bar(answer.progress, 1)];
      onTask(answer.task);
      if (!answer.sessions) return gone(answer.expired) || empty("No session matches this task.");
      return [
        gone(answer.expired),
        el(
          "p",
          el("strong", counted(answer.sessions, "session")),
          el("span.muted", " · task ", el("code", answer.task_id)),
        ),
        el(
          ".halves",
          visits(answer.visit_length),
          steps(answer.step_length),
          categories(answer.categories, choices),
        ),
        sample(answer.sample),
      ];
    },
  });
}

function histogram(title, { buckets, categories: labels }) {
  const chart = new Chart({
    label: `Sessions by ${title.toLowerCase()}`,
    height: 200,
    bars: true,
    categories: labels,
  });
  return (counts) => {
    chart.set(
      [...buckets.keys()],
      [{ label: "Sessions", colour: "accent", values: buckets.map((name) => counts[name]) }],
    );
    return section(title, chart.element);
  };
}

function categories(rows, choices) {
  if (!rows.length) return note("No category was clicked, ordered or paid for.");
  const open = rows.find(({ category }) => category === choices.category) ?? rows[0];
  const link = (row) =>
    el(
      "a",
      { href: linkWith({ category: row.category }), ariaCurrent: row === open ? "true" : null },
      id(row.category),
    );
  const columns = [
    ["Category", link],
    ["", (row) => bar(row.clicks, rows[0].clicks)],
    ["Clicks#", (row) => row.clicks],
    ["Orders#", (row) => row.orders],
    ["Payments#", (row) => row.payments],
  ];
  const sessions = table(
    [
      ["Session", (row) => id(row.session)],
      ["Clicks#", (row) => row.clicks],
    ],
    open.sessions,
  );
  return [
    section("Top categories", table(columns, rows)),
    section(
      ["Top sessions of category ", id(open.category)],
      open.sessions.length ? sessions : note("It has no clicks."),
    ),
  ];
}

function sample(rows) {
  const columns = [
    ["Session", (row) => id(row.session)],
    ["User", (row) => id(row.user)],
    ["Start", (row) => el("time", dateTime(row.start_time))],
    ["Length#", (row) => duration(row.seconds)],
    ["Steps#", (row) => row.steps],
    ["Searched for", (row) => id(row.search_keywords.join(", "))],
    ["Clicked categories", (row) => id(row.click_category_ids.join(", "))],
  ];
  const cut =
    rows.length > SAMPLE_SHOWN &&
    note(`The first ${SAMPLE_SHOWN} of ${number(rows.length)}. The API has them all.`);
  return rows.length > 0 && section("Random sample", table(columns, rows.slice(0, SAMPLE_SHOWN)), cut);
}
