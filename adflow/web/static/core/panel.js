// A card that keeps one answer on screen. It never shows old numbers as if they were new.

import { commands } from "./commands.js";
import { el, fill } from "./dom.js";
import { moment, now } from "./format.js";
import { pin } from "./link.js";
import { Poll } from "./poll.js";
import { afterPress } from "./press.js";
import { keepingFocus, keepingScroll, replaceControls } from "./redraw.js";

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
   * draw(answer, choices, question) gives its elements. controls(choices) gives those beside the title,
   * always as many. pins(answer) gives the choices with which a link would show the same later, for a
   * panel that follows the clock. `everyMs` and `isLast` are the Poll's.
   */
  constructor({
    title,
    hint,
    ask = () => ({}),
    load,
    draw,
    controls = () => [],
    pins = () => ({}),
    ...pace
  }) {
    Object.assign(this, { ask, draw, controls, pins });
    const head = el("header", el("div", el("h2", title), hint && el("p.muted", hint)), this.#controls);
    this.element = el("section.panel", { ariaLabel: title, tabIndex: -1 }, head, this.#problem, this.#body);
    this.poll = new Poll({
      load: () => load(JSON.parse(this.#question)),
      onAnswer: (answer) => this.#accept(answer),
      onError: (error) => this.#fail(error),
      ...pace,
    });
    commands.addEventListener("applied", this.poll.now);
  }

  /** Called whenever the page's choices change. */
  show(choices) {
    this.choices = choices;
    keepingFocus(this.#controls, () => replaceControls(this.#controls, this.controls(choices)));
    const question = JSON.stringify(this.ask(choices));
    // Links hold the choices, so they are drawn again even for the same answer.
    this.#drawn = null;
    if (question === this.#question) return this.#redraw();
    this.#question = question;
    this.#answer = null;
    this.#problem.hidden = true;
    this.element.ariaBusy = "true";
    if (!this.#body.hasChildNodes()) fill(this.#body, el("p.empty", "Loading…"));
    this.poll.now();
  }

  stop() {
    this.poll.stop();
    commands.removeEventListener("applied", this.poll.now);
    this.#answer = null;
  }

  #accept(answer) {
    [this.#answer, this.#answeredMs] = [answer, now()];
    this.#problem.hidden = true;
    this.element.ariaBusy = null;
    this.element.classList.remove("stale");
    const selection = getSelection();
    const beingCopied = !selection.isCollapsed && this.#body.contains(selection.anchorNode);
    if (!this.#drawn || !beingCopied) afterPress(this.#redraw);
  }

  #redraw = () => {
    const content = JSON.stringify({ ...this.#answer, as_of: null });
    if (!this.#answer || content === this.#drawn) return;
    const draw = () => {
      const drawn = this.draw(this.#answer, this.choices, JSON.parse(this.#question));
      // A panel that updates its elements in place gives the same one each time.
      if (drawn !== this.#body.firstChild) fill(this.#body, drawn);
    };
    keepingFocus(this.#body, () => keepingScroll(this.#body, draw));
    this.#drawn = content;
    pin(this.pins(this.#answer));
  };

  /** The API starts a message with the parameter at fault, which a person knows by its field's label. */
  #inOwnWords(message) {
    return message.replace(/^(\w+): (.)/, (_, name, first) => {
      const label = this.#controls.querySelector(`label:has([name="${name}"])`)?.firstChild.textContent;
      return label ? `${label}: ${first}` : first.toUpperCase();
    });
  }

  #fail(error) {
    const age = this.#answer ? `Not updated since ${moment(this.#answeredMs)}. ` : "";
    if (!this.#answer) keepingFocus(this.#body, () => fill(this.#body));
    this.#problem.textContent = age + this.#inOwnWords(error.message);
    this.#problem.hidden = false;
    this.element.ariaBusy = null;
    this.element.classList.add("stale");
  }
}
