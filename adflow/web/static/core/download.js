// Saves a list of the API as a CSV file. Nothing is saved unless all of it has come.

import { getFile } from "./api.js";
import { el } from "./dom.js";

// What pages a listing, and so has no part in its file's name.
const UNNAMED = ["limit", "offset", "cursor", "sort"];

/** One lasts as long as its panel, so a download in progress outlives the panel's refreshes. */
export class Download {
  #button = el("button", { type: "button", onclick: () => this.#save() }, "Download CSV");
  #problem = el("span.problem", { role: "alert", hidden: true });
  #element = el("span.download", this.#problem, this.#button);
  #source;

  /** The button for the rows under the key `list` of the route `path`, asked with `question`. */
  of({ path, list, question = {} }) {
    this.#source = { path, list, question };
    return this.#element;
  }

  async #save() {
    if (this.#button.ariaDisabled) return;
    const { path, list, question } = this.#source;
    Object.assign(this.#button, { ariaDisabled: "true", textContent: "Downloading…" });
    this.#problem.hidden = true;
    try {
      const { blob, name } = await getFile(path, { ...question, csv: list });
      const href = URL.createObjectURL(blob);
      el("a", { href, download: fileName(name, question) }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
    } catch (error) {
      Object.assign(this.#problem, { hidden: false, textContent: `Nothing was saved. ${error.message}` });
    }
    Object.assign(this.#button, { ariaDisabled: null, textContent: "Download CSV" });
  }
}

function fileName(name, question) {
  const filters = Object.entries(question).filter(([key, value]) => value && !UNNAMED.includes(key));
  return `${[name, ...filters.flat()].join("-").slice(0, 120)}.csv`;
}
