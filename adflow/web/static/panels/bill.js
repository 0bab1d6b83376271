// A bill for a month or some days: from the advertisers down to an ad, its days and their single clicks.

import { label } from "../core/ad-names.js";
import { get, NO_TIMEOUT } from "../core/api.js";
import { clicksLink } from "../core/click-links.js";
import { el, fill } from "../core/dom.js";
import { counted, number, today } from "../core/format.js";
import { linkWith } from "../core/link.js";
import { Listing } from "../core/listing.js";
import { micros, money, placesOf } from "../core/money.js";
import { Snapshot } from "../core/snapshot.js";
import {
  badge,
  caution,
  figure,
  figures,
  filter,
  id,
  note,
  section,
  switcher,
  table,
} from "../core/widgets.js";

// About 120 sheets. A browser stalls on many more.
const MOST_PRINTED_LINES = 5000;
const LEVELS = [
  ["advertiser", "By advertiser"],
  ["campaign", "By campaign"],
  ["ad", "By ad"],
  ["day", "By ad and day"],
];
const UNSORTED = { "bill.sort": null };

// A printed bill has all of its lines. They are drawn only while the browser prints.
const paper = el(".on-paper");
let drawForPaper;
addEventListener("beforeprint", () => paper.isConnected && fill(paper, drawForPaper()));
addEventListener("afterprint", () => fill(paper));

export function bill() {
  const lines = new Listing({ name: "bill", noun: "line", size: 100 });
  const reasons = new Listing({ name: "waived", noun: "reason", sort: "-waived", size: 10_000 });
  const panel = new Snapshot({
    title: "Bill",
    hint: "The price of the valid clicks, and of the invalid ones that are waived",
    ask(choices) {
      const { advertiser, campaign, ad } = choices;
      lines.firstSort = levelOf(choices) === "day" ? "day" : "-amount";
      return { ...rangeOf(choices), advertiser, campaign, ad, by: levelOf(choices) };
    },
    read,
    controls,
    draw(answer, choices, question) {
      const { total, places, rows } = answer;
      const columns = columnsOf(question, answer);
      const sums = figureColumns(places).map(([title, cell]) => [title.slice(0, -1), cell(toRow(total))]);
      const footer = Object.fromEntries([[columns[0][0], "In all"], ...sums]);
      const download = (list) => ({ path: "bill", list, question });
      drawForPaper = () => onPaper(columns, lines.sorted(rows), footer);
      return [
        heading(answer, question),
        summary(total),
        answer.notes.length > 0 && el(".caution.notes", answer.notes.map(withCode)),
        el(
          ".on-screen",
          lines.draw({ columns, rows, footer, download: download("bill"), none: "No clicks." }),
        ),
        paper,
        total.invalid > 0 && waived(answer, question, reasons, download("waived")),
      ];
    },
  });
  panel.pins = () => (panel.choices.from || panel.choices.to ? {} : { month: monthOf(panel.choices) });
  panel.element.classList.add("bill");
  return panel;
}

const monthOf = ({ month, day = today() }) => month ?? day.slice(0, 7);

const levelOf = ({ by, advertiser, campaign, ad }) =>
  by ?? (ad ? "day" : advertiser || campaign ? "ad" : "advertiser");

/** A range with one end has the other at the edge of that month. */
function rangeOf(choices) {
  const { from, to } = choices;
  const month = (from ?? to)?.slice(0, 7) ?? monthOf(choices);
  const lastDay = new Date(Date.UTC(month.slice(0, 4), month.slice(5), 0)).getUTCDate();
  return { from: from ?? `${month}-01`, to: to ?? `${month}-${lastDay}` };
}

async function read(question) {
  const { bill: lines, ...answer } = await get("bill", question, NO_TIMEOUT);
  const places = placesOf([...lines, ...answer.waived].flatMap((line) => [line.amount ?? "", line.waived]));
  return { ...answer, places, rows: lines.map(toRow) };
}

/** A row is sorted by its whole millionths, and shows the `exact` text. */
const toRow = (line) => ({
  ...line,
  amount: line.amount && micros(line.amount),
  waived: micros(line.waived),
  exact: line,
});

function controls(choices) {
  const month = choices.from || choices.to ? "" : monthOf(choices);
  const asMonth = { type: "month", min: "2000-01", pattern: "\\d{4}-\\d\\d", placeholder: "2020-08" };
  return [
    el(".line", switcher("by", LEVELS, { by: levelOf(choices) }, UNSORTED)),
    filter("month", "Month", { month }, asMonth, { from: null, to: null }),
    ...["Advertiser", "Campaign", "Ad"].map((title) =>
      filter(title.toLowerCase(), title, choices, { placeholder: "All" }),
    ),
    ...["From", "To"].map((title) =>
      filter(title.toLowerCase(), title, choices, { type: "date", min: "2000-01-01" }),
    ),
    el("button", { type: "button", onclick: () => print() }, "Print"),
  ];
}

