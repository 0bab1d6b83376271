// Any question of the clicks: their sums by any fields, and the single clicks with their verdicts.

import { choose, daysOf, linkFiltered, linkWith, monthAsRange } from "../core/address.js";
import { DEAR, nameAds, ONCE, useAnswer, useReading } from "../core/api.js";
import { bar } from "../core/chart.js";
import { filter, LABELS, periodFilters, switcher } from "../core/controls.js";
import {
  counted,
  dateTime,
  hourName,
  money,
  nameDays,
  number,
  percent,
  placesOf,
  sum,
} from "../core/format.js";
import { download, listing, pageOf, table } from "../core/listing.js";
import { box, gone, noClicks, panel } from "../core/panel.js";
import {
  adLabel,
  badge,
  caution,
  date,
  finality,
  html,
  id,
  link,
  muted,
  note,
  userLink,
  withCode,
} from "../core/widgets.js";

// The filters of /api/clicks, which Counts and a credit share.

export const FILTERS = [
  "ad",
  "advertiser",
  "campaign",
  "publisher",
  "user",
  "ip",
  "reason",
  "rule",
  "area",
  "province",
  "agent",
  "id",
];
const RARE = FILTERS.slice(-4);

/** In an address, `user` would open the drawer. */
export const choiceOf = (name) => (name === "user" ? "of" : name);

function filtersOf(choices) {
  const given = Object.fromEntries(FILTERS.map((name) => [name, choices[choiceOf(name)]]));
  return { ...daysOf(choices), ...given, ...(choices.only && { [choices.only]: true }) };
}

function filterFields(choices) {
  const input = (name) => filter(choiceOf(name), { label: LABELS[name] });
  const isOpen = RARE.some((name) => choices[name]) || undefined;
  return [
    FILTERS.slice(0, -RARE.length).map(input),
    periodFilters(),
    html`<details open=${isOpen}><summary>More filters</summary>${box("controls", RARE.map(input))}</details>`,
  ];
}

/** The filters that are set, each as a chip that drops it. */
function chips(asked) {
  const chip = (name) => {
    const content = html`<span>${LABELS[name]} ${id(asked[name])}</span><b aria-hidden="true">×</b>`;
    return link(linkWith({ [choiceOf(name)]: null }), content, { class: "chip", title: "Drop this filter" });
  };
  return FILTERS.filter((name) => asked[name]).map(chip);
}

const VERDICTS = { "": "All clicks", valid: "Only valid", invalid: "Only invalid" };

// Counts.

const FIELDS = [
  "ad",
  "campaign",
  "advertiser",
  "publisher",
  "reason",
  "day",
  "hour",
  "area",
  "province",
  "city",
  "user",
  "ip",
  "subnet",
  "agent",
];
const UNSORTED = { "counts.sort": null };
const UNKNOWN = "unknown";
// Below this, one click moves a share by more than a point.
const FEW_CLICKS = 100;

const titleOf = (name) =>
  LABELS[name] ?? (name.startsWith("x_") ? name : name[0].toUpperCase() + name.slice(1));
const groupsOf = ({ by = "ad" }) => (by === "detail" ? "ad,province,city" : by).split(",").filter(Boolean);

export function CountsPage({ choices }) {
  // These tell which further fields the clicks have, and whether conversions are read.
  const sample = useAnswer("clicks", { ...daysOf(choices), limit: 1 }, { everyMs: 60_000 }).answer;
  const ledgers = useAnswer("ledger", {}, { everyMs: 60_000 }).answer;
  const own = sample?.fields.filter((name) => name.startsWith("x_")) ?? [];
  return html`
    <${Counts} choices=${choices} fields=${[...FIELDS, ...own]} />
    <div class="column"><${Days} /></div>
    ${ledgers?.conversions && html`<div class="column"><${Conversions} choices=${choices} /></div>`}`;
}

