// All that is chosen on the page lives in the address after "#", so any state of it can be shared.
//
// A page that follows the clock also writes the day and hour that it shows into the address. This tab's
// history remembers that those are only pins, so it keeps following, while a copy of the address stays put.

// These open the drawer over a page, and leave the page's listings where they are.
const OF_THE_DRAWER = ["user", "offence"];

let pins = {};

export function chosen() {
  const all = [...new URLSearchParams(location.hash.slice(1))];
  return Object.fromEntries(all.filter(([name]) => !history.state?.pinned?.includes(name)));
}

/** An array repeats its name. Empty values are left out. */
export function query(values) {
  const pairs = Object.entries(values).flatMap(([name, value]) => [value].flat().map((each) => [name, each]));
  return new URLSearchParams(pairs.filter(([, value]) => value != null && value !== "")).toString();
}

/** The address of this page with some choices changed. Null clears one. Other rows start on a first page. */
export function linkWith(changes) {
  const names = Object.keys(changes).filter((name) => !name.includes("."));
  const otherRows = names.some((name) => !OF_THE_DRAWER.includes(name));
  const isOutdated = (name) =>
    (otherRows && name.endsWith(".page")) || ("user" in changes && name.startsWith("user."));
  const kept = Object.entries(chosen()).filter(([name]) => !isOutdated(name));
  return `#${query({ ...Object.fromEntries(kept), ...changes })}`;
}

/** The address of another page, on the same day. */
export const linkToPage = (page, choices = {}) => `#${query({ page, day: chosen().day, ...choices })}`;

export function choose(changes) {
  const link = linkWith(changes);
  if (link !== `#${query(chosen())}`) location.hash = link;
}

/** The whole address of exactly this view. */
export const exactLink = () => new URL(`#${query({ ...pins, ...chosen() })}`, location).href;

/** Record the choices that the page has made by itself. A bare page stays bare, so a bookmark of it is live. */
export function pin(choices) {
  pins = { ...pins, ...choices };
  const own = chosen();
  if (Object.keys(own).every((name) => name === "page") || exactLink() === location.href) return;
  history.replaceState({ pinned: Object.keys(pins).filter((name) => !(name in own)) }, "", exactLink());
}

export function clearPins() {
  pins = {};
}
