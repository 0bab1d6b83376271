// Asks again and again, one request at a time, and not at all while the tab is hidden.

const EVERY_MS = 3000;
// A slow answer is asked for less often, so an open dashboard never keeps a worker busy.
const REST_PER_ANSWER_TIME = 5;
const LONGEST_BACK_OFF_MS = 15_000;

export class Poll {
  #timer;
  #turn = 0;

  /**
   * `load` gives a promise. Its outcome goes to `onAnswer` or `onError`, unless a newer one was asked for.
   * Asking ends with an answer that `isLast`.
   */
  constructor({ load, onAnswer, onError, everyMs = EVERY_MS, isLast = () => false }) {
    Object.assign(this, { load, onAnswer, onError, everyMs, isLast });
  }

  now = async () => {
    this.stop();
    const turn = this.#turn;
    if (document.hidden) return document.addEventListener("visibilitychange", this.now);
    const started = performance.now();
    try {
      const answer = await this.load();
      if (turn === this.#turn) this.onAnswer(answer);
      if (this.isLast(answer)) return;
    } catch (error) {
      if (turn === this.#turn) this.onError(error);
    }
    const backOffMs = Math.min(REST_PER_ANSWER_TIME * (performance.now() - started), LONGEST_BACK_OFF_MS);
    if (turn === this.#turn) this.#timer = setTimeout(this.now, Math.max(this.everyMs, backOffMs));
  };

  stop() {
    this.#turn++;
    clearTimeout(this.#timer);
    document.removeEventListener("visibilitychange", this.now);
  }
}