function Counts({ choices, fields }) {
  const by = groupsOf(choices);
  // A reason's clicks are never valid.
  const measure = by.includes("reason") || choices.reason || choices.only === "invalid" ? "gross" : "valid";
  const sort = ["day", "hour"].includes(by[0]) ? by[0] : `-${measure}`;
  const list = { name: "counts", size: 100, paging: "offset", sort };
  const question = { ...filtersOf(choices), by, ...pageOf(list) };
  async function load({ get }) {
    const answer = await get("counts", question);
    await nameAds(get, answer.counts, { from: answer.days[0]?.day, to: answer.days.at(-1)?.day });
    return answer;
  }
  return panel({
    title: "Counts",
    hint: "Gross = valid + invalid. CTR and the conversion rate count only valid clicks.",
    controls: [box("line", grouping(by, fields), switcher("only", VERDICTS)), filterFields(choices)],
    reading: useReading(question, load, DEAR),
    draw(answer, asked) {
      const { counts: rows, total, totals } = answer;
      if (!answer.days.length) return noClicks(answer, asked);
      const [keys, sums] = [asked.by.map((name) => keyColumn(name, asked)), figureColumns(answer, asked)];
      const most = Math.max(...rows.map((row) => row[measure]));
      const share = ["", (row) => bar(row[measure], most, "plain", percent(row[measure], totals[measure]))];
      const isByDay = asked.by.includes("day") && answer.days.length > 1;
      const columns = [...keys, share, ...sums, isByDay && ["State#", (row) => finality(row.final)]];
      const footer = Object.fromEntries(sums.map(([title, read]) => [title.slice(0, -1), read(totals)]));
      footer[keys[0]?.[0]] = "In all";
      const save = download("counts", "counts", question, true);
      return [
        box("chips scope", summary(answer), chips(asked)),
        answer.notes?.map((text) => caution(withCode(text))),
        listing(list, { columns, rows, total, footer, download: save, none: "No clicks match." }),
        asked.by.includes("publisher") && fewClicks(rows),
      ];
    },
  });
}

/** A menu for each field that is summed by, and one more to add another. */
function grouping(by, fields) {
  function menu(value, at) {
    const names = [...new Set([...fields, value])].filter(
      (name) => name && (name === value || !by.includes(name)),
    );
    const onChange = ({ target }) =>
      choose({ by: by.toSpliced(at, 1, target.value).filter(Boolean).join(), ...UNSORTED });
    const label = at ? "And by" : "By";
    return html`
      <label class="field">${label}
        <select aria-label=${label} value=${value} onChange=${onChange}>
          ${at > 0 && html`<option value="">nothing else</option>`}
          ${names.map((name) => html`<option key=${name} value=${name}>${titleOf(name)}</option>`)}
        </select>
      </label>`;
  }
  return box("controls", [...by, ""].map(menu));
}

// A value narrows the page to itself, and opens by this field.
const OPENS_TO = {
  advertiser: "campaign",
  campaign: "ad",
  ad: "detail",
  publisher: "reason",
  reason: "ad",
  area: "province",
  province: "detail",
  subnet: "ip",
  ip: "user",
  agent: "publisher",
};

function keyColumn(name, asked) {
  function cell(row) {
    const value = row[name];
    if (value == null || value === "") return name === "reason" ? badge("valid", "good") : muted("none");
    if (name === "user") return userLink(value);
    if (name === "day" || name === "hour") return date(name === "day" ? value : hourLabel(value, asked));
    const content = name === "ad" ? adLabel(row) : id(value);
    const by =
      name === "ad" && asked.publisher
        ? "reason"
        : name === "ad" && asked.reason
          ? "publisher"
          : OPENS_TO[name];
    return by
      ? link(linkWith({ [name === "subnet" ? "ip" : name]: value, by, ...UNSORTED }), content)
      : content;
  }
  return [titleOf(name), cell, name];
}

const hourLabel = (hour, { day, by }) =>
  (day || by.includes("day") ? "" : `${hour.slice(0, 10)} `) + hourName(hour);

/** A rate needs more places than a share does. */
export const rate = (value) => (value == null ? muted("—") : `${(100 * value).toFixed(2)}%`);

