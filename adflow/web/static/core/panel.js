// Cards, and how they show an answer: current, stale, failed or empty.

import { button, inOwnWords } from "./controls.js";
import { dateTime, moment, nameDays, zoneName } from "./format.js";
import { badge, code, empty, html, note, problem, withCode } from "./widgets.js";

export const box = (classes, ...content) => html`<div class=${classes}>${content}</div>`;

export const section = (title, ...content) => box("stack", html`<h3>${title}</h3>`, content);

/** @param {{title: string, hint?: any, controls?: any, classes?: string, isBusy?: boolean}} heading */
export const card = ({ title, hint, controls, classes = "", isBusy }, ...content) => html`
  <section class="panel ${classes}" aria-label=${title} aria-busy=${isBusy || undefined}>
    <header>
      <div><h2>${title}</h2>${hint && html`<p class="muted">${hint}</p>`}</div>
      ${box("controls", controls)}
    </header>
    ${content}
  </section>`;

/**
 * A card that shows a reading, and never shows old numbers as if they were new.
 * @param {object} options
 * @param {string} options.title
 * @param {import("./api.js").Reading} options.reading
 * @param {(answer: any, asked: any) => any} options.draw
 * @param {any} [options.hint]
 * @param {any} [options.controls]
 * @param {any} [options.idle] What is shown while nothing is asked.
 * @param {string} [options.classes]
 */
export const panel = ({ reading, draw, idle, ...heading }) =>
  card({ ...heading, isBusy: reading.isBusy }, readingOf(reading, draw, idle));

/** @param {import("./api.js").Reading} reading */
export function readingOf(reading, draw, idle = false) {
  const { answer, asked, error, checkedMs, isBusy } = reading;
  const age = answer && checkedMs ? `Not updated since ${moment(checkedMs)}. ` : "";
  const lacking = !error && (isBusy ? empty("Loading…") : idle);
  return [
    error && problem(age, withCode(inOwnWords(error.message))),
    box(error ? "body faded" : "body", answer ? [freshness(reading), draw(answer, asked)] : lacking),
  ];
}

/** A dear answer has this line from the start, so its rows do not move when it turns stale. */
function freshness(reading) {
  const { readMs, isStale, isDear, refresh } = reading;
  if (!isDear && !isStale) return null;
  return html`
    <p class="note freshness">
      Read at ${dateTime(readMs)}, ${zoneName()}.${" "}
      ${isStale && [badge("Stale", "warn"), " It may have changed since. ", button("Refresh", refresh)]}
    </p>`;
}

export const gone = (days = []) =>
  days.length > 0 && note(`The detail of ${nameDays(days)} has expired, and is left out.`);

/** Why an answer covers no day. */
export function noClicks({ expired = [] }, asked) {
  if (expired.length)
    return empty(`The results of ${nameDays(expired)} have expired here. MySQL keeps them.`);
  if (asked.day) return empty(`No clicks on ${asked.day}.`);
  if (asked.from || asked.to || asked.month) return empty("No clicks on these days.");
  return empty("No clicks yet. Send some with ", code("adflow feed clicks FILE"), ".");
}
