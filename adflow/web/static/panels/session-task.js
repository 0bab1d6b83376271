// The form that starts a session task. The task's id goes into the address, so its results can be shared.

import { post } from "../core/api.js";
import { el } from "../core/dom.js";
import { choose } from "../core/link.js";
import { id } from "../core/widgets.js";

const DAY = { type: "date" };
const WHOLE = { type: "number", min: 0 };
const LIST = { placeholder: "a, b" };
const OF_THE_SAMPLE = ["sampleSize", "seed"];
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

/** The task's filters and sample, under the form's labels. */
export function describeTask(task) {
  const given = FIELDS.filter(([name]) => name in task);
  const parts = given.map(([name, label]) => [`${label}: `, id([task[name]].flat().join(", "))]);
  if (given.every(([name]) => OF_THE_SAMPLE.includes(name))) parts.unshift("No filter");
  return parts.map((part, at) => [at > 0 && " · ", part]);
}

/** The API names a field by its key. Quoted text is what was typed, and stays. */
function withLabels(message) {
  const labels = new Map(FIELDS.map(([name, label]) => [name, label]));
  return message.replace(/^task: /, "").replace(/'[^']*'|\w+/g, (word) => labels.get(word) ?? word);
}

export class SessionTask {
  #run = el("button.primary", "Run the task");
  #problem = el("p.problem", { role: "alert", hidden: true });
  #isEdited = false;
  #task;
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

  /** Another task, as after the browser's Back, brings its own filters. */
  show({ task }) {
    if (task !== this.#task) [this.#task, this.#isEdited] = [task, false];
  }

  stop() {}

  async #submit(event) {
    event.preventDefault();
    // A disabled button would lose the keyboard's focus.
    if (this.#run.ariaDisabled) return;
    [this.#run.ariaDisabled, this.#problem.hidden] = ["true", true];
    try {
      const started = await post("sessions/start", Object.fromEntries(new FormData(this.#form)));
      this.#isEdited = false;
      choose({ task: started.task_id, category: null });
    } catch (error) {
      [this.#problem.textContent, this.#problem.hidden] = [withLabels(error.message), false];
    }
    this.#run.ariaDisabled = null;
  }
}
