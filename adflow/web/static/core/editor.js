// A file that has versions, such as the rules: its history, and an editor that loses nothing unasked.

import { choose, linkWith } from "./address.js";
import { sendCommand, useAction, useAllPages, useAnswer } from "./api.js";
import { button, confirmation, Dialog, ForOperators, field, form, outcomeOf } from "./controls.js";
import { bytes, counted, money, number } from "./format.js";
import { download, listing } from "./listing.js";
import { box, card, panel, readingOf } from "./panel.js";
import { caution, html, id, link, note, problem, time } from "./widgets.js";

const { useEffect, useMemo, useRef, useState } = preactHooks;

// The worker's limit for a file with all its lists.
const MOST_BYTES = 32 << 20;
const MOST_CHANGED_LINES = 400;

/**
 * @typedef {object} FileKind
 * @property {string} path Its routes are `path`, `path/file` and `path/history`.
 * @property {string} noun
 * @property {string} hint
 * @property {(answer: any) => boolean} isSettled Whether the open days have followed an applied version.
 * @property {(text: string) => string | false} warn What to say before this text is applied.
 * @property {(version: any) => any} describe What a version changed.
 * @property {boolean} [hasLists]
 * @property {any} [Trial] Shows what the `request` would do.
 */

/** @param {{kind: FileKind}} properties */
export function Versions({ kind }) {
  const name = ({ version }) => link(linkWith({ version }), `Version ${version}`);
  const change = (row) =>
    box(
      "prose",
      html`<bdi>${row.reason}</bdi>`,
      row.actor && note("By ", id(row.actor)),
      kind.describe(row),
      row.amount && note(`${counted(row.clicks, "click")} moved, for ${money(row.amount)}.`),
    );
  const columns = [
    ["Version", (row) => [name(row), note(time(row.time_ms))], "version"],
    ["Change", change],
  ];
  const list = { name: "versions", noun: "version", sort: "-version", size: 5 };
  const save = download(`${kind.path}/history`, "versions");
  return panel({
    title: "Versions",
    hint: "The newest is in force for the open days. Open one to read or restore it.",
    reading: useAllPages(`${kind.path}/history`, {}, "versions"),
    draw: (rows) =>
      listing(list, { columns, rows, download: save, none: `No ${kind.noun} have been applied.` }),
  });
}

// By path: {text, lists, from}, where `from` is the version that the draft began from. The lists may be too
// large for the tab's storage, so after a reload only their names are known, as `lost`.
const drafts = new Map();

function useDraft(path) {
  const key = `adflow.${path}`;
  const [draft, setDraft] = useState(
    () => drafts.get(path) ?? JSON.parse(sessionStorage.getItem(key) ?? "null"),
  );
  function keep(next) {
    drafts.set(path, next);
    setDraft(next);
    sessionStorage.removeItem(key);
    try {
      if (next)
        sessionStorage.setItem(key, JSON.stringify({ ...next, lists: {}, lost: Object.keys(next.lists) }));
    } catch {
      // It is too large to keep, so the browser asks before the tab is left.
    }
  }
  return [draft, keep];
}

addEventListener("beforeunload", (event) => {
  const isUnsaved = ([path, draft]) => draft && !sessionStorage.getItem(`adflow.${path}`);
  if (sessionStorage.length && [...drafts].some(isUnsaved)) event.preventDefault();
});

