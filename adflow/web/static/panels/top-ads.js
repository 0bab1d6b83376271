// One day's top ads. An area opens to its provinces, and a province to its counts.

import { adName } from "../core/ad-names.js";
import { get } from "../core/api.js";
import { el } from "../core/dom.js";
import { number } from "../core/format.js";
import { linkToPage, linkWith } from "../core/link.js";
import { Listing } from "../core/listing.js";
import { Panel } from "../core/panel.js";
import { caution, empty, finality, id, note, ranking, switcher } from "../core/widgets.js";

const MOST_RANKINGS = 1000;
const LEVELS = [
  ["area", "By area"],
  ["province", "By province"],
];

export function topAds() {
  const listing = new Listing({ name: "top", noun: "ranking", sort: "-most", size: 24 });
  const show = (rows) => el(".tiles", rows.map(tile));
  return new Panel({
    title: "Top ads",
    hint: "By valid clicks",
    ask: ({ day, by, area }) => ({ day, by, area }),
    load: (question) => get("top-ads", { ...question, limit: MOST_RANKINGS }),
    controls: (choices) => [switcher("by", LEVELS, choices, { area: null })],
    draw(answer, choices, question) {
      if (!answer.days.length) return noClicks(answer, choices);
      const { day, final } = answer.days.at(-1);
      const rows = answer.top
        .filter((row) => row.day === day)
        .map((row) => ({ ...row, most: row.ads[0].clicks }));
      const everywhere = el("a", { href: linkWith({ area: null }) }, "show all areas");
      const download = { path: "top-ads", list: "top.ads", question: { ...question, day } };
      return [
        note(day, " ", finality(final), choices.area && [" Only ", id(choices.area), " · ", everywhere]),
        answer.next &&
          caution(`Only the first ${number(MOST_RANKINGS)} by name are here. The download has all.`),
        listing.draw({ rows, show, download, none: "No valid clicks here on this day." }),
      ];
    },
  });
}

/** Why an answer covers no day. */
export function noClicks({ expired }, { day, from, to }) {
  if (expired.length)
    return empty(`The results of ${expired.join(", ")} have expired here. MySQL keeps them.`);
  if (day || from || to) return empty(from || to ? "No clicks on these days." : `No clicks on ${day}.`);
  return empty("No clicks yet. Send some with ", el("code", "adflow feed clicks FILE"), ".");
}

function tile({ day, area, province, ads }) {
  const href = province
    ? linkToPage("counts", { province, by: "detail" })
    : linkWith({ by: "province", area });
  const title = el(
    "h3",
    el("a", { href }, id(province ?? area)),
    province && province !== area && el("span.muted", id(area)),
  );
  const adLink = (ad) =>
    el("a", { href: linkWith({ ad }), onclick: () => scrollTo(0, 0) }, adName(ad, { day }, "Ad "));
  return el(".tile", title, ranking(ads.map(({ ad, clicks }) => [adLink(ad), clicks])));
}
