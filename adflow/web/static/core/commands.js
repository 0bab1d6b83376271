// Sends an operator's command until its outcome is known, and tells the panels when one has taken effect.

import { post } from "./api.js";

const SLOW_MS = 3000;
const RETRY_MS = 2000;
const NOT_CONFIRMED = "Not confirmed: the command may still take effect. This page keeps sending it";

/** Fires "applied". */
export const commands = new EventTarget();

export const sendCommand = (path, reason, onNews) =>
  sendUntilKnown(path, { reason }, onNews, ({ command }) => command.settled);

/**
 * Gives the settled answer, and calls onNews(text) on the way. It throws only when the command is refused,
 * and so has had no effect. Every try has the same id, so the command is applied once.
 */
export async function sendUntilKnown(path, body, onNews, isSettled) {
  const id = crypto.getRandomValues(new Uint32Array(4)).join("-");
  let mayHaveArrived = false;
  for (;;) {
    const slow = setTimeout(() => mayHaveArrived || onNews(`${NOT_CONFIRMED}.`), SLOW_MS);
    try {
      const answer = await post(path, { ...body, id });
      commands.dispatchEvent(new Event("applied"));
      if (isSettled(answer)) return answer;
      onNews(answer.summary.join(" "));
    } catch (error) {
      if (error.status < 500 && error.status !== 429) {
        if (mayHaveArrived) error.message += ". An earlier try may have taken effect: see the history.";
        throw error;
      }
      onNews(
        `${NOT_CONFIRMED}, since ${error.status ? "the workers have not applied it" : "no answer came"}.`,
      );
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    } finally {
      clearTimeout(slow);
    }
    mayHaveArrived = true;
  }
}