/** @param {{kind: FileKind, version?: string, prepared?: string}} properties */
export function Editor({ kind, version, prepared }) {
  const inForce = useAnswer(`${kind.path}/file`, {});
  const stored = inForce.answer;
  const [draft, keep] = useDraft(kind.path);
  const [question, ask] = useState(/** @type {any} */ (null));
  const [tried, setTried] = useState(/** @type {any} */ (null));
  const [text, lists] = [draft?.text ?? stored?.text ?? "", draft?.lists ?? {}];
  const action = useAction(text);
  const [area, reason] = [useRef(/** @type {any} */ (null)), useRef(/** @type {any} */ (null))];
  const edit = (changes) => keep({ text, lists, from: draft?.from ?? stored.version, ...changes });
  const request = { text, ...(kind.hasLists && { lists: byQuotedName(lists, text) }) };
  const isOutdated = draft && stored?.version > draft.from && !action.isRunning;

  /** Goes on at once if there is no draft to lose. */
  function replaceDraft(yes, replacement) {
    if (!draft) return keep(replacement);
    const content = [
      note("These changes of yours will be lost:"),
      difference(stored.text, text),
      listNames(lists),
    ];
    ask({ title: "Give up the draft?", content, yes, onYes: () => keep(replacement) });
  }

  const apply = (values) =>
    action.run(async (tell) => {
      const body = { ...request, reason: values.reason, from_version: draft?.from ?? stored.version };
      tell("Applying…");
      const answer = await sendCommand(kind.path, body, tell, kind.isSettled).catch((error) => {
        pointAtError(area.current, error.message);
        throw error;
      });
      // What was typed in the meantime is a draft of the version that has just been applied.
      const latest = drafts.get(kind.path);
      keep(latest && latest !== draft ? { ...latest, from: answer.version } : null);
      setTried(null);
      reason.current?.form.reset();
      return [...answer.summary, ...answer.warnings].join(" ");
    });

  function askToApply(values) {
    if (isOutdated) return apply(values);
    const unnamed = Object.keys(lists).filter((name) => !text.includes(name));
    const warnings = [
      kind.warn(text),
      unnamed.length > 0 && `No rule names ${unnamed.join(", ")}, so it has no effect.`,
    ];
    const content = [
      warnings.map((each) => each && caution(each)),
      difference(stored.text, text),
      listNames(lists),
    ];
    ask({ title: `Apply these ${kind.noun}?`, content, yes: "Yes, apply", onYes: () => apply(values) });
  }

  const open = ([[, content]]) =>
    replaceDraft("Open the file", { text: content, lists, from: stored.version });
  const addLists = (files) => edit({ lists: { ...lists, ...Object.fromEntries(files) } });
  const restore = (old) => replaceDraft("Restore", { ...old, from: stored.version });
  const addPrepared = () => {
    edit({ text: `${text.trimEnd()}\n\n${prepared}`.trimStart() });
    choose({ add: null }, { replace: true });
  };
  const controls = stored && [
    filePicker("Open a file", open, action),
    kind.hasLists && filePicker("Add lists", addLists, action, true),
    button("Discard changes", () => replaceDraft("Discard", null), { isOff: !draft }),
  ];
  const applying = form(
    "controls",
    askToApply,
    field("Reason", { ref: reason, name: "reason", required: true, autocomplete: "off" }),
    html`<button class="primary" aria-disabled=${action.isRunning || undefined}>Apply</button>`,
  );
  const isTrialOutdated = tried && JSON.stringify(tried.request) !== JSON.stringify(request);
  const onError = (message) => pointAtError(area.current, message);
  const draw = () =>
    box(
      "halves",
      box(
        "stack",
        note(stateOf(draft, stored, kind)),
        html`<${TextArea} label="${kind.noun} file" ...${{ area, text, edit }} />`,
        kind.hasLists && listsOf(lists, stored.lists, (next) => edit({ lists: next })),
        box(
          "controls actions",
          kind.Trial && button("Try", () => setTried({ request, turn: (tried?.turn ?? 0) + 1 })),
          html`<${ForOperators}>${applying}<//>`,
        ),
      ),
      box(
        "stack",
        prepared && html`<${Prepared} text=${prepared} onAdd=${addPrepared} />`,
        draft?.lost?.length > 0 && caution(`Add these lists again: ${draft.lost.join(", ")}.`),
        outcomeOf(action),
        isOutdated && html`<${Conflict} ...${{ kind, draft, stored, edit }} />`,
        tried && html`<${kind.Trial} ...${tried} isOutdated=${isTrialOutdated} onError=${onError} />`,
        !tried && !isOutdated && draft && html`<${Difference} before=${stored.text} after=${text} />`,
      ),
    );
  const onYes = () => {
    ask(null);
    question.onYes();
  };
  return card(
    { title: `Change the ${kind.noun}`, hint: kind.hint, controls },
    readingOf(inForce, draw),
    question && confirmation({ ...question, onYes, onNo: () => ask(null) }),
    version && stored && html`<${OldVersion} ...${{ kind, version, stored, restore }} />`,
  );
}

