// On every page: whether the numbers are live, and a banner when something needs attention.

import { get } from "../core/api.js";
import { el, fill } from "../core/dom.js";
import { duration, secondsSince, timeOfDay, zoneName } from "../core/format.js";
import { Poll } from "../core/poll.js";
import { troubles } from "../core/status.js";

const LIVE_WITHIN_S = 15;

export function watchPulse(pulse, alarm) {
  function draw(tone, state, detail, [first, ...others]) {
    pulse.className = `pulse ${tone}`;
    fill(pulse, state, detail && el("span.detail", ` · ${detail}`));
    alarm.hidden = !first;
    const text = first ? first + (others.length ? ` (and ${others.length} more, under Health)` : "") : "";
    // A screen reader announces each change.
    if (text !== alarm.textContent) alarm.textContent = text;
  }

  function onAnswer({ status, as_of: asOf }) {
    const found = troubles(status);
    if (!status.ready) return draw("bad", "Not ready", null, found);
    if (!asOf) return draw("warn", "Catching up", null, found);
    const [ageS, detail] = [secondsSince(asOf), `${timeOfDay(asOf)} ${zoneName()}`];
    if (ageS > LIVE_WITHIN_S) return draw("warn", `${duration(ageS)} behind`, detail, found);
    draw("good", "Live", detail, found);
  }

  const onError = ({ message }) => draw("bad", "Offline", null, [`${message}. The page keeps trying.`]);
  new Poll({ load: () => get("status"), onAnswer, onError }).now();
}
