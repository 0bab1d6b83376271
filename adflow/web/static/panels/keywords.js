// The top search keywords, by distinct users.

import { get } from "../core/api.js";
import { el } from "../core/dom.js";
import { chosen, linkToPage } from "../core/link.js";
import { Listing } from "../core/listing.js";
import { Panel } from "../core/panel.js";
import { empty, filter, finality, gone, id, ranking, switcher } from "../core/widgets.js";

const ORDERS = [
  ["-total", "Most first"],
  ["-day", "Newest first"],
];

const ranked = ({ keywords }) => ranking(keywords.map(({ keyword, users }) => [id(keyword), users]));

export const keywordsOfDay = () =>
  new Panel({
    title: "Top keywords",
    hint: "By distinct users",
    ask: ({ day }) => ({ day }),
    load: (question) => get("keywords", question),
    draw({ days, expired }, { day }) {
      if (day && expired.length) return gone(expired);
      if (day && days.length) return ranked(days[0]);
      return empty(
        day ? `No searches on ${day}. ` : "No day is chosen. ",
        el("a", { href: linkToPage("keywords", { day: null }) }, "See all days"),
      );
    },
  });

export function keywordsByDay() {
  const listing = new Listing({ name: "keywords", noun: "day", sort: ORDERS[0][0], size: 12 });
  const tile = (each) => el(".tile", el("h3", each.day, finality(each.final)), ranked(each));
  return new Panel({
    title: "Keywords",
    hint: "Each day's top keywords by distinct users",
    // Days with searches need not have clicks, so the newest day with clicks is no default here.
    ask: () => ({ day: chosen().day }),
    load: (question) => get("keywords", question),
    controls: (choices) => [
      switcher("keywords.sort", ORDERS, choices, { "keywords.page": null }),
      filter("day", "Only this day", chosen(), { type: "date", min: "2000-01-01" }),
    ],
    draw({ days, expired }, choices, question) {
      if (!days.length && expired.length) return gone(expired);
      const none = question.day
        ? `No searches on ${question.day}.`
        : ["No searches yet. Send some with ", el("code", "adflow feed searches FILE"), "."];
      const download = { path: "keywords", list: "days.keywords", question };
      const show = (rows) => el(".tiles.wide", rows.map(tile));
      return [listing.draw({ rows: days, show, download, none }), gone(expired)];
    },
  });
}
