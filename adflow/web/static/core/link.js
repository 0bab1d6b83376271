// All that is chosen on the page lives in the address after "#", so any state of it can be shared.

export const chosen = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

export function query(values) {
  const given = Object.entries(values).filter(([, value]) => value != null && value !== "");
  return new URLSearchParams(given).toString();
}

/** The address of this page with some choices changed. Null clears one. */
export const linkWith = (changes) => `#${query({ ...chosen(), ...changes })}`;

/** The address of another page, on the same day. */
export const linkToPage = (page, choices = {}) => `#${query({ page, day: chosen().day, ...choices })}`;

export function choose(changes) {
  location.hash = linkWith(changes);
}
