// Clicks down to the city or summed, for one day or a range, and the totals of each day.

import { get } from "../core/api.js";
import { el } from "../core/dom.js";
import { dateTime, number, percent, sum } from "../core/format.js";
import { linkWith } from "../core/link.js";
import { Panel } from "../core/panel.js";
import { bar, empty, filter, finality, id, note, pager, switcher, table } from "../core/widgets.js";
import { noClicks } from "./top-ads.js";

const LIMIT = 100;
const SUMS = [
  ["ad", "By ad"],
  ["province", "By province"],
  ["city", "By city"],
  ["day", "By day"],
];
const FIRST_PAGE = { cursor: null };

const narrow = (name) => (row) =>
  el("a", { href: linkWith({ [name]: row[name], by: "city", ...FIRST_PAGE }) }, id(row[name]));
const KEYS = {
  day: ["Day", (row) => el("time", row.day)],
  ad: ["Ad", narrow("ad")],
  province: ["Province", narrow("province")],
  city: ["City", (row) => id(row.city)],
};
const VALID = ["Valid#", (row) => row.valid];
const INVALID = [
  "Invalid#",
  (row) =>
    row.invalid
      ? el("span.alert", { title: percent(row.invalid, row.gross) }, number(row.invalid))
      : el("span.muted", "0"),
];

export const counts = () =>
  new Panel({
    title: "Counts",
    hint: ["Gross = valid + invalid. To export: ", el("code", "adflow counts --csv")],
    ask: ({ day, from, to, by = SUMS[0][0], area, province, ad, cursor }) => ({
      ...(from || to ? { from, to } : { day }),
      by: by === "city" ? null : by,
      area,
      province,
      ad,
      cursor,
    }),
    load: (question) => get("counts", { ...question, limit: LIMIT }),
    controls: (choices) => [
      el(".line", switcher("by", SUMS, choices, FIRST_PAGE)),
      ...["Area", "Province", "Ad"].map((label) =>
        filter(label.toLowerCase(), label, choices, { placeholder: "All" }, FIRST_PAGE),
      ),
      ...["From", "To"].map((label) =>
        filter(label.toLowerCase(), label, choices, { type: "date", min: "2000-01-01" }, FIRST_PAGE),
      ),
    ],
    draw(answer, choices) {
      const { counts: rows, days: covered } = answer;
      if (!covered.length) return noClicks(answer, choices);
      if (!rows.length) return [empty("No clicks match."), pager(answer, choices)];
      const shown = Object.keys(KEYS).filter(
        (key) => key in rows[0] && (key !== "day" || covered.length > 1 || choices.by === "day"),
      );
      const state = covered.length > 1 && "day" in rows[0] ? [["State#", (row) => finality(row.final)]] : [];
      const most = Math.max(...rows.map((row) => row.valid));
      const share = ["", (row) => bar(row.valid, most)];
      const columns = [
        ...shown.map((key) => KEYS[key]),
        share,
        ["Gross#", (row) => row.gross],
        VALID,
        INVALID,
        ...state,
      ];
      // Pages come in the order of their ids, so only a listing that fits on one can be ranked.
      const isWhole = !answer.next && !choices.cursor;
      const ordered = isWhole && choices.by !== "day" ? rows.toSorted((a, b) => b.valid - a.valid) : rows;
      return [summary(answer, isWhole), table(columns, ordered), pager(answer, choices)];
    },
  });

function summary({ counts: rows, days: covered, expired, final, empty_days: emptyDays }, isWhole) {
  const [first, last] = [covered[0].day, covered.at(-1).day];
  const total = (name) => `${number(sum(rows.map((row) => row[name])))} ${name}`;
  const run = (days) => (days.first === days.last ? days.first : `${days.first} to ${days.last}`);
  const unclosed = emptyDays.filter((days) => !days.final).map(run);
  return note(
    first === last ? first : `${first} to ${last}`,
    " ",
    finality(final),
    isWhole && ` In all: ${["gross", "valid", "invalid"].map(total).join(", ")}.`,
    unclosed.length > 0 && ` No clicks yet, so not final: ${unclosed.join(", ")}.`,
    expired.length > 0 && ` Expired, and left out: ${expired.join(", ")}.`,
  );
}

export const days = () =>
  new Panel({
    title: "Days",
    hint: "A final day never changes again",
    load: () => get("days"),
    draw({ days: rows }) {
      const link = ({ day }) =>
        el("a", { href: linkWith({ day, from: null, to: null, ...FIRST_PAGE }) }, el("time", day));
      const state = ({ final, closes_ms: closesMs }) =>
        el(
          "span",
          { title: final || !closesMs ? "" : `Closes after ${dateTime(closesMs)}` },
          finality(final),
        );
      return rows.length
        ? table([["Day", link], VALID, INVALID, ["State#", state]], rows.toReversed())
        : empty("No day has clicks.");
    },
  });
