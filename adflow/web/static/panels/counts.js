// Clicks summed by ad, place or time, for one day or a range, and the totals of each day.

import { get } from "../core/api.js";
import { el } from "../core/dom.js";
import { dateTime, hourName, number, percent } from "../core/format.js";
import { linkWith } from "../core/link.js";
import { Listing } from "../core/listing.js";
import { Panel } from "../core/panel.js";
import { bar, filter, finality, gone, id, note, switcher, validOnly } from "../core/widgets.js";
import { noClicks } from "./top-ads.js";

const DETAIL = "detail";
const SUMS = [
  ["ad", "By ad"],
  ["province", "By province"],
  ["city", "By city"],
  ["day", "By day"],
  ["hour", "By hour"],
  [DETAIL, "By ad and city"],
];
const IN_TIME_ORDER = ["day", "hour"];
const UNSORTED = { "counts.sort": null };

const narrow = (name) => (row) =>
  el("a", { href: linkWith({ [name]: row[name], by: DETAIL, ...UNSORTED }) }, id(row[name]));
const KEYS = {
  day: ["Day", (row) => el("time", row.day), "day"],
  hour: ["Hour", (row) => el("time", hourName(row.hour)), "hour"],
  ad: ["Ad", narrow("ad"), "ad"],
  province: ["Province", narrow("province"), "province"],
  city: ["City", (row) => id(row.city), "city"],
};
const UNKNOWN = "unknown";
const GROSS = ["Gross#", (row) => row.gross ?? UNKNOWN, "gross"];
const VALID = ["Valid#", (row) => row.valid, "valid"];
const INVALID = ["Invalid#", invalid, "invalid"];

function invalid(row) {
  if (!row.invalid) return el("span.muted", row.invalid === null ? UNKNOWN : "0");
  return el("span.alert", { title: percent(row.invalid, row.gross) }, number(row.invalid));
}

export function counts() {
  const listing = new Listing({ name: "counts", size: 100, paging: "offset" });
  return new Panel({
    title: "Counts",
    hint: "Gross = valid + invalid",
    ask({ day, from, to, by = SUMS[0][0], area, province, ad }) {
      listing.firstSort = IN_TIME_ORDER.includes(by) ? by : "-valid";
      const days = from || to ? { from, to } : { day };
      return { ...days, by: by === DETAIL ? null : by, area, province, ad, ...listing.ask() };
    },
    load: (question) => get("counts", question),
    controls: (choices) => [
      el(".line", switcher("by", SUMS, choices, UNSORTED)),
      ...["Area", "Province", "Ad"].map((label) =>
        filter(label.toLowerCase(), label, choices, { placeholder: "All" }),
      ),
      ...["From", "To"].map((label) =>
        filter(label.toLowerCase(), label, choices, { type: "date", min: "2000-01-01" }),
      ),
    ],
    draw(answer, choices, question) {
      const { counts: rows, days: covered, total, totals } = answer;
      if (!covered.length) return noClicks(answer, choices);
      const columns = columnsOf(answer, choices);
      const footer = Object.fromEntries([
        [columns[0][0], "In all"],
        ...[GROSS, VALID, INVALID].map(([heading, read]) => [heading.slice(0, -1), read(totals)]),
      ]);
      const download = { path: "counts", list: "counts", question };
      return [
        summary(answer),
        validOnly(answer.valid_only),
        listing.draw({ columns, rows, total, footer, download, none: "No clicks match." }),
      ];
    },
  });
}

function columnsOf({ counts: rows, days: covered, totals }, { by }) {
  const [first = {}] = rows;
  const shown = Object.keys(KEYS).filter(
    (key) => key in first && (key !== "day" || covered.length > 1 || by === "day"),
  );
  const state = covered.length > 1 && "day" in first ? [["State#", (row) => finality(row.final)]] : [];
  const most = Math.max(...rows.map((row) => row.valid));
  return [
    ...shown.map((key) => KEYS[key]),
    ["", (row) => bar(row.valid, most, "plain", percent(row.valid, totals.valid))],
    GROSS,
    VALID,
    INVALID,
    ...state,
  ];
}

function summary({ days: covered, expired, final, empty_days: emptyDays }) {
  const run = ({ first, last }) => (first === last ? first : `${first} to ${last}`);
  const unclosed = emptyDays.filter((days) => !days.final).map(run);
  return note(
    run({ first: covered[0].day, last: covered.at(-1).day }),
    " ",
    finality(final),
    unclosed.length > 0 && ` No clicks yet, so not final: ${unclosed.join(", ")}.`,
    expired.length > 0 && ` Expired, and left out: ${expired.join(", ")}.`,
  );
}

export function days() {
  const listing = new Listing({ name: "days", noun: "day", sort: "-day", size: 31 });
  const link = ({ day }) => el("a", { href: linkWith({ day, from: null, to: null }) }, el("time", day));
  const state = ({ final, closes_ms: closesMs }) =>
    el("span", { title: final || !closesMs ? "" : `Closes after ${dateTime(closesMs)}` }, finality(final));
  return new Panel({
    title: "Days",
    hint: "A final day never changes again",
    load: () => get("days"),
    draw: ({ days: rows, expired }) => [
      listing.draw({
        columns: [["Day", link, "day"], VALID, INVALID, ["State#", state]],
        rows,
        download: { path: "days", list: "days" },
        none: "No day has clicks.",
      }),
      gone(expired),
    ],
  });
}
