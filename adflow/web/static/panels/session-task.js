// The form that starts a session task. The task's id goes into the address, so its results can be shared.

import { post } from "../core/api.js";
import { el } from "../core/dom.js";
import { choose } from "../core/link.js";

const DAY = { type: "date" };
const WHOLE = { type: "number", min: 0 };
const LIST = { placeholder: "a, b" };
const FIELDS = [
  ["startDate", "First day", DAY],
  ["endDate", "Last day", DAY],
  ["startAge", "Youngest", WHOLE],
  ["endAge", "Oldest", WHOLE],
  ["sex", "Sex", {}],
  ["professionals", "Professions", LIST],
  ["cities", "Users' cities", LIST],
  ["keywords", "Searched for", LIST],
  ["categoryIds", "Clicked categories", LIST],
  ["sampleSize", "Sample size", { ...WHOLE, placeholder: "100" }],
  ["seed", "Seed", { placeholder: "0" }],
];

export class SessionTask {
  #run = el("button.primary", "Run the task");
  #problem = el("p.problem", { role: "alert", hidden: true });
  #isEdited = false;
  #form = el(
    "form.fields",
    { onsubmit: (event) => this.#submit(event), oninput: () => (this.#isEdited = true) },
    FIELDS.map(([name, label, properties]) => el("label.field", label, el("input", { name, ...properties }))),
    this.#run,
  );

  element = el(
    "section.panel",
    { ariaLabel: "Session task" },
    el("header", el("div", el("h2", "Session task"), el("p.muted", "An empty field is no filter"))),
    this.#problem,
    this.#form,
  );

  /** Put a finished task's filters in the form, unless the next one is being typed. */
  recall = (task) => {
    if (this.#isEdited) return;
    for (const [name] of FIELDS) this.#form.elements[name].value = [task[name] ?? []].flat().join(", ");
  };

  // The form depends on no choice, and asks for nothing by itself.
  show() {}
  stop() {}

  async #submit(event) {
    event.preventDefault();
    [this.#run.disabled, this.#problem.hidden] = [true, true];
    try {
      const started = await post("sessions/start", Object.fromEntries(new FormData(this.#form)));
      this.#isEdited = false;
      choose({ task: started.task_id });
    } catch (error) {
      [this.#problem.textContent, this.#problem.hidden] = [error.message, false];
    }
    this.#run.disabled = false;
  }
}
