// On every page: whether the numbers are live, and a banner when something needs attention.

import { get } from "../core/api.js";
import { el, fill } from "../core/dom.js";
import { duration, secondsSince, timeOfDay, zoneName } from "../core/format.js";
import { Poll } from "../core/poll.js";
import { outages, warnings } from "../core/status.js";

const LIVE_WITHIN_S = 15;
const OUTAGES_SHOWN = 3;

export function watchPulse(pulse, alarm) {
  /** Outages come first, and a warning never takes the place of one. */
  function draw(tone, state, detail, stopped, warned = []) {
    pulse.className = `pulse ${tone}`;
    fill(pulse, state, detail && el("span.detail", ` · ${detail}`));
    const lines = [...stopped.slice(0, OUTAGES_SHOWN), ...warned.slice(0, 1)];
    const more = stopped.length + warned.length - lines.length;
    if (more) lines.push(`And ${more} more, under Health.`);
    Object.assign(alarm, { hidden: !lines.length, className: stopped.length ? "alarm bad" : "alarm warn" });
    // A screen reader announces each change.
    if (lines.join("") !== alarm.textContent) fill(alarm, ...lines.map((line) => el("p", line)));
  }

  function onAnswer({ status, as_of: asOf }) {
    const found = [outages(status), warnings(status)];
    if (!status.ready) return draw("bad", "Not ready", null, ...found);
    if (!asOf) return draw("warn", "Catching up", null, ...found);
    const [ageS, detail] = [secondsSince(asOf), `${timeOfDay(asOf)} ${zoneName()}`];
    if (ageS > LIVE_WITHIN_S) return draw("warn", `${duration(ageS)} behind`, detail, ...found);
    draw("good", "Live", detail, ...found);
  }

  const onError = ({ message }) => draw("bad", "Offline", null, [`${message}. The page keeps trying.`]);
  new Poll({ load: () => get("status"), onAnswer, onError }).now();
}
