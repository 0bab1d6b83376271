// Amounts are exact decimals in text, and never pass through a float.

const PLACES = 6;

/** Whole millionths as digits, which a Listing sorts by their value. */
export function micros(amount) {
  const [whole, part = ""] = amount.split(".");
  return String(BigInt(whole + part.padEnd(PLACES, "0")));
}

/** Padded to `places`, so that the points of a column line up. No digit is ever dropped. */
export function money(amount, places = 2) {
  const [whole, part = ""] = amount.split(".");
  return `${whole.replace(/\B(?=(\d{3})+$)/g, ",")}.${part.padEnd(places, "0")}`;
}

export const placesOf = (amounts) =>
  amounts.reduce((most, amount) => Math.max(most, amount.split(".")[1]?.length ?? 0), 2);
