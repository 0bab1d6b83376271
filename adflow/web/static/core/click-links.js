// Links from any figure to the single clicks that it counts.

import { el } from "./dom.js";
import { number } from "./format.js";
import { query } from "./link.js";

/** `filters` are those of /api/clicks. In an address, `user` would open the drawer, so it is `of` there. */
export const linkToClicks = ({ user, invalid, ...filters }) =>
  `#${query({ page: "clicks", ...filters, of: user, only: invalid ? "invalid" : null })}`;

export const clicksLink = (count, filters) =>
  count ? el("a", { href: linkToClicks(filters), title: "Show these clicks" }, number(count)) : "0";
