// One day's top ads. An area opens to its provinces, and a province to its counts.

import { get } from "../core/api.js";
import { el } from "../core/dom.js";
import { linkToPage, linkWith } from "../core/link.js";
import { Panel } from "../core/panel.js";
import { empty, finality, id, note, pager, ranking, switcher } from "../core/widgets.js";

const LIMIT = 24;
const LEVELS = [
  ["area", "By area"],
  ["province", "By province"],
];

export const topAds = () =>
  new Panel({
    title: "Top ads",
    hint: "By valid clicks",
    ask: ({ day, by, area, cursor }) => ({ day, by, area, cursor }),
    load: (question) => get("top-ads", { ...question, limit: LIMIT }),
    controls: (choices) => [switcher("by", LEVELS, choices, { area: null, cursor: null })],
    draw(answer, choices) {
      if (!answer.days.length) return noClicks(answer, choices);
      const { day, final } = answer.days.at(-1);
      const rankings = answer.top.filter((row) => row.day === day);
      const everywhere = el("a", { href: linkWith({ area: null, cursor: null }) }, "show all areas");
      return [
        note(day, " ", finality(final), choices.area && [" Only ", id(choices.area), " · ", everywhere]),
        rankings.length ? el(".tiles", rankings.map(tile)) : empty("No valid clicks here on this day."),
        pager(answer, choices),
      ];
    },
  });

/** Why an answer covers no day. */
export function noClicks({ expired }, { day, from, to }) {
  if (expired.length)
    return empty(`The results of ${expired.join(", ")} have expired here. MySQL keeps them.`);
  if (day || from || to) return empty(from || to ? "No clicks on these days." : `No clicks on ${day}.`);
  return empty("No clicks yet. Send some with ", el("code", "adflow feed clicks FILE"), ".");
}

function tile({ area, province, ads }) {
  const href = province
    ? linkToPage("counts", { province, by: "detail" })
    : linkWith({ by: "province", area, cursor: null });
  const title = el(
    "h3",
    el("a", { href }, id(province ?? area)),
    province && province !== area && el("span.muted", id(area)),
  );
  const adLink = (ad) => el("a", { href: linkWith({ ad }), onclick: () => scrollTo(0, 0) }, "Ad ", id(ad));
  return el(".tile", title, ranking(ads.map(({ ad, clicks }) => [adLink(ad), clicks])));
}