/** Says whose bill it is. Each part leads back to its level. */
function heading({ from, to, final, rows }, { advertiser, campaign, ad }) {
  const up = (changes, ...text) => el("a", { href: linkWith({ ...changes, by: null, ...UNSORTED }) }, text);
  const everyone = up({ advertiser: null, campaign: null, ad: null }, "All advertisers");
  const parts = [
    advertiser ? up({ campaign: null, ad: null }, id(advertiser)) : everyone,
    campaign && [" › ", up({ ad: null }, "Campaign ", id(campaign))],
    ad && [" › ", label(ad, rows.at(-1)?.name, "Ad ")],
  ];
  return el(
    ".bill-heading",
    el("h3", advertiser && el("span.on-screen", everyone, " › "), parts),
    el("p", `${from} to ${to} `, final ? badge("final", "good") : badge("not final", "warn")),
  );
}

const summary = ({ amount, waived: lost, valid, invalid, unpriced }) =>
  figures(
    figure("Amount", money(amount), `for ${counted(valid - unpriced, "valid click")}`),
    figure("Waived", money(lost), `for ${counted(invalid, "invalid click")}`),
    figure("Unpriced", number(unpriced), "valid clicks with no price", unpriced ? "warn" : "plain"),
  );

const withCode = (text) => el("p", ...text.split("`").map((part, at) => (at % 2 ? el("code", part) : part)));

function columnsOf({ by, advertiser, campaign }, { places }) {
  const down = (row, names, content) => {
    const filters = Object.fromEntries(names.map((name) => [name, row[name]]));
    return el("a", { href: linkWith({ ...filters, by: null, ...UNSORTED }) }, content);
  };
  const depth = LEVELS.findIndex(([level]) => level === by);
  const ofCampaign = (row) => row.campaign && down(row, ["advertiser", "campaign"], id(row.campaign));
  const keys = [
    ["Advertiser", (row) => down(row, ["advertiser"], id(row.advertiser)), "advertiser"],
    ["Campaign", (row) => ofCampaign(row) ?? el("span.muted", "none"), "campaign"],
    ["Ad", (row) => down(row, ["advertiser", "ad"], el("span.ad", label(row.ad, row.name))), "ad"],
    ["Day", (row) => el("time", row.day), "day"],
  ];
  // The heading names what all the lines have in common.
  const isNeeded = (_, at) => at === depth || (at < depth && ![advertiser, campaign][at]);
  return [...keys.filter(isNeeded), ...figureColumns(places)];
}

function figureColumns(places) {
  // Only a day's line is all of its ad's clicks: a month's may be those under one name or advertiser.
  const clicks = (name, invalid) => (row) =>
    row.day ? clicksLink(row[name], { day: row.day, ad: row.ad, invalid }) : row[name];
  return [
    ["Gross#", clicks("gross"), "gross"],
    ["Invalid#", clicks("invalid", true), "invalid"],
    ["Valid#", (row) => row.valid, "valid"],
    ["Unpriced#", (row) => (row.unpriced ? el("span.alert", number(row.unpriced)) : 0), "unpriced"],
    ["Waived#", (row) => money(row.exact.waived, places), "waived"],
    ["Amount#", (row) => money(row.exact.amount, places), "amount"],
  ];
}

function waived({ waived: rows, total, places }, { from, to, advertiser, campaign, ad }, listing, download) {
  // Single clicks cannot be narrowed to an advertiser or a campaign.
  const clicks = ({ invalid, reason }) =>
    advertiser || campaign ? invalid : clicksLink(invalid, { from, to, ad, reason });
  const columns = [
    ["Reason", (row) => id(row.reason), "reason"],
    ["Invalid#", clicks, "invalid"],
    ["Waived#", (row) => money(row.exact.waived, places), "waived"],
  ];
  const footer = { Reason: "In all", Invalid: total.invalid, Waived: money(total.waived, places) };
  return section("Waived by reason", listing.draw({ columns, rows: rows.map(toRow), footer, download }));
}

function onPaper(columns, rows, footer) {
  if (rows.length <= MOST_PRINTED_LINES) {
    const lines = table(columns, rows, { footer });
    // A link is of no use to whoever gets the bill.
    for (const link of lines.querySelectorAll("a")) link.replaceWith(...link.childNodes);
    return [lines, note(counted(rows.length, "line"))];
  }
  return caution(
    `The ${number(rows.length)} lines of this bill are not printed, since they are over ` +
      `${number(MOST_PRINTED_LINES)}. Download them, or print one advertiser or campaign at a time.`,
  );
}
