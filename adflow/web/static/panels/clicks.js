// Single clicks with their verdicts. A search may read whole days, so it runs once, and shows what it has so far.

import { adName } from "../core/ad-names.js";
import { get, NO_TIMEOUT } from "../core/api.js";
import { el } from "../core/dom.js";
import { counted, dateTime, sum } from "../core/format.js";
import { linkToPage, linkWith } from "../core/link.js";
import { Listing } from "../core/listing.js";
import { micros, money, placesOf } from "../core/money.js";
import { Snapshot } from "../core/snapshot.js";
import {
  badge,
  caution,
  filter,
  gone,
  id,
  nameDays,
  note,
  switcher,
  table,
  userLink,
} from "../core/widgets.js";
import { noClicks } from "./top-ads.js";

const PAGE_SIZE = 100;
const FILTERS = {
  ad: "Ad",
  of: "User",
  publisher: "Publisher",
  ip: "IP",
  reason: "Reason",
  rule: "Marked by",
};
const VERDICTS = [
  ["", "All clicks"],
  ["invalid", "Only invalid"],
];

export function singleClicks() {
  const paged = new Listing({ name: "clicks", noun: "click", size: PAGE_SIZE, paging: "cursor" });
  // The route has one order, so only a result that fits on one page can be sorted.
  const whole = new Listing({ name: "found", noun: "click", size: PAGE_SIZE, sort: "time_ms" });
  return new Snapshot({
    title: "Single clicks",
    hint: "Each click with its verdict, and the rules that mark it",
    ask({ day, from, to, ad, of: user, publisher, ip, reason, rule, only }) {
      const days = from || to ? { from, to } : { day };
      return { ...days, ad, user, publisher, ip, reason, rule, invalid: only && true, ...paged.ask() };
    },
    read: search,
    controls: (choices) => [
      el(".line", switcher("only", VERDICTS, choices)),
      ...Object.entries(FILTERS).map(([name, label]) => filter(name, label, choices, { placeholder: "All" })),
      ...["From", "To"].map((label) =>
        filter(label.toLowerCase(), label, choices, { type: "date", min: "2000-01-01" }),
      ),
    ],
    draw(answer, choices, question, { isWhole, problem }) {
      const { clicks, days, detail_gone: lost, next, total } = answer;
      if (!days.length) return noClicks(answer, choices);
      const lacking = [answer.note && caution(answer.note), gone(answer.expired)];
      if (lost.length === days.length) return [lacking, stillCounted(question)];
      const [columns, rows] = [columnsOf(answer), clicks.map(withSortKeys)];
      const heading = scope(answer, choices);
      if (!isWhole) {
        const found = `Still searching: ${counted(rows.length, "click")} found so far…`;
        return [heading, lacking, !problem && caution(found), rows.length > 0 && table(columns, rows)];
      }
      const download = { path: "clicks", list: "clicks", question };
      if (!next && !question.cursor)
        return [heading, lacking, whole.draw({ columns, rows, download, none: "No clicks match." })];
      const unsorted = columns.map(([title, read]) => [title, read]);
      return [
        heading,
        lacking,
        paged.draw({ columns: unsorted, rows, next, total: next && total, download }),
        note(
          "In the order in which they are stored. To sort them, narrow them to one page or download them.",
        ),
      ];
    },
  });
}

/** A page of the route may be short or empty, so it is asked until this page is full or the clicks end. */
async function search(question, onPart) {
  let [answer, clicks] = [{ next: question.cursor }, []];
  for (;;) {
    const before = answer;
    answer = await get(
      "clicks",
      { ...question, cursor: before.next, limit: PAGE_SIZE - clicks.length },
      NO_TIMEOUT,
    );
    if (
      before.days &&
      String([before.detail_gone, before.expired]) !== String([answer.detail_gone, answer.expired])
    )
      throw new Error("A day closed during the search, which starts again");
    clicks = [...clicks, ...answer.clicks];
    if (!answer.next) return { ...answer, clicks };
    if (clicks.length === PAGE_SIZE) return { ...answer, clicks, total: await totalOf(question, answer) };
    if (!onPart({ ...answer, clicks })) return answer;
  }
}

/** Clicks are summed by ad, publisher and reason, and by rule alone. Otherwise only a full search would give a total. */
async function totalOf({ day, from, to, ad, publisher, reason, invalid, user, ip, rule }, answer) {
  if (user || ip || (rule && (ad || publisher || reason || invalid || answer.detail_gone.length)))
    return null;
  if (rule) return (await get("rules", { day, from, to })).rules.find((row) => row.rule === rule)?.marked;
  const { counts } = await get("counts", { day, from, to, ad, publisher, reason, by: "day" }, NO_TIMEOUT);
  const listed = counts.filter((row) => !answer.detail_gone.includes(row.day));
  return sum(listed.map((row) => (invalid ? row.invalid : row.gross)));
}

function scope({ days, detail_gone: lost }, choices) {
  const listed = days.map(({ day }) => day).filter((day) => !lost.includes(day));
  const chip = ([name, label]) =>
    Boolean(choices[name]) &&
    el(
      "a.chip",
      { href: linkWith({ [name]: null }), title: "Drop this filter" },
      el("span", `${label} `, name === "ad" ? adName(choices.ad, choices) : id(choices[name])),
      el("b", { ariaHidden: "true" }, "×"),
    );
  return el(".chips.scope", el("span.note", nameDays(listed)), Object.entries(FILTERS).map(chip));
}

function stillCounted({ day, from, to, ad, publisher, reason }) {
  const href = linkToPage("counts", { day, from, to, ad, publisher, reason, by: "reason" });
  return note("Their ", el("a", { href }, "counts by reason"), " are kept.");
}

const withSortKeys = (click) => ({ ...click, micros: click.cost && micros(click.cost) });

function columnsOf({ clicks, fields }) {
  const narrow = (name) => (click) =>
    click[name] && el("a", { href: linkWith({ [name]: click[name] }) }, id(click[name]));
  const places = placesOf(clicks.map((click) => click.cost ?? ""));
  const own = {
    publisher: ["Publisher", narrow("publisher"), "publisher"],
    ip: ["IP", narrow("ip"), "ip"],
    cost: ["Cost#", (click) => click.cost && money(click.cost, places), "micros"],
  };
  const others = fields.filter((name) => !(name in own));
  const detail = (click) =>
    others
      .filter((name) => click[name])
      .map((name) => el("p.note.field-value", `${name}: `, id(click[name])));
  return [
    ["Time", ({ time_ms: ms }) => el("time", `${dateTime(ms)}.${String(ms).slice(-3)}`), "time_ms"],
    ["Verdict", verdict, "reason"],
    ["User", (click) => userLink(click.user), "user"],
    ["Ad", (click) => el("a", { href: linkWith({ ad: click.ad }) }, adName(click.ad, click)), "ad"],
    ["Place", (click) => [id(click.province), " ", id(click.city)], "province"],
    ...fields.filter((name) => name in own).map((name) => own[name]),
    ...(others.length ? [["More", detail]] : []),
  ];
}

function verdict({ valid, reason, marked_by: marks }) {
  const others = marks.filter((rule) => rule !== reason);
  return [
    valid ? badge("valid", "good") : badge(id(reason), "bad"),
    others.length > 0 && note(valid ? " In shadow: " : " Also: ", id(others.join(", "))),
  ];
}
