// A card that keeps one answer on screen. It never shows old numbers as if they were new.

import { el, fill } from "./dom.js";
import { moment, now } from "./format.js";
import { Poll } from "./poll.js";

export class Panel {
  #body = el(".body");
  #problem = el("p.problem", { role: "alert", hidden: true });
  #controls = el(".controls");
  #question;
  #drawn;
  #answer;
  #answeredMs;

  /**
   * ask(choices) picks what the request depends on, load(question) fetches the answer, and
   * draw(answer, choices) gives its elements. controls(choices) gives those beside the title, always
   * as many. `everyMs` and `isLast` are the Poll's.
   */
  constructor({ title, hint, ask = () => ({}), load, draw, controls = () => [], ...pace }) {
    Object.assign(this, { ask, draw, controls });
    const head = el("header", el("div", el("h2", title), hint && el("p.muted", hint)), this.#controls);
    this.element = el("section.panel", { ariaLabel: title }, head, this.#problem, this.#body);
    this.poll = new Poll({
      load: () => load(JSON.parse(this.#question)),
      onAnswer: (answer) => this.#accept(answer),
      onError: (error) => this.#fail(error),
      ...pace,
    });
  }

  /** Called whenever the page's choices change. */
  show(choices) {
    this.choices = choices;
    keepingFocus(this.#controls, () => this.#drawControls(this.controls(choices)));
    const question = JSON.stringify(this.ask(choices));
    // Links hold the choices, so they are drawn again even for the same answer.
    this.#drawn = null;
    if (question === this.#question) return this.#answer && this.#redraw();
    this.#question = question;
    this.#answer = null;
    this.#problem.hidden = true;
    this.element.ariaBusy = "true";
    if (!this.#body.hasChildNodes()) fill(this.#body, el("p.empty", "Loading…"));
    this.poll.now();
  }

  stop() {
    this.poll.stop();
  }

  /** An input that is being typed in stays, or a date would lose its caret at each key. */
  #drawControls(controls) {
    const typedIn = this.#controls.querySelector("input:focus");
    if (!typedIn) return fill(this.#controls, controls);
    [...this.#controls.children].forEach((old, index) => {
      if (!old.contains(typedIn)) return old.replaceWith(controls[index]);
      const { value } = controls[index].querySelector("input");
      if (value !== typedIn.value) typedIn.value = value;
    });
  }

  #accept(answer) {
    [this.#answer, this.#answeredMs] = [answer, now()];
    this.#problem.hidden = true;
    this.element.ariaBusy = null;
    this.element.classList.remove("stale");
    const selection = getSelection();
    const beingCopied = !selection.isCollapsed && this.#body.contains(selection.anchorNode);
    const beingPressed = this.#body.matches(":active");
    if (!this.#drawn || !(beingCopied || beingPressed)) this.#redraw();
  }

  #redraw() {
    const content = JSON.stringify({ ...this.#answer, as_of: null });
    if (content === this.#drawn) return;
    keepingFocus(this.#body, () => {
      const scrolled = [...this.#body.querySelectorAll(".scroll")].map((box) => [
        box.scrollLeft,
        box.scrollTop,
      ]);
      const drawn = this.draw(this.#answer, this.choices);
      // A panel that updates its elements in place gives the same one each time.
      if (drawn !== this.#body.firstChild) fill(this.#body, drawn);
      this.#body
        .querySelectorAll(".scroll")
        .forEach((box, index) => box.scrollTo(...(scrolled[index] ?? [0, 0])));
    });
    this.#drawn = content;
  }

  #fail(error) {
    const age = this.#answer ? `Not updated since ${moment(this.#answeredMs)}. ` : "";
    if (!this.#answer) fill(this.#body);
    this.#problem.textContent = age + error.message;
    this.#problem.hidden = false;
    this.element.ariaBusy = null;
    this.element.classList.add("stale");
  }
}

function keepingFocus(container, change) {
  const stops = () => [...container.querySelectorAll("a, button, input, select")];
  const index = stops().indexOf(document.activeElement);
  change();
  if (!container.contains(document.activeElement)) stops()[index]?.focus({ preventScroll: true });
}
