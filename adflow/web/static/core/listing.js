// The one way to show a list: with its total, sorting, paging both ways and a download of all its rows.
// Its order and page are choices in the address, named `<name>.sort` and `<name>.page`.

import { choose, chosen, linkWith, query } from "./address.js";
import { getFile, useAction } from "./api.js";
import { button, inOwnWords } from "./controls.js";
import { counted, micros, number } from "./format.js";
import { box } from "./panel.js";
import { empty, html, link, problem } from "./widgets.js";

const { useEffect } = preactHooks;

/**
 * @typedef {object} List
 * @property {string} name
 * @property {string} [noun]
 * @property {string} [sort] The first order: a key of the rows, after a minus for the largest first.
 * @property {number} [size]
 * @property {(row: any) => any} [countedBy] What `size` counts, if several rows can have one of those.
 * @property {string} [paging] With "offset" the route takes `sort`, `offset` and `limit`, and gives a `total`.
 *   With "cursor" it takes `cursor` and `limit`, and gives `next`. Otherwise the answer holds every row.
 *
 * A column is [heading, row => content, key]. It sorts if it has a key, and a heading that ends in "#" marks
 * one of numbers. A column that is false is left out.
 * @typedef {any[] | false | null | undefined} Column
 */

const SIZE = 50;
const WIDEST_ON_A_PHONE = 3;
// These keys hold exact decimals in text.
const AMOUNTS = ["amount", "waived", "adjusted", "net", "price", "billed", "cpc"];
const byValue = new Intl.Collator("en", { numeric: true });

const sortOf = (list) => chosen()[`${list.name}.sort`] ?? list.sort;
const cursorsOf = (list) => chosen()[`${list.name}.page`]?.split("~") ?? [];

function pageNumber(list) {
  if (list.paging === "cursor") return cursorsOf(list).length + 1;
  return Math.max(1, parseInt(chosen()[`${list.name}.page`], 10) || 1);
}

/**
 * The parameters that fetch the chosen page.
 * @param {List} list
 */
export function pageOf(list) {
  const [limit, sort] = [list.size ?? SIZE, sortOf(list)];
  if (list.paging === "cursor") return { limit, sort, cursor: cursorsOf(list).at(-1) };
  return { limit, sort, offset: (pageNumber(list) - 1) * limit };
}

/** All the rows in the chosen order. Those that lack the key come last. */
export function sorted(list, rows) {
  const sort = sortOf(list) ?? "";
  const [key, sign] = [sort.replace(/^-/, ""), sort.startsWith("-") ? -1 : 1];
  const ascending = (a, b) => {
    if (AMOUNTS.includes(key)) return Number(micros(a) - micros(b));
    return typeof a === "number" ? a - b : byValue.compare(a, b);
  };
  const known = rows.filter((row) => row[key] != null).sort((a, b) => sign * ascending(a[key], b[key]));
  return [...known, ...rows.filter((row) => row[key] == null)];
}

/**
 * @param {List} list
 * @param {object} content
 * @param {any[]} content.rows
 * @param {Column[]} [content.columns]
 * @param {(rows: any[]) => any} [content.show] Draws a page as something other than a table.
 * @param {number} [content.total] The rows of all pages.
 * @param {string} [content.next] The route's cursor.
 * @param {any} [content.download] See `download`.
 * @param {object} [content.footer] A cell's content for some headings, such as their sums.
 * @param {any} [content.none] What is shown for no rows.
 */
export function listing(list, { columns = [], rows, total, next, download, footer, show, none = "None." }) {
  const { noun = "row", size = SIZE } = list;
  const offset = (pageNumber(list) - 1) * size;
  if (!list.paging) [total, rows] = [rows.length, sorted(list, rows).slice(offset, offset + size)];
  if (!rows.length) return offset ? html`<${ToFirstPage} name=${list.name} rows=${rows} />` : empty(none);
  const end = offset + (list.countedBy ? new Set(rows.map(list.countedBy)).size : rows.length);
  const hasNext = list.paging === "cursor" ? Boolean(next) : end < (total ?? 0);
  const whole = hasNext ? total : end;
  const span = `${number(offset + 1)} to ${number(end)}`;
  const ofAll = whole == null ? `${span}, and more follow` : `${span} of ${counted(whole, noun)}`;
  const isPaged = hasNext || offset > 0;
  return box(
    "listing",
    box(
      "line",
      html`<span class="note" role="status">${isPaged ? ofAll : counted(end, noun)}</span>`,
      download,
    ),
    show ? show(rows) : table(columns, rows, { footer, list }),
    isPaged && pager(list, hasNext, next),
  );
}

