// A bill for a month or some days, from the advertisers down to single clicks; and the same by publisher.

import { linkToPage, linkWith, monthAsRange, usePin } from "../core/address.js";
import { DEAR, useAnswer } from "../core/api.js";
import { figure, figures } from "../core/chart.js";
import { button, filter, periodFilters, switcher } from "../core/controls.js";
import { counted, micros, money, number, placesOf, today } from "../core/format.js";
import { download, listing, sorted, table } from "../core/listing.js";
import { box, panel, section } from "../core/panel.js";
import {
  adLabel,
  badge,
  caution,
  clicksLink,
  date,
  html,
  id,
  link,
  muted,
  note,
  withCode,
} from "../core/widgets.js";

const { useEffect, useState } = preactHooks;

// About 120 sheets. A browser stalls on many more.
const MOST_PRINTED_LINES = 5000;
const MOST_PRICES = 3;
const LEVELS = { advertiser: "By advertiser", campaign: "By campaign", ad: "By ad", day: "By ad and day" };
const UNSORTED = { by: null, "bill.sort": null };
const REASONS = { name: "waived", noun: "reason", sort: "-waived", size: 10_000 };

export function BillPage({ choices }) {
  const { advertiser, campaign, ad } = choices;
  const by = choices.by ?? (ad ? "day" : advertiser || campaign ? "ad" : "advertiser");
  const hint = "The price of the valid clicks, and of the invalid ones that are waived";
  return html`<${Bill} title="Bill" ...${{ hint, choices, by }} />`;
}

export function RevenuePage({ choices }) {
  const hint = "What each publisher's clicks came to, for payouts";
  return html`<${Bill} title="Revenue by publisher" by="publisher" ...${{ hint, choices }} />`;
}

function Bill({ title, hint, choices, by }) {
  const { from, to, advertiser, campaign, ad } = choices;
  const month = from || to ? "" : (choices.month ?? (choices.day ?? today()).slice(0, 7));
  // A range with one end has the other at the edge of that month.
  const range = monthAsRange(month || (from ?? to).slice(0, 7));
  const question = { from: from ?? range.from, to: to ?? range.to, advertiser, campaign, ad, by };
  const list = { name: "bill", noun: "line", size: 100, sort: by === "day" ? "day" : "-amount" };
  const isPrinting = usePrinting();
  usePin("month", month);
  return panel({
    title,
    hint,
    classes: "bill",
    controls: [
      by !== "publisher" && box("line", switcher("by", LEVELS, UNSORTED, by)),
      ["advertiser", "campaign", "ad"].map((name) => filter(name)),
      periodFilters(month),
      button("Print", () => print()),
    ],
    reading: useAnswer("bill", question, DEAR),
    draw(answer, asked) {
      const { bill: rows, total, notes } = answer;
      const places = placesOf(
        [...rows, ...answer.waived].flatMap((row) => [row.amount, row.waived, row.adjusted]),
      );
      const sums = figureColumns(answer, places, isPrinting);
      const columns = [...keyColumns(asked, isPrinting), ["Prices", pricesOf], ...sums];
      const footer = Object.fromEntries(sums.map(([heading, read]) => [heading.slice(0, -1), read(total)]));
      footer[columns[0][0]] = "In all";
      const lines = {
        columns,
        rows,
        footer,
        download: download("bill", "bill", question),
        none: "No clicks.",
      };
      return [
        heading(answer, asked),
        summary(answer),
        notes.length > 0 &&
          box(
            "caution notes",
            notes.map((text) => html`<p>${withCode(text)}</p>`),
          ),
        box("lines", isPrinting ? onPaper(columns, sorted(list, rows), footer) : listing(list, lines)),
        total.invalid > 0 && waived(answer, asked, places, download("bill", "waived", question)),
      ];
    },
  });
}

/** A printed bill has the lines of all its pages. They are drawn only while the browser prints. */
function usePrinting() {
  const [isPrinting, setPrinting] = useState(false);
  useEffect(() => {
    const stop = new AbortController();
    addEventListener("beforeprint", () => setPrinting(true), { signal: stop.signal });
    addEventListener("afterprint", () => setPrinting(false), { signal: stop.signal });
    return () => stop.abort();
  }, []);
  return isPrinting;
}

/** Says whose bill it is. Each part leads back to its level. */
function heading({ from, to, final, bill: rows }, { advertiser, campaign, ad }) {
  const up = (changes, ...text) => link(linkWith({ ...changes, ...UNSORTED }), text);
  const everyone = up({ advertiser: null, campaign: null, ad: null }, "All advertisers");
  const last = rows.at(-1);
  const parts = [
    advertiser
      ? [
          html`<span class="on-screen">${everyone} › </span>`,
          up({ campaign: null, ad: null }, id(last?.advertiser ?? advertiser)),
        ]
      : everyone,
    campaign && [" › ", up({ ad: null }, "Campaign ", id(campaign))],
    ad && [" › ", adLabel({ ad: last?.ad ?? ad, name: last?.name }, "Ad ")],
  ];
  const state = final ? badge("final", "good") : badge("not final", "warn");
  return box("bill-heading", html`<h3>${parts}</h3><p>${from} to ${to} ${state}</p>`);
}