/** A figure that no row has is left out. */
function figureColumns({ counts: rows, totals }, asked) {
  const has = (key) => rows.some((row) => row[key] != null);
  const places = placesOf([...rows, totals].flatMap((row) => [row.amount, row.waived]));
  const column = (title, key, show) => [
    title,
    (row) => (row[key] == null ? muted("—") : show(row[key])),
    key,
  ];
  const optional = [
    column("Amount#", "amount", (amount) => money(amount, places)),
    column("Waived#", "waived", (amount) => money(amount, places)),
    column("Impressions#", "impressions", number),
    column("CTR#", "ctr", rate),
    column("Conversions#", "conversions", number),
    column("Conversion rate#", "cvr", rate),
  ];
  return [
    ["Gross#", (row) => toClicks(row, "gross", asked), "gross"],
    ["Valid#", (row) => toClicks(row, "valid", asked), "valid"],
    ["Invalid#", (row) => toClicks(row, "invalid", asked), "invalid"],
    ...(has("invalid_share") ? [["Invalid share#", invalidShare, "invalid_bound"]] : []),
    ...optional.filter(([, , key]) => has(key)),
  ];
}

/** Links a figure to its single clicks, where those have a filter for all that the row is. */
function toClicks(row, key, { by, limit, offset, sort, ...filters }) {
  if (!row[key]) return muted(row[key] === null ? UNKNOWN : "0");
  const content = key === "invalid" ? html`<span class="alert">${number(row[key])}</span>` : number(row[key]);
  for (const name of by.filter((each) => each in row)) {
    if (name === "day") Object.assign(filters, { day: row.day, month: null, from: null, to: null });
    else if (name === "reason" && !row.reason) filters.valid = true;
    else if (row[name] && (FILTERS.includes(name) || name === "subnet"))
      filters[name === "subnet" ? "ip" : name] = row[name];
    else return content;
  }
  return link(linkFiltered("clicks", { ...filters, ...(key !== "gross" && { [key]: true }) }), content, {
    title: "Show these clicks",
  });
}

/** A share of few clicks is marked, so that 1 of 2 does not read as half of the traffic. */
export const invalidShare = ({ invalid, gross }) =>
  gross < FEW_CLICKS ? html`<span class="quiet">${percent(invalid, gross)}*</span>` : percent(invalid, gross);

export const fewClicks = (rows) =>
  rows.some((row) => row.gross < FEW_CLICKS) &&
  note(`* Under ${FEW_CLICKS} clicks, so the share says little.`);

function summary({ days, expired, final, empty_days: emptyDays }) {
  const run = ({ first, last }) => (first === last ? first : `${first} to ${last}`);
  const unclosed = emptyDays.filter((each) => !each.final).map(run);
  return note(
    [run({ first: days[0].day, last: days.at(-1).day }), " ", finality(final)],
    unclosed.length > 0 && ` No clicks yet, so not final: ${unclosed.join(", ")}.`,
    expired.length > 0 && ` Expired, and left out: ${expired.join(", ")}.`,
  );
}

const DAYS = { name: "days", noun: "day", sort: "-day", size: 31 };

function Days() {
  const columns = [
    ["Day", ({ day }) => link(linkWith({ day, month: null, from: null, to: null }), date(day)), "day"],
    ["Valid#", (row) => row.valid, "valid"],
    ["Invalid#", (row) => row.invalid, "invalid"],
    [
      "State#",
      (row) => [finality(row.final), !row.final && row.closes_ms && note(`until ${dateTime(row.closes_ms)}`)],
    ],
  ];
  return panel({
    title: "Days",
    hint: "A final day never changes again",
    reading: useAnswer("days", {}),
    draw: ({ days: rows, expired }) => [
      listing(DAYS, { columns, rows, download: download("days", "days"), none: "No day has clicks." }),
      gone(expired),
    ],
  });
}

const CONVERSION_COLUMNS = [
  ["Day", (row) => date(row.day), "day"],
  ["All#", (row) => row.conversions, "conversions"],
  ["With no click#", (row) => row.no_click ?? UNKNOWN, "no_click"],
];

function Conversions({ choices }) {
  const { month, ...days } = daysOf(choices);
  const question = month ? monthAsRange(month) : days;
  const save = download("conversions", "conversions", question);
  return panel({
    title: "Conversions",
    hint: "By the day on which they were made",
    reading: useAnswer("conversions", question, DEAR),
    draw: ({ conversions: rows }) =>
      listing({ ...DAYS, name: "conversions" }, { columns: CONVERSION_COLUMNS, rows, download: save }),
  });
}

// Single clicks. A search may read whole days, so it runs once, and shows what it has so far.

const PAGE_SIZE = 100;
const PAGED = { name: "clicks", noun: "click", size: PAGE_SIZE, paging: "cursor" };
// The route has one order, so only a result that fits on one page can be sorted.
const WHOLE = { name: "found", noun: "click", size: PAGE_SIZE, sort: "time_ms" };

