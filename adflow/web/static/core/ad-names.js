// The one way to show an ad: by its id at once, and by its name as soon as that is known.

import { get } from "./api.js";
import { el, fill } from "./dom.js";
import { query } from "./link.js";
import { afterPress } from "./press.js";
import { id } from "./widgets.js";

// The route's limit, and what fits into a request's first line with room for one more id.
const [MOST_ADS, MOST_CHARACTERS] = [100, 4000];
// An open day takes other names when the workers restart with another ads file.
const FRESH_MS = 60_000;
const MOST_REMEMBERED = 20_000;

// By days and ad: {name, answer, askedMs}.
const known = new Map();
// By days: the request that still takes more ads.
const gathering = new Map();

/**
 * `days` is {day} or {from, to}, since a name can change; with neither it is the newest name.
 * `prefix` comes before the id of an ad that has no name.
 */
export function adName(ad, { day, from, to } = {}, prefix = "") {
  const entry = lookUp(ad, from || to ? { from, to } : { day });
  const element = el("span.ad", label(ad, entry.name, prefix));
  const shown = entry.name;
  entry.answer.then(
    () => entry.name !== shown && afterPress(() => fill(element, label(ad, entry.name, prefix))),
  );
  return element;
}

export const label = (ad, name, prefix = "") =>
  name ? [id(name), " ", el("span.quiet", "(", id(ad), ")")] : [prefix, id(ad)];

function lookUp(ad, days) {
  if (known.size > MOST_REMEMBERED) known.clear();
  const key = query({ ...days, ad });
  if (!known.has(key)) known.set(key, { name: null, askedMs: -Infinity });
  const entry = known.get(key);
  if (performance.now() - entry.askedMs < FRESH_MS) return entry;
  entry.askedMs = performance.now();
  entry.answer = ask(ad, days).then(
    ({ ads }) => (entry.name = ads.find((row) => row.ad === ad)?.name ?? null),
    // The id is still right, and the next drawing asks again.
    () => (entry.askedMs = -Infinity),
  );
  return entry;
}

/** The ads of one drawing share a request. */
function ask(ad, days) {
  const key = query(days);
  let request = gathering.get(key);
  if (!request || request.ads.length === MOST_ADS || query({ ad: request.ads }).length > MOST_CHARACTERS) {
    const ads = [];
    const answer = Promise.resolve().then(() => {
      gathering.delete(key);
      return get("ads", { ...days, ad: ads });
    });
    gathering.set(key, (request = { ads, answer }));
  }
  request.ads.push(ad);
  return request.answer;
}