function stateOf(draft, { version }, { noun }) {
  if (draft) return "A draft, which is not applied.";
  return version
    ? `Version ${version}, which is in force.`
    : `A file to start from. No ${noun} are in force.`;
}

function TextArea({ label, area, text, edit }) {
  const numbers = useRef(/** @type {any} */ (null));
  const count = text.split("\n").length;
  // The blank lines make up for the text area's scroll bar.
  const lines = useMemo(
    () => `${Array.from({ length: count }, (_, at) => at + 1).join("\n")}\n\n\n`,
    [count],
  );
  const onScroll = ({ target }) => numbers.current.scrollTo(0, target.scrollTop);
  const onInput = ({ target }) => edit({ text: target.value });
  return html`
    <div class="editor">
      <pre class="numbers" aria-hidden="true" ref=${numbers}>${lines}</pre>
      <textarea aria-label=${label} wrap="off" spellcheck=${false} autocapitalize="off"
        ref=${area} value=${text} ...${{ onScroll, onInput }} />
    </div>`;
}

/** Selects the line that an error names, and brings it into view. */
function pointAtError(area, message) {
  const line = Number(/^the \w+, line (\d+)/.exec(message)?.[1]);
  if (!line || !area) return;
  const lines = area.value.split("\n");
  const start = lines.slice(0, line - 1).reduce((at, text) => at + text.length + 1, 0);
  area.focus();
  area.setSelectionRange(start, start + (lines[line - 1]?.length ?? 0));
  area.scrollTop = (line - 5) * parseFloat(getComputedStyle(area).lineHeight);
}

// Differences between versions.

const difference = (before, after) => html`<${Difference} before=${before} after=${after} />`;

// A text area has no carriage returns, so they are no difference.
const asTyped = (text) => text.replaceAll("\r\n", "\n").replace(/\n?$/, "\n");

function Difference({ before, after }) {
  const patch = useMemo(
    () => Diff.structuredPatch("", "", asTyped(before), asTyped(after), "", "", { context: 2, timeout: 300 }),
    [before, after],
  );
  if (!patch) return note("Too many lines differ to show them.");
  const lines = patch.hunks.flatMap((hunk) => [`Line ${hunk.newStart}`, ...hunk.lines]);
  if (!lines.length) return note("The text is the same.");
  const line = (text) => html`<div class=${{ "+": "good", "-": "bad", L: "quiet" }[text[0]]}>${text}</div>`;
  const more = lines.length - MOST_CHANGED_LINES;
  return html`
    <pre class="difference" tabindex="0" aria-label="The difference">
      ${lines.slice(0, MOST_CHANGED_LINES).map(line)}
    </pre>
    ${more > 0 && note(`And ${number(more)} more lines.`)}`;
}

/** Someone else has applied a version since the draft began, so the worker would refuse the draft. */
function Conflict({ kind, draft, stored, edit }) {
  const base = useAnswer(`${kind.path}/file`, { version: draft.from });
  // With no version before it, there is nothing that the draft began from.
  const before = draft.from ? base.answer?.text : "";
  const merged = useMemo(
    () => before !== undefined && merge(before, stored.text, draft.text),
    [before, stored, draft],
  );
  const from = stored.version;
  return [
    problem(`Version ${from} was applied after this draft began, so the draft would be refused. It changed:`),
    before !== undefined && difference(before, stored.text),
    box(
      "controls",
      merged !== false &&
        button("Take that into my draft", () => edit({ text: merged, from }), { class: "primary" }),
      button("Keep my draft as it is", () => edit({ from })),
    ),
  ];
}

