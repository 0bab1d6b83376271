// Text and links. Text only ever becomes text nodes, so no id or keyword can be read as markup.

import { linkFiltered, linkWith } from "./address.js";
import { moment, number } from "./format.js";

/** @type {(strings: TemplateStringsArray, ...values: any[]) => any} */
export const html = htm.bind(preact.h);

export const empty = (...text) => html`<p class="empty">${text}</p>`;

export const note = (...text) => html`<p class="note">${text}</p>`;

export const caution = (...text) => html`<p class="caution" role="status">${text}</p>`;

export const problem = (...text) => html`<p class="problem" role="alert">${text}</p>`;

export const muted = (...text) => html`<span class="muted">${text}</span>`;

export const code = (text) => html`<code>${text}</code>`;

/** A worker's sentence, whose commands are in backticks. */
export const withCode = (text) => text.split("`").map((part, at) => (at % 2 ? code(part) : part));

/** `tone` is good, warn, bad or plain. */
export const badge = (text, tone = "plain") => html`<span class="badge ${tone}">${text}</span>`;

export const finality = (isFinal) => (isFinal ? badge("final", "good") : badge("open"));

/** Isolated, so that an id in a right-to-left script cannot reorder the text around it. */
export const id = (text) => html`<bdi class=${text?.length > 16 ? "id long" : "id"}>${text}</bdi>`;

export const date = (text) => html`<time>${text}</time>`;

export const time = (when) => date(moment(when));

/** `prefix` comes before the id of an ad that has no name. */
export const adLabel = ({ ad, name = null }, prefix = "") =>
  name
    ? html`<span class="ad">${id(name)} <span class="quiet">(${id(ad)})</span></span>`
    : html`<span class="ad">${prefix}${id(ad)}</span>`;

export const link = (href, content, more = {}) => html`<a href=${href} ...${more}>${content}</a>`;

/** The attribute that marks the chosen one of several links. */
export const current = (isChosen) => ({ "aria-current": isChosen ? "true" : undefined });

export const userLink = (user) => link(linkWith({ user }), id(user));

/** A count that leads to its single clicks. `filters` are those of /api/clicks. */
export const clicksLink = (count, filters) =>
  count ? link(linkFiltered("clicks", filters), number(count), { title: "Show these clicks" }) : "0";
