// The one way to show a list: with its total, sorting, paging both ways and a download of all its rows.
// Its order and page are choices in the address, named `<name>.sort` and `<name>.page`.

import { el } from "./dom.js";
import { Download } from "./download.js";
import { counted, number } from "./format.js";
import { chosen, linkWith } from "./link.js";
import { button, empty, table } from "./widgets.js";

const byValue = new Intl.Collator("en", { numeric: true });

export class Listing {
  #download = new Download();

  /**
   * `sort` is the first order: a key of the rows, after a minus for the largest first. `paging` says who pages:
   *   "here":   the answer holds every row, and they are sorted and paged in the browser;
   *   "offset": the route takes `sort`, `offset` and `limit`, and gives a `total`;
   *   "cursor": the route takes `cursor` and `limit`, and gives `next`. The address keeps the way back.
   */
  constructor({ name, noun = "row", sort, size = 50, paging = "here" }) {
    Object.assign(this, { name, noun, firstSort: sort, size, paging });
  }

  /** The parameters that fetch the chosen page. Spread them into the panel's question. */
  ask() {
    const { size: limit } = this;
    if (this.paging === "cursor") return { limit, sort: this.#sort, cursor: this.#cursors.at(-1) };
    return this.paging === "offset" ? { limit, sort: this.#sort, offset: this.#offset } : {};
  }

  /**
   * A column is [heading, row => content, key], and sorts only if it has a key. `total` counts the rows of
   * all pages, and `next` is a route's cursor. `download` is {path, list, question}: see Download.
   * `footer` has a cell's content for some headings, such as their sums. `none` is shown for no rows.
   * show(rows) draws a page as something other than a table, and then there are no columns.
   */
  draw({ columns, rows, total, next, download, footer, show, none = "None." }) {
    if (this.paging === "here") [total, rows] = [rows.length, this.#pageOf(rows)];
    if (!rows.length && !this.#offset) return empty(none);
    const hasNext = this.paging === "cursor" ? next : this.#offset + rows.length < total;
    const summary = el("span.note", { role: "status" }, this.#describe(rows.length, total, hasNext));
    return el(
      ".listing",
      el(".line", summary, download && this.#download.of(download)),
      rows.length > 0 && (show?.(rows) ?? table(columns, rows, { footer, heading: this.#heading })),
      (hasNext || this.#offset > 0) && this.#pager(hasNext),
    );
  }

  get #sort() {
    return chosen()[`${this.name}.sort`] ?? this.firstSort;
  }

  get #cursors() {
    return chosen()[`${this.name}.page`]?.split("~") ?? [];
  }

  get #offset() {
    if (this.paging === "cursor") return this.#cursors.length * this.size;
    return Math.max(0, parseInt(chosen()[`${this.name}.page`]) - 1 || 0) * this.size;
  }

  #pageOf(rows) {
    return this.sorted(rows).slice(this.#offset, this.#offset + this.size);
  }

  /** All the rows in the chosen order. */
  sorted(rows) {
    const [, minus, key] = /^(-?)(.*)$/s.exec(this.#sort ?? "");
    const compare = ({ [key]: a }, { [key]: b }) =>
      (a == null) - (b == null) || (minus ? -1 : 1) * (typeof a === "number" ? a - b : byValue.compare(a, b));
    return rows.toSorted(compare);
  }

  #describe(shown, total, hasNext) {
    if (!shown) return `This page is past the end${total == null ? "" : ` of ${counted(total, this.noun)}`}.`;
    if (!hasNext && !this.#offset) return counted(shown, this.noun);
    const span = `${number(this.#offset + 1)} to ${number(this.#offset + shown)}`;
    total ??= hasNext ? null : this.#offset + shown;
    return total == null ? `${span}, and more follow` : `${span} of ${counted(total, this.noun)}`;
  }

  #heading = (label, isNumber, key) => {
    if (!key) return [{}, label];
    const ariaSort = { [key]: "ascending", [`-${key}`]: "descending" }[this.#sort] ?? null;
    const descending = ariaSort ? ariaSort === "ascending" : isNumber;
    const changes = { [`${this.name}.sort`]: descending ? `-${key}` : key, [`${this.name}.page`]: null };
    return [{ ariaSort }, el("a", { href: linkWith(changes) }, label)];
  };

  #pager(next) {
    const page = this.#offset / this.size + 1;
    const [back, on] =
      this.paging === "cursor"
        ? [this.#cursors.slice(0, -1).join("~"), [...this.#cursors, next].join("~")]
        : [page > 2 ? page - 1 : null, page + 1];
    // A step that leads nowhere keeps its place, so that it keeps the keyboard's focus.
    const step = (label, isOpen, to) =>
      isOpen
        ? button(label, linkWith({ [`${this.name}.page`]: to }), { onclick: returnToTop })
        : el("a.button", { role: "link", ariaDisabled: "true", tabIndex: 0 }, label);
    const steps = [step("First", page > 1), step("Previous", page > 1, back), step("Next", next, on)];
    return el(".pager", steps);
  }
}

function returnToTop({ target }) {
  const listing = target.closest(".listing");
  if (listing.getBoundingClientRect().top < 60) listing.scrollIntoView();
}
