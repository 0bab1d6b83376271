// What can be pressed or typed in, and dialogs.

import { choose, chosen, linkWith } from "./address.js";
import { get } from "./api.js";
import { sentence } from "./format.js";
import { box } from "./panel.js";
import { current, html, link, note, problem, withCode } from "./widgets.js";

const { useContext, useId, useLayoutEffect, useRef, useState } = preactHooks;

/** The role of the token that this tab holds. */
export const Role = preact.createContext("read");

/** The labels of the API's parameters. */
export const LABELS = {
  ad: "Ad",
  advertiser: "Advertiser",
  campaign: "Campaign",
  publisher: "Publisher",
  user: "User",
  ip: "IP",
  agent: "Agent",
  id: "Click id",
  area: "Area",
  province: "Province",
  reason: "Reason",
  rule: "Marked by",
  day: "Day",
  month: "Month",
  from: "From",
  to: "To",
  end: "Hour ending",
  threshold: "Threshold",
  actor: "Who",
};
const SUGGESTED = ["ad", "advertiser", "campaign", "publisher", "reason", "rule"];

export const AS_DAY = { type: "date", min: "2000-01-01" };

/** The API starts a message with the parameter at fault, which a person knows by its field's label. */
export const inOwnWords = (message) =>
  sentence(message.replace(/^(\w+): /, (_, name) => (LABELS[name] ? `${LABELS[name]}: ` : "")));

/** A button that stays focusable while it cannot be pressed. */
export const button = (label, onClick, { isOff = false, ...more } = /** @type {any} */ ({})) => html`
  <button type="button" aria-disabled=${isOff || undefined} onClick=${isOff ? null : onClick} ...${more}>
    ${label}
  </button>`;

export const field = (label, attributes) =>
  html`<label class="field">${label}<input ...${attributes} /></label>`;

/** Calls onSubmit with the form's named values. */
export function form(classes, onSubmit, ...content) {
  const submit = (event) => {
    event.preventDefault();
    onSubmit(Object.fromEntries(new FormData(event.target)));
  };
  return html`<form class=${classes} onSubmit=${submit}>${content}</form>`;
}

/** What came of a button's action: see useAction. */
export const outcomeOf = ({ outcome }) =>
  outcome &&
  (outcome.tone === "problem"
    ? problem(withCode(inOwnWords(outcome.text)))
    : html`<p class=${outcome.tone} role="status">${withCode(outcome.text)}</p>`);

/** Links that set one choice. `options` maps its values to their labels, and the first is the default. */
export function switcher(name, options, also = {}, value = chosen()[name] ?? Object.keys(options)[0]) {
  const option = ([each, label]) => link(linkWith({ ...also, [name]: each }), label, current(each === value));
  return box("switcher", Object.entries(options).map(option));
}

/**
 * A field that sets one choice, on Enter or when it is left. A field of names suggests them as one types.
 * `also` has other choices to change with it, or gives them for the text.
 * @param {{label?: string, value?: string, also?: any, [attribute: string]: any}} options
 */
export const filter = (name, options = {}) => html`<${Filter} name=${name} ...${options} />`;

function Filter({ name, label = LABELS[name], value = chosen()[name] ?? "", also = {}, ...attributes }) {
  const [text, setText] = useState(value);
  const [names, setNames] = useState([]);
  const [list, asks] = [useId(), useRef(0)];
  useLayoutEffect(() => setText(value), [value]);

  async function suggest(contains) {
    const ask = ++asks.current;
    await new Promise((resolve) => setTimeout(resolve, 150));
    if (!SUGGESTED.includes(name) || ask !== asks.current) return;
    // The field works without suggestions, and its panel reports an outage.
    const answer = await get("names", { kind: name, text: contains }).catch(() => ({ names: [] }));
    if (ask === asks.current) setNames(answer.names);
  }

  function onInput({ target }) {
    setText(target.value);
    suggest(target.value.trim());
  }

  function onChange({ target }) {
    const typed = target.value.trim();
    if (target.validity.valid)
      choose({ [name]: typed, ...(typeof also === "function" ? also(typed) : also) });
  }

  const options = names.map(({ value, name }) => html`<option value=${value}>${name}</option>`);
  const onFocus = () => suggest(text);
  const input = {
    name,
    value: text,
    list,
    onInput,
    onChange,
    onFocus,
    autocomplete: "off",
    placeholder: "All",
  };
  return [field(label, { ...input, ...attributes }), html`<datalist id=${list}>${options}</datalist>`];
}

/** The fields that choose a month or a range of days. `month` is the month that the page is on, if any. */
export function periodFilters(month = chosen().month ?? "") {
  const asMonth = { type: "month", min: "2000-01", pattern: "\\d{4}-\\d\\d", placeholder: "2020-08" };
  return [
    filter("month", { ...asMonth, value: month, also: { from: null, to: null } }),
    ...["from", "to"].map((name) => filter(name, { ...AS_DAY, also: { month: null } })),
  ];
}

/** Put around the controls that change something. The worker refuses a lesser role in any case. */
export function ForOperators({ children }) {
  const may = useContext(Role) === "operate";
  return html`
    <fieldset class="for-operators" disabled=${!may}>
      ${children}${!may && note("This needs a token with the role operate.")}
    </fieldset>`;
}

/** A modal dialog, open for as long as it is drawn. The focus then returns to where it was. */
export function Dialog({ onClose, children, ...attributes }) {
  const dialog = useRef(/** @type {any} */ (null));
  useLayoutEffect(() => {
    dialog.current.showModal();
    return () => dialog.current.close();
  }, []);
  // Only the backdrop is the dialog itself; its content fills the rest.
  const onPointerDown = ({ target }) => target === dialog.current && onClose();
  const onCancel = (event) => {
    event.preventDefault();
    onClose();
  };
  return html`<dialog ref=${dialog} ...${{ onCancel, onPointerDown, ...attributes }}>${children}</dialog>`;
}

/** Asks before something is changed or lost. Enter and Escape both decline. */
export const confirmation = ({ title, content, yes, onYes, onNo }) => html`
  <${Dialog} class="prompt wide" aria-label=${title} onClose=${onNo}>
    <div class="stack">
      <h2>${title}</h2>
      ${content}
      ${box("pager", button("Cancel", onNo, { autofocus: true }), button(yes, onYes, { class: "primary" }))}
    </div>
  <//>`;
