// One day's publishers, by the share of their clicks that is invalid.

import { get } from "../core/api.js";
import { clicksLink } from "../core/click-links.js";
import { el } from "../core/dom.js";
import { percent } from "../core/format.js";
import { linkToPage } from "../core/link.js";
import { Listing } from "../core/listing.js";
import { Panel } from "../core/panel.js";
import { id, note } from "../core/widgets.js";
import { noClicks } from "./top-ads.js";

// Below this, one click moves a share by more than a point.
const FEW_CLICKS = 100;

/** A share of few clicks is marked, so that 1 of 2 does not read as half of the traffic. */
export const invalidShare = ({ invalid, gross }) =>
  gross < FEW_CLICKS
    ? el("span.quiet", { title: "Too few clicks to tell" }, `${percent(invalid, gross)}*`)
    : percent(invalid, gross);

export const fewClicks = (rows) =>
  rows.some((row) => row.gross < FEW_CLICKS) &&
  note(`* Under ${FEW_CLICKS} clicks, so the share says little.`);

export function publishers() {
  const listing = new Listing({
    name: "publishers",
    noun: "publisher",
    sort: "-invalid_share",
    size: 10,
    paging: "offset",
  });
  return new Panel({
    title: "Publishers",
    hint: "By the share of their clicks that is invalid",
    ask: ({ day }) => ({ day, by: "publisher", ...listing.ask() }),
    load: (question) => (question.day ? get("counts", question) : { days: [], expired: [] }),
    draw(answer, { day }, question) {
      if (!answer.days.length) return noClicks(answer, { day });
      const { counts: rows, total, totals } = answer;
      const reasons = ({ publisher }) =>
        el("a", { href: linkToPage("counts", { day, publisher, by: "reason" }) }, id(publisher));
      const columns = [
        ["Publisher", reasons, "publisher"],
        ["Clicks#", ({ gross, publisher }) => clicksLink(gross, { day, publisher }), "gross"],
        [
          "Invalid#",
          ({ invalid, publisher }) => clicksLink(invalid, { day, publisher, invalid: true }),
          "invalid",
        ],
        ["Share#", invalidShare, "invalid_share"],
      ];
      const footer = {
        Publisher: "In all",
        Clicks: totals.gross,
        Invalid: totals.invalid,
        Share: invalidShare(totals),
      };
      const download = { path: "counts", list: "counts", question };
      return [el(".publishers", listing.draw({ columns, rows, total, footer, download })), fewClicks(rows)];
    },
  });
}
