// The choice of a day. With none chosen, the page follows the newest day that has clicks.

import { get } from "../core/api.js";
import { el, fill } from "../core/dom.js";
import { choose, chosen } from "../core/link.js";
import { Poll } from "../core/poll.js";
import { afterPress } from "../core/press.js";

/** Calls show(newestDay) once the days have been asked for, and again when it or the address changes. */
export function watchDays(container, show) {
  const onchange = ({ target }) => choose({ day: target.value, end: null });
  const select = el("select", { ariaLabel: "Day", onchange });
  let days;

  function draw() {
    const { day = "" } = chosen();
    const newest = days[0]?.[0];
    const options = new Map([["", newest ? `Newest: ${newest}` : "No day yet"], ...days]);
    if (!options.has(day)) options.set(day, day);
    fill(
      select,
      [...options].map(([value, label]) => el("option", { value, selected: value === day }, label)),
    );
    show(newest);
  }

  function accept(rows) {
    const listed = rows.map(({ day, final }) => [day, final ? `${day} (final)` : day]).reverse();
    if (String(listed) === String(days)) return;
    days = listed;
    afterPress(draw);
  }

  fill(container, select);
  addEventListener("hashchange", () => days && afterPress(draw));
  // On a failure the panels are shown all the same, and each says what is wrong.
  new Poll({
    load: () => get("days"),
    onAnswer: (answer) => accept(answer.days),
    onError: () => days ?? accept([]),
  }).now();
}
