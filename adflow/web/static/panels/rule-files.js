// The files that go with a draft of the rules: the lists that it names, chosen from this computer.

import { el, fill } from "../core/dom.js";
import { bytes, counted } from "../core/format.js";
import { id, note } from "../core/widgets.js";

// The worker's limit for all the lists together.
const MOST_BYTES = 32 << 20;

/** Calls onTexts([[name, text]…]) with the chosen files, or onError. */
export function filePicker(label, properties, onTexts, onError) {
  async function onchange({ target }) {
    const files = [...target.files];
    // The same file can then be chosen again, once it is mended.
    target.value = "";
    try {
      if (files.length)
        onTexts(await Promise.all(files.map(async (file) => [file.name, await textOf(file)])));
    } catch (error) {
      onError(error);
    }
  }
  return el("label.button.picker", label, el("input", { type: "file", onchange, ...properties }));
}

async function textOf(file) {
  if (file.size > MOST_BYTES) throw new Error(`${file.name} is larger than ${bytes(MOST_BYTES)}`);
  const content = await file.arrayBuffer();
  try {
    return new TextDecoder("utf-8", { fatal: true }).decode(content);
  } catch {
    throw new Error(`${file.name} is not UTF-8 text; save it as that`);
  }
}

export class Lists {
  element = el(".stack");
  #chosen = new Map();
  #inForce = [];
  #onEdit;

  constructor(onEdit) {
    this.#onEdit = onEdit;
  }

  get names() {
    return [...this.#chosen.keys()];
  }

  /** By the names that the rules give them, which may have a folder that a browser does not tell. */
  textsFor(rules) {
    const quoted = [...rules.matchAll(/["']([^"'\n]*[/\\]([^"'\n]*))["']/g)];
    const inFolders = quoted.filter(([, , name]) => this.#chosen.has(name));
    const named = inFolders.map(([, path, name]) => [path, this.#chosen.get(name)]);
    const bare = [...this.#chosen].filter(([name]) => !inFolders.some((found) => found[2] === name));
    return Object.fromEntries([...bare, ...named]);
  }

  add(texts) {
    for (const [name, text] of texts) this.#chosen.set(name, text);
    this.#draw();
    this.#onEdit();
  }

  /** A list of the stored rules is used again unless another is chosen. */
  setInForce(lists) {
    this.#inForce = lists;
    this.#draw();
  }

  clear() {
    this.#chosen.clear();
    this.#draw();
  }

  #draw() {
    const drop = (name) => {
      this.#chosen.delete(name);
      this.add([]);
    };
    const chosen = (name) =>
      el("button", { type: "button", ariaLabel: `Drop ${name}`, onclick: () => drop(name) }, id(name), " ×");
    const kept = this.#inForce.filter(({ name }) => !this.#chosen.has(name.split(/[/\\]/).at(-1)));
    fill(
      this.element,
      this.#chosen.size > 0 && el(".chips", this.names.map(chosen)),
      kept.map(({ name, items }) =>
        note("The list ", id(name), ` stays as it is, with ${counted(items, "item")}.`),
      ),
    );
  }
}