export function ClicksPage({ choices }) {
  const question = { ...filtersOf(choices), ...pageOf(PAGED) };
  const reading = useReading(question, (source) => search(source, question), ONCE);
  return panel({
    title: "Single clicks",
    hint: "Each click with its verdict, its price and the rules that mark it",
    controls: [box("line", switcher("only", VERDICTS)), filterFields(choices)],
    reading,
    draw(answer, asked) {
      const { clicks: rows, days, detail_gone: lost, next, total } = answer;
      if (!days.length) return noClicks(answer, asked);
      const listed = days.map(({ day }) => day).filter((day) => !lost.includes(day));
      const heading = [
        box("chips scope", note(nameDays(listed)), chips(asked)),
        answer.note && caution(withCode(answer.note)),
        gone(answer.expired),
      ];
      const [columns, save] = [clickColumns(answer), download("clicks", "clicks", question, true)];
      if (reading.isPart)
        return [
          heading,
          caution(`Still searching: ${counted(rows.length, "click")} found so far…`),
          rows.length > 0 && table(columns, rows),
        ];
      if (!next && !asked.cursor)
        return [heading, listing(WHOLE, { columns, rows, download: save, none: "No clicks match." })];
      return [
        heading,
        listing(PAGED, {
          columns: columns.map((column) => column.slice(0, 2)),
          rows,
          next,
          total,
          download: save,
        }),
        note(
          "In the order in which they are stored. To sort them, narrow them to one page or download them.",
        ),
      ];
    },
  });
}

/** A page of the route may be short or empty, so it is asked until this page is full or the clicks end. */
async function search({ get, show }, question) {
  const clicks = [];
  for (let cursor = question.cursor; ; ) {
    const answer = await get("clicks", { ...question, cursor, limit: PAGE_SIZE - clicks.length });
    await nameAds(get, answer.clicks);
    clicks.push(...answer.clicks);
    if (!answer.next) return { ...answer, clicks };
    show({ ...answer, clicks: [...clicks] });
    if (clicks.length === PAGE_SIZE)
      return { ...answer, clicks, total: await totalOf(get, question, answer) };
    cursor = answer.next;
  }
}

/** Stored sums give it for a few filters. For the others only a full search would. */
async function totalOf(get, { limit, cursor, ...filters }, { detail_gone: lost }) {
  if (FILTERS.some((name) => filters[name] && !["ad", "publisher", "reason"].includes(name))) return null;
  const { counts } = await get("counts", { ...filters, by: "day", brief: true });
  return sum(counts.filter((row) => !lost.includes(row.day)).map((row) => row.gross));
}

function clickColumns({ clicks, fields }) {
  const narrow = (name) => (click) => click[name] && link(linkWith({ [name]: click[name] }), id(click[name]));
  const places = placesOf(clicks.map((click) => click.price));
  const own = ["publisher", "ip"].filter((name) => fields.includes(name));
  const others = fields.filter((name) => !own.includes(name) && name !== "cost");
  const detail = (click) =>
    others.map((name) => click[name] && html`<p class="note field-value">${name}: ${id(click[name])}</p>`);
  return [
    ["Time", ({ time_ms: ms }) => date(`${dateTime(ms)}.${String(ms).slice(-3)}`), "time_ms"],
    ["Verdict", verdict, "reason"],
    ["User", (click) => (click.user ? userLink(click.user) : muted("forgotten")), "user"],
    ["Ad", (click) => link(linkWith({ ad: click.ad }), adLabel(click)), "ad"],
    ["Place", (click) => [id(click.province), " ", id(click.city)], "province"],
    ...own.map((name) => [LABELS[name], narrow(name), name]),
    ["Price#", (click) => click.price && money(click.price, places), "price"],
    ...(others.length ? [["More", detail]] : []),
  ];
}

function verdict({ valid, credited, reason, marked_by: marks }) {
  const others = marks.filter((rule) => rule !== reason);
  return [
    valid ? badge("valid", "good") : badge(id(reason), "bad"),
    credited && [" ", badge("credited", "warn")],
    others.length > 0 && note(valid ? " In shadow: " : " Also: ", id(others.join(", "))),
  ];
}