/** A page past the end, as when the list has shrunk, gives way to the first. */
function ToFirstPage({ name, rows }) {
  useEffect(() => choose({ [`${name}.page`]: null }, { replace: true }), [rows]);
  return empty("Loading…");
}

function pager(list, hasNext, next) {
  const [page, cursors] = [pageNumber(list), cursorsOf(list)];
  const [back, on] =
    list.paging === "cursor"
      ? [cursors.slice(0, -1).join("~"), [...cursors, next].join("~")]
      : [page > 2 ? page - 1 : null, page + 1];
  const onClick = ({ target }) => {
    const element = target.closest(".listing");
    if (element.getBoundingClientRect().top < 100) element.scrollIntoView();
  };
  // A step that leads nowhere keeps its place, so that it keeps the keyboard's focus.
  const step = (label, isOpen, to) => {
    const href = isOpen ? linkWith({ [`${list.name}.page`]: to }) : undefined;
    const state = isOpen ? { onClick } : { role: "link", "aria-disabled": true };
    return link(href, label, { class: "button", tabindex: 0, ...state });
  };
  return box("pager", step("First", page > 1), step("Previous", page > 1, back), step("Next", hasNext, on));
}

/**
 * On a phone, each row of a wide table wraps, with the headings beside the values.
 * @param {Column[]} columns
 * @param {any[]} rows
 * @param {{footer?: object, list?: List}} options
 */
export function table(columns, rows, { footer, list } = {}) {
  const parts = columns
    .filter((column) => !!column)
    .map(([title, read, key]) => ({
      label: title.replace(/#$/, ""),
      read,
      key,
      isNumber: title.endsWith("#"),
    }));
  const cell = ({ label, isNumber }, content) => html`
    <td class=${isNumber ? "number" : undefined} data-label=${label}>
      ${typeof content === "number" ? number(content) : content}
    </td>`;
  const line = (read) => html`<tr>${parts.map((part) => cell(part, read(part)))}</tr>`;
  const isWide = parts.filter(({ label }) => label).length > WIDEST_ON_A_PHONE;
  return html`
    <div class="scroll">
      <table class=${isWide ? "wide" : undefined}>
        <thead><tr>${parts.map((part) => heading(part, list))}</tr></thead>
        <tbody>${rows.map((row) => line(({ read }) => read(row)))}</tbody>
        ${footer && html`<tfoot>${line(({ label }) => footer[label])}</tfoot>`}
      </table>
    </div>`;
}

function heading({ label, isNumber, key }, list) {
  const classes = isNumber ? "number" : undefined;
  if (!key || !list) return html`<th class=${classes}>${label}</th>`;
  const order = { [key]: "ascending", [`-${key}`]: "descending" }[sortOf(list)];
  const descending = order ? order === "ascending" : isNumber;
  const href = linkWith({ [`${list.name}.sort`]: descending ? `-${key}` : key, [`${list.name}.page`]: null });
  return html`<th class=${classes} aria-sort=${order}>${link(href, label)}</th>`;
}

// What pages a listing, and so has no part in its file's name.
const UNNAMED = ["limit", "offset", "cursor", "sort"];

/**
 * The button that saves the rows under the key `list` of the route `path`. Give it the question as it is now,
 * and not that of the answer on screen, which may be about to change.
 */
export const download = (path, list, question = {}, hasParquet = false) =>
  html`<${Download} ...${{ path, list, question, hasParquet }} />`;

function Download({ path, list, question, hasParquet }) {
  const { run, isRunning, outcome } = useAction(query(question));

  async function save(format) {
    const { blob, name } = await getFile(path, { ...question, ...format });
    const filters = Object.entries(question).filter(([key, value]) => value && !UNNAMED.includes(key));
    const [, stem, ending] = /^(.*)(\.\w+)$/.exec(name) ?? [];
    const file = [stem, ...filters.flat()].join("-").slice(0, 120) + ending;
    const href = URL.createObjectURL(blob);
    Object.assign(document.createElement("a"), { href, download: file }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }

  const offer = (label, format) => button(label, () => run(() => save(format)), { isOff: isRunning });
  return box(
    "download",
    outcome && problem(`Nothing was saved. ${inOwnWords(outcome.text)}`),
    offer(isRunning ? "Downloading…" : "Download CSV", { csv: list }),
    hasParquet && offer("Parquet", { parquet: list }),
  );
}
