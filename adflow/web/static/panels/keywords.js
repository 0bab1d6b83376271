// The top search keywords, by distinct users.

import { get } from "../core/api.js";
import { el } from "../core/dom.js";
import { linkToPage } from "../core/link.js";
import { Panel } from "../core/panel.js";
import { empty, finality, gone, id, ranking } from "../core/widgets.js";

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
        el("a", { href: linkToPage("keywords") }, "See all days"),
      );
    },
  });

export const keywordsByDay = () =>
  new Panel({
    title: "Keywords",
    hint: "Each day's top keywords by distinct users. The days with the most come first.",
    load: () => get("keywords"),
    draw({ days, expired }) {
      if (!days.length && !expired.length)
        return empty("No searches yet. Send some with ", el("code", "adflow feed searches FILE"), ".");
      const tile = (each) => el(".tile", el("h3", each.day, finality(each.final)), ranked(each));
      return [el(".tiles.wide", days.map(tile)), gone(expired)];
    },
  });
