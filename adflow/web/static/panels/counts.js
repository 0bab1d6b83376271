// Clicks summed by ad, place, time, reason or publisher, for one day or a range, and the totals of each day.

import { adName } from "../core/ad-names.js";
import { get } from "../core/api.js";
import { linkToClicks } from "../core/click-links.js";
import { el } from "../core/dom.js";
import { dateTime, hourName, number, percent } from "../core/format.js";
import { linkWith } from "../core/link.js";
import { Listing } from "../core/listing.js";
import { Panel } from "../core/panel.js";
import { badge, bar, filter, finality, gone, id, note, switcher, validOnly } from "../core/widgets.js";
import { fewClicks, invalidShare } from "./publishers.js";
import { noClicks } from "./top-ads.js";

const DETAIL = "detail";
const SUMS = [
  ["ad", "By ad"],
  ["province", "By province"],
  ["city", "By city"],
  ["day", "By day"],
  ["hour", "By hour"],
  ["reason", "By reason"],
  ["publisher", "By publisher"],
  [DETAIL, "By ad and city"],
];
const IN_TIME_ORDER = ["day", "hour"];
const UNSORTED = { "counts.sort": null };

// Reasons and publishers are not counted by place, so each of the two opens to a listing of its own kind.
const narrow = (changes, content) => el("a", { href: linkWith({ ...changes, ...UNSORTED }) }, content);
const keysOf = (question) => ({
  day: ["Day", (row) => el("time", row.day), "day"],
  hour: ["Hour", (row) => el("time", hourName(row.hour)), "hour"],
  ad: [
    "Ad",
    (row) => {
      const by = question.publisher ? "reason" : question.reason ? "publisher" : DETAIL;
      return narrow({ ad: row.ad, by }, adName(row.ad, row.day ? row : question));
    },
    "ad",
  ],
  publisher: [
    "Publisher",
    ({ publisher }) => narrow({ publisher, by: "reason" }, id(publisher)),
    "publisher",
  ],
  reason: [
    "Reason",
    ({ reason }) => (reason ? narrow({ reason, by: "ad" }, id(reason)) : badge("valid", "good")),
    "reason",
  ],
  province: ["Province", ({ province }) => narrow({ province, by: DETAIL }, id(province)), "province"],
  city: ["City", (row) => id(row.city), "city"],
});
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
    ask({ day, from, to, by = SUMS[0][0], area, province, ad, publisher, reason }) {
      listing.firstSort = IN_TIME_ORDER.includes(by) ? by : `-${measureOf({ by, reason })}`;
      const days = from || to ? { from, to } : { day };
      const filters = { area, province, ad, publisher, reason };
      return { ...days, by: by === DETAIL ? null : by, ...filters, ...listing.ask() };
    },
    load: (question) => get("counts", question),
    controls: (choices) => [
      el(".line", switcher("by", SUMS, choices, UNSORTED)),
      ...["Area", "Province", "Ad", "Publisher", "Reason"].map((label) =>
        filter(label.toLowerCase(), label, choices, { placeholder: "All" }),
      ),
      ...["From", "To"].map((label) =>
        filter(label.toLowerCase(), label, choices, { type: "date", min: "2000-01-01" }),
      ),
    ],
    draw(answer, choices, question) {
      const { counts: rows, days: covered, total, totals } = answer;
      if (!covered.length) return noClicks(answer, choices);
      const columns = columnsOf(answer, question);
      const footer = Object.fromEntries([
        [columns[0][0], "In all"],
        ...[GROSS, VALID, INVALID].map(([heading, read]) => [heading.slice(0, -1), read(totals)]),
      ]);
      const download = { path: "counts", list: "counts", question };
      return [
        summary(answer),
        validOnly(answer.valid_only),
        listing.draw({ columns, rows, total, footer, download, none: "No clicks match." }),
        question.by === "publisher" && fewClicks(rows),
      ];
    },
  });
}

function columnsOf({ counts: rows, days: covered, totals }, question) {
  const [first = {}, keys] = [rows[0], keysOf(question)];
  const shown = Object.keys(keys).filter(
    (key) => key in first && (key !== "day" || covered.length > 1 || question.by === "day"),
  );
  const state = covered.length > 1 && "day" in first ? [["State#", (row) => finality(row.final)]] : [];
  const measure = measureOf(question);
  const most = Math.max(...rows.map((row) => row[measure]));
  return [
    ...shown.map((key) => keys[key]),
    ["", (row) => bar(row[measure], most, "plain", percent(row[measure], totals[measure]))],
    toClicks(GROSS, question),
    VALID,
    toClicks(INVALID, question),
    ...("publisher" in first ? [["Invalid share#", invalidShare, "invalid_share"]] : []),
    ...state,
  ];
}

/** What the bars show, and the rows are first sorted by. A reason's clicks are never valid. */
const measureOf = ({ by, reason }) => (by === "reason" || reason ? "gross" : "valid");

/** Links a column's figures to their single clicks, where those have a filter for all that the row is. */
function toClicks([heading, read, key], { day, from, to, ad, publisher, reason, area, province }) {
  const cell = (row) => {
    if (!row[key] || area || province || row.province || row.hour || row.reason === null) return read(row);
    const href = linkToClicks({
      ...(row.day ? { day: row.day } : { day, from, to }),
      ad: row.ad ?? ad,
      publisher: row.publisher ?? publisher,
      reason: row.reason ?? reason,
      invalid: key === "invalid",
    });
    return el("a", { href, title: "Show these clicks" }, key === "invalid" ? read(row) : number(row[key]));
  };
  return [heading, cell, key];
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
