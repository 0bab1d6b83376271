// A panel for an answer that costs too much to poll. It is read once, and says when its days have changed since.

import { get } from "./api.js";
import { el } from "./dom.js";
import { dateTime, now, zoneName } from "./format.js";
import { Panel } from "./panel.js";
import { badge, note } from "./widgets.js";

export class Snapshot extends Panel {
  #read;
  #reading;

  /**
   * As a Panel, but read(question, onPart) fetches the result. It may show a part by onPart(part), which gives
   * false once nobody waits for the rest. draw also gets {isWhole, problem}.
   * The question names its days by `day`, or by `from` and `to`.
   * A question of null asks for nothing, and `idle` is shown.
   */
  constructor({ read, draw, idle, controls = () => [], ...options }) {
    const refresh = el("button", { type: "button", onclick: () => this.#refresh() }, "Refresh");
    super({
      ...options,
      load: (question) => (question ? this.#load(question) : this.#forget()),
      controls: (choices) => [...controls(choices), refresh],
      draw({ held, ...state }, choices, question) {
        refresh.hidden = !question;
        return question ? [describe(state), draw(held(), choices, question, state)] : idle;
      },
    });
    this.#read = read;
  }

  stop() {
    super.stop();
    this.#forget();
  }

  #forget() {
    this.#reading = null;
    return {};
  }

  #refresh() {
    this.#forget();
    this.element.ariaBusy = "true";
    this.poll.now();
  }

  async #load(question) {
    const key = JSON.stringify(question);
    if (this.#reading?.key !== key) this.#begin(key, question);
    const reading = this.#reading;
    await reading.first;
    const { result, error, steps, isWhole, readMs } = reading;
    // A failure that may pass by itself is tried again at the next poll.
    if (error && !(error.status < 429) && reading === this.#reading) this.#forget();
    if (!result) throw error;
    const isStale = isWhole && (await basisOf(question)) !== reading.basis;
    // The result is behind a function, so that the panel does not compare all of it at each poll.
    return { held: () => result, steps, isWhole, isStale, readMs, problem: error?.message };
  }

  #begin(key, question) {
    const reading = (this.#reading = { key, steps: 0, readMs: now() });
    reading.first = new Promise((resolve) => {
      const report = (news) => {
        Object.assign(reading, news);
        if (reading.steps++ > 0 && reading === this.#reading) this.poll.now();
        resolve();
        return reading === this.#reading;
      };
      const read = async () => {
        reading.basis = await basisOf(question);
        report({ result: await this.#read(question, (result) => report({ result })), isWhole: true });
      };
      read().catch((error) => report({ error }));
    });
  }
}

/** What a result rests on, in a form that is cheap to ask for. */
export async function basisOf({ day, from, to }) {
  const { days } = await get("days", { day, from, to });
  const rules = days.every(({ final }) => final) ? {} : await get("rules");
  return JSON.stringify([
    days.map((row) => [row.day, row.gross, row.invalid, row.final]),
    rules.version,
    rules.judged,
  ]);
}

/** The line is there from the start, so the rows do not move under the pointer when they turn stale. */
function describe({ readMs, isStale, problem }) {
  if (problem) return el("p.problem", { role: "alert" }, `This is only a part. ${problem}`);
  const stale = [" ", badge("Stale", "warn"), " These days have changed since."];
  return note(`Read at ${dateTime(readMs)}, ${zoneName()}.`, isStale && stale);
}