/** The draft with the other person's changes, or false if both changed the same lines. */
function merge(...texts) {
  const [base, theirs, mine] = texts.map(asTyped);
  const patch = Diff.structuredPatch("", "", base, theirs, "", "", { context: 1, timeout: 300 });
  return patch ? Diff.applyPatch(mine, patch) : false;
}

function OldVersion({ kind, version, stored, restore }) {
  const reading = useAnswer(`${kind.path}/file`, { version, lists: kind.hasLists });
  const close = () => choose({ version: null });
  function draw({ text, lists = [] }) {
    const asDraft = () => {
      close();
      restore({ text, lists: Object.fromEntries(lists.map((list) => [list.name, list.text])) });
      document.querySelector(".editor")?.scrollIntoView({ block: "center" });
    };
    return [
      html`<pre class="difference" tabindex="0">${text}</pre>`,
      lists.length > 0 && note("With the lists ", id(lists.map((list) => list.name).join(", "))),
      html`<h3>What restoring it would change</h3>`,
      difference(stored.text, text),
      box("pager", button("Restore as a draft", asDraft, { class: "primary" })),
    ];
  }
  const heading = box("heading", html`<h2>Version ${version}</h2>`, button("Close", close));
  return html`
    <${Dialog} class="prompt wide" aria-label="Version ${version}" onClose=${close}>
      ${box("stack", heading, readingOf(reading, draw))}
    <//>`;
}

/** Any link can carry such a text, so it is shown first, and enters the draft only by a press. */
function Prepared({ text, onAdd }) {
  const frame = useRef(/** @type {any} */ (null));
  useEffect(() => frame.current.scrollIntoView({ block: "center" }), []);
  return html`
    <div class="stack" ref=${frame}>
      <h3>A prepared rule</h3>
      <pre class="difference">${text}</pre>
      ${box("controls", button("Add it to the draft", onAdd, { class: "primary" }))}
    </div>`;
}

// Files from this computer.

/** Calls onTexts([[name, text]…]) with the chosen files. */
function filePicker(label, onTexts, action, multiple = false) {
  function onChange({ target }) {
    const files = [...target.files];
    // The same file can then be chosen again, once it is mended.
    target.value = "";
    const read = () => Promise.all(files.map(async (file) => [file.name, await textOf(file)]));
    if (files.length) action.run(async () => onTexts(await read()));
  }
  return html`<label class="button picker">${label}<input type="file" ...${{ multiple, onChange }} /></label>`;
}

async function textOf(file) {
  if (file.size > MOST_BYTES) throw new Error(`The file ${file.name} is larger than ${bytes(MOST_BYTES)}`);
  const content = await file.arrayBuffer();
  try {
    return new TextDecoder("utf-8", { fatal: true }).decode(content);
  } catch {
    throw new Error(`The file ${file.name} is not UTF-8 text; save it as that`);
  }
}

/** The rules may name a list with a folder, which a browser does not tell. */
function byQuotedName(lists, rules) {
  const paths = [...rules.matchAll(/["']([^"'\n]*[/\\]([^"'\n]*))["']/g)];
  const named = Object.entries(lists).flatMap(([name, text]) => {
    const found = paths.filter(([, , last]) => last === name).map(([, path]) => [path, text]);
    return found.length ? found : [[name, text]];
  });
  return Object.fromEntries(named);
}

const listNames = (lists) =>
  Object.keys(lists).length > 0 && note("With the lists ", id(Object.keys(lists).join(", ")));

/** A list that is in force is used again unless another is chosen. */
function listsOf(lists, inForce, onEdit) {
  const without = (name) => Object.fromEntries(Object.entries(lists).filter(([each]) => each !== name));
  const chosen = (name) =>
    button([id(name), " ×"], () => onEdit(without(name)), { "aria-label": `Drop ${name}` });
  const kept = inForce.filter(({ name }) => !(name in lists || name.split(/[/\\]/).at(-1) in lists));
  const stays = ({ name, items }) =>
    note(
      "The list ",
      id(name),
      items === null ? " is kept, but no rule names it." : ` stays as it is, with ${counted(items, "item")}.`,
    );
  return [box("chips", Object.keys(lists).map(chosen)), kept.map(stays)];
}