const summary = ({ total: { amount, adjusted, net, waived: lost, valid, invalid, unpriced } }) =>
  figures(
    figure("Amount", money(amount), `for ${counted(valid - unpriced, "valid click")}`),
    figure("Adjusted", money(adjusted), link("#page=adjustments", "after the closing")),
    figure("Net", money(net), "amount + adjusted", "good"),
    figure("Waived", money(lost), `for ${counted(invalid, "invalid click")}`),
    unpriced > 0 && figure("Unpriced", number(unpriced), "valid clicks with no price", "warn"),
  );

/** On paper there are no links, which would be of no use to whoever gets the bill. */
function keyColumns({ by, from, to, advertiser, campaign, ad }, isPlain) {
  const linked = (href, content) => (isPlain ? content : link(href, content));
  const down = (row, names, content) =>
    linked(linkWith({ ...Object.fromEntries(names.map((name) => [name, row[name]])), ...UNSORTED }), content);
  if (by === "publisher") {
    const filters = { day: null, from, to, advertiser, campaign, ad };
    const toCounts = ({ publisher }) =>
      linked(linkToPage("counts", { ...filters, publisher }), id(publisher));
    return [["Publisher", toCounts, "publisher"]];
  }
  const ofCampaign = (row) =>
    row.campaign ? down(row, ["advertiser", "campaign"], id(row.campaign)) : muted("none");
  const keys = [
    ["Advertiser", (row) => down(row, ["advertiser"], id(row.advertiser)), "advertiser"],
    ["Campaign", ofCampaign, "campaign"],
    ["Ad", (row) => down(row, ["advertiser", "ad"], adLabel(row)), "ad"],
    ["Day", (row) => date(row.day), "day"],
  ];
  // The heading names what all the lines have in common.
  const depth = Object.keys(LEVELS).indexOf(by);
  return keys.filter((_, at) => at === depth || (at < depth && ![advertiser, campaign][at]));
}

function pricesOf({ prices, own_cost: ownCost }) {
  const texts = prices.map((price) => money(price));
  const shown = texts.length > MOST_PRICES ? [`${texts[0]} to ${texts.at(-1)}`] : texts;
  return muted([...shown, ...(ownCost ? ["own cost"] : [])].join(", "));
}

/** @returns {any[][]} */
function figureColumns({ total, bill: rows }, places, isPlain) {
  // Only a day's line is all of its ad's clicks: a month's may be those under one name or advertiser.
  const clicks = (key) => (row) =>
    row.day && !isPlain
      ? clicksLink(row[key], { day: row.day, ad: row.ad, ...(key !== "gross" && { [key]: true }) })
      : row[key];
  const amount = (title, key) => [title, (row) => money(row[key], places), key];
  const unpriced = (row) => (row.unpriced ? html`<span class="alert">${number(row.unpriced)}</span>` : 0);
  const isAdjusted = rows.some((row) => micros(row.adjusted));
  return [
    ["Gross#", clicks("gross"), "gross"],
    ["Invalid#", clicks("invalid"), "invalid"],
    ["Valid#", clicks("valid"), "valid"],
    ...(total.unpriced ? [["Unpriced#", unpriced, "unpriced"]] : []),
    amount("Waived#", "waived"),
    amount("Amount#", "amount"),
    ...(isAdjusted ? [amount("Adjusted#", "adjusted"), amount("Net#", "net")] : []),
  ];
}

function waived({ waived: rows, total }, { by, ...filters }, places, save) {
  const columns = [
    ["Reason", (row) => id(row.reason), "reason"],
    ["Invalid#", ({ invalid, reason }) => clicksLink(invalid, { ...filters, reason }), "invalid"],
    ["Waived#", (row) => money(row.waived, places), "waived"],
  ];
  const footer = { Reason: "In all", Invalid: total.invalid, Waived: money(total.waived, places) };
  return section("Waived by reason", listing(REASONS, { columns, rows, footer, download: save }));
}

function onPaper(columns, rows, footer) {
  if (rows.length <= MOST_PRINTED_LINES)
    return [table(columns, rows, { footer }), note(counted(rows.length, "line"))];
  return caution(
    `The ${number(rows.length)} lines of this bill are not printed, since they are over `,
    `${number(MOST_PRINTED_LINES)}. Download them, or print one advertiser or campaign at a time.`,
  );
}
