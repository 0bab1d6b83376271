// The pieces that panels share.

import { el } from "./dom.js";
import { moment, number, percent } from "./format.js";
import { choose, linkWith } from "./link.js";

const WIDEST_ON_A_PHONE = 4;

export const empty = (...text) => el("p.empty", ...text);

/** Says that the detail of these days is gone. Gives nothing for no days. */
export const gone = (days = []) =>
  days.length > 0 && note(`The detail of ${nameDays(days)} has expired, and is left out.`);

/** Says that these days have no hours of invalid clicks. Gives nothing for no days. */
export const validOnly = (days = []) =>
  days.length > 0 &&
  note(`Only the valid clicks of ${nameDays(days)} are known by hour, since release 1 stored no others.`);

export const nameDays = (days) =>
  days.length > 4 ? `${days.length} days (${days[0]} to ${days.at(-1)})` : days.join(", ");

export const note = (...text) => el("p.note", ...text);

export const caution = (...text) => el("p.caution", { role: "status" }, ...text);

/** `tone` is good, warn, bad or plain. */
export const badge = (text, tone = "plain") => el(`span.badge.${tone}`, text);

/** Isolated, so that an id in a right-to-left script cannot reorder the text around it. */
export const id = (text) => el("bdi.id", text);

export const time = (when) => el("time", moment(when));

export const userLink = (user) => el("a", { href: linkWith({ user }) }, id(user));

export const button = (label, href, properties = {}) => el("a.button", { href, ...properties }, label);

export const section = (title, ...content) => el(".stack", el("h3", title), content);

export const figures = (...each) => el(".figures", each);

export const finality = (isFinal) => (isFinal ? badge("final", "good") : badge("open"));

export const figure = (label, value, detail, tone = "plain") =>
  el(`.figure.${tone}`, el("span.label", label), el("strong", value), el("span.muted", detail));

/** `share` is the value's part of the whole, as text to put beside the bar. */
export function bar(value, most, tone = "plain", share = null) {
  const filled = el(`span.${tone}`);
  filled.style.width = `${most ? Math.min(100, (100 * value) / most) : 0}%`;
  return el("span.bar", el("span.track", filled), share && el("span.share", share));
}

/** Rows of [label, value], with bars in proportion. With a `whole`, each bar has its share of that. */
export function ranking(rows, whole) {
  const most = Math.max(...rows.map(([, value]) => value));
  const item = ([label, value]) => {
    const share = whole > 0 && percent(value, whole);
    return el("li", el("span", label), bar(value, most, "plain", share), el("span.number", number(value)));
  };
  return el("ol.ranking", rows.map(item));
}

/**
 * A column is [heading, row => content]; a heading that ends in "#" marks one of numbers. On a phone, each row
 * of a wide table wraps, with the headings beside the values. For a list that can grow, use a Listing.
 */
export function table(columns, rows, { footer, heading = (label) => [{}, label] } = {}) {
  const parts = columns.map(([title, read, key]) => {
    const label = title.replace(/#$/, "");
    return { label, read, key, kind: label === title ? "" : ".number" };
  });
  const cell = ({ label, kind }, content) => {
    const element = el(`td${kind}`, typeof content === "number" ? number(content) : content);
    element.dataset.label = label;
    return element;
  };
  const head = parts.map(({ label, kind, key }) => el(`th${kind}`, ...heading(label, Boolean(kind), key)));
  const line = (read) => el("tr", ...parts.map((part) => cell(part, read(part))));
  const isWide = parts.filter(({ label }) => label).length > WIDEST_ON_A_PHONE;
  return el(
    ".scroll",
    el(
      isWide ? "table.wide" : "table",
      el("thead", el("tr", head)),
      el("tbody", ...rows.map((row) => line(({ read }) => read(row)))),
      footer &&
        el(
          "tfoot",
          line(({ label }) => footer[label]),
        ),
    ),
  );
}

/** Links that set one choice. `options` are [value, label], and the first is the default. */
export function switcher(name, options, choices, alsoChange = {}) {
  const current = choices[name] ?? options[0][0];
  return el(
    ".switcher",
    options.map(([value, label]) => {
      const href = linkWith({ [name]: value, ...alsoChange });
      return el("a", { href, ariaCurrent: value === current ? "true" : null }, label);
    }),
  );
}

/** An input that sets one choice, on Enter or when it is left. `alsoChange` may be a function of its text. */
export function filter(name, label, choices, properties = {}, alsoChange = {}) {
  const onchange = ({ target }) => {
    const text = target.value.trim();
    const others = typeof alsoChange === "function" ? alsoChange(text) : alsoChange;
    if (target.validity.valid) choose({ [name]: text, ...others });
  };
  return el("label.field", label, el("input", { name, value: choices[name] ?? "", onchange, ...properties }));
}
