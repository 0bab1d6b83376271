// A text area with numbered lines, whose text outlives a reload of its tab.

import { el } from "./dom.js";

export class Editor {
  #numbers = el("pre.numbers", { ariaHidden: "true" });
  #area;
  #key;

  /** onEdit is called when a person changes the text. */
  constructor({ label, key, onEdit }) {
    this.#key = key;
    this.#area = el("textarea", { ariaLabel: label, wrap: "off", spellcheck: false, autocapitalize: "off" });
    this.#area.onscroll = () => (this.#numbers.scrollTop = this.#area.scrollTop);
    this.#area.oninput = () => {
      this.#number();
      onEdit();
    };
    this.element = el(".editor", this.#numbers, this.#area);
  }

  get text() {
    return this.#area.value;
  }

  set text(text) {
    this.#area.value = text;
    this.#number();
  }

  /** The text and what `keep` stored beside it, or null. */
  get kept() {
    return JSON.parse(sessionStorage.getItem(this.#key));
  }

  /** Null drops what was kept. */
  keep(beside) {
    sessionStorage.removeItem(this.#key);
    try {
      if (beside) sessionStorage.setItem(this.#key, JSON.stringify({ ...beside, text: this.text }));
    } catch {
      // A text that is too large to keep is also too large to apply, and the worker says so.
    }
  }

  /** Selects a line, counted from 1, and brings it into view. */
  point(line) {
    const lines = this.text.split("\n");
    const start = lines.slice(0, line - 1).reduce((at, text) => at + text.length + 1, 0);
    this.#area.focus();
    this.#area.setSelectionRange(start, start + (lines[line - 1]?.length ?? 0));
    this.#area.scrollTop = (line - 5) * parseFloat(getComputedStyle(this.#area).lineHeight);
  }

  #number() {
    const numbers = this.text.split("\n").map((_, at) => at + 1);
    // The blank lines make up for the text area's scroll bar.
    this.#numbers.textContent = `${numbers.join("\n")}\n\n\n`;
  }
}
