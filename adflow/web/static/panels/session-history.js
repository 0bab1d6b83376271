// The session tasks that have been run, by anyone.

import { get } from "../core/api.js";
import { el } from "../core/dom.js";
import { linkWith } from "../core/link.js";
import { Listing } from "../core/listing.js";
import { Panel } from "../core/panel.js";
import { badge, time } from "../core/widgets.js";
import { describeTask } from "./session-task.js";

function state(row) {
  if (row.state !== "done") return badge(row.state, row.state === "failed" ? "bad" : "plain");
  return row.newer_records > 0 ? badge("stale", "warn") : badge("done", "good");
}

export function sessionHistory() {
  const listing = new Listing({ name: "tasks", noun: "task", size: 10, paging: "offset" });
  return new Panel({
    title: "Earlier tasks",
    hint: "The newest first",
    // The chosen task is no parameter, but a new one should be listed at once.
    ask: ({ task }) => ({ task, page: listing.ask() }),
    load: ({ page }) => get("sessions", page),
    draw({ tasks: rows, total }, choices) {
      const link = (row) => {
        const href = linkWith({ task: row.task_id, category: null, "tasks.page": choices["tasks.page"] });
        const ariaCurrent = row.task_id === choices.task ? "true" : null;
        return el("a", { href, ariaCurrent, onclick: () => scrollTo(0, 0) }, time(row.time_ms));
      };
      const columns = [
        ["Run at", link],
        ["Filters", (row) => row.task && describeTask(row.task)],
        ["Sessions#", (row) => row.sessions],
        ["State#", state],
      ];
      const download = { path: "sessions", list: "tasks" };
      return listing.draw({ columns, rows, total, download, none: "No task has been run." });
    },
  });
}
