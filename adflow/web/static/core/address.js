// All that is chosen on the page lives in the address after "#", so any state of it can be shared.
//
// A page that follows the clock also writes the day and hour that it shows into the address. This tab's
// history remembers that those are only pins, so it keeps following, while a copy of the address stays put.

const { useEffect, useLayoutEffect, useReducer } = preactHooks;

// These open the drawer over a page, and leave the page's listings where they are.
const OF_THE_DRAWER = ["user", "offence"];

const pins = {};

/** @returns {Record<string, string>} */
export function chosen() {
  const all = [...new URLSearchParams(location.hash.slice(1))];
  return Object.fromEntries(all.filter(([name]) => !history.state?.pinned?.includes(name)));
}

/** Draws the calling component again whenever the address changes. */
export function useAddress() {
  const [, redraw] = useReducer((count) => count + 1, 0);
  useLayoutEffect(() => addEventListener("hashchange", redraw), []);
  return chosen();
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

/** A page's address for the filters of /api/clicks. There `user` would open the drawer, so it is `of`. */
export const linkFiltered = (page, filters) => {
  const { user, valid, invalid, ...others } = filters;
  return `#${query({ page, ...others, of: user, only: invalid ? "invalid" : valid && "valid" })}`;
};

/**
 * The page is drawn again before the next event. So the press that makes a field lose its focus already
 * finds links and downloads that have the field's text.
 */
export function choose(changes, { replace = false } = {}) {
  const link = linkWith(changes);
  if (link === `#${query(chosen())}`) return;
  history[replace ? "replaceState" : "pushState"](null, "", link);
  dispatchEvent(new Event("hashchange"));
}

/** The whole address of exactly this view. */
export const exactLink = () => new URL(`#${query({ ...pins, ...chosen() })}`, location.href).href;

/** Records a choice that the page has made by itself. A bare page stays bare, so a bookmark of it is live. */
export function usePin(name, value) {
  useEffect(() => {
    pins[name] = value;
    const own = chosen();
    if (Object.keys(own).some((each) => each !== "page") && exactLink() !== location.href)
      history.replaceState({ pinned: Object.keys(pins).filter((each) => !(each in own)) }, "", exactLink());
    return () => void delete pins[name];
  });
}

/** The days that a page is on: a range, a month or one day. */
export function daysOf(choices) {
  const { from, to, month, day } = choices;
  if (from || to) return { from, to };
  return month ? { month } : { day };
}

export function monthAsRange(month) {
  const lastDay = new Date(Date.UTC(Number(month.slice(0, 4)), Number(month.slice(5)), 0)).getUTCDate();
  return { from: `${month}-01`, to: `${month}-${lastDay}` };
}
