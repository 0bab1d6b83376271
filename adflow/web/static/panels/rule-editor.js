// Edits the rules file, tries it on the open days, and applies it. There is one draft for the whole tab.

import { get, post } from "../core/api.js";
import { sendUntilKnown } from "../core/commands.js";
import { el, fill } from "../core/dom.js";
import { Editor } from "../core/editor.js";
import { Poll } from "../core/poll.js";
import { forOperators } from "../core/role.js";
import { basisOf } from "../core/snapshot.js";
import { caution, empty } from "../core/widgets.js";
import { filePicker, Lists } from "./rule-files.js";
import { trialOutcome } from "./rule-trial.js";

const TITLE = "Change the rules";
const HINT = "Try shows what the file would do, and changes nothing. Apply judges every open day again.";

let only;
export const ruleEditor = () => (only ??= new RuleEditor());

class RuleEditor {
  #editor = new Editor({ label: "Rules file", key: "adflow.rules", onEdit: () => this.#edited() });
  #lists = new Lists(() => this.#edited());
  #reason = el("input", { name: "reason", required: true, autocomplete: "off" });
  #state = el("p.note");
  #warning = el(".stack");
  #outcome = el(".stack", { ariaLive: "polite" }, empty("Press Try to see what the file would mark."));
  #poll = new Poll({
    load: () => this.#check(),
    onAnswer: () => this.#draw(),
    onError: (e) => this.#draw(e),
  });
  // The stored file, and the version that the draft began from; null while there is no draft.
  #inForce;
  #draftOf = null;
  #edits = 0;
  // What the trial on screen rests on.
  #trial;
  #isBusy = false;

  constructor() {
    const fail = (error) => this.#fail(error);
    const press = (label, onclick) => el("button", { type: "button", onclick }, label);
    const open = ([[, text]]) => {
      this.#editor.text = text;
      this.#edited();
    };
    const files = el(
      ".controls",
      filePicker("Open a rules file", {}, open, fail),
      filePicker("Add lists", { multiple: true }, (texts) => this.#lists.add(texts), fail),
      press("Discard changes", () => this.#discard()),
    );
    const onsubmit = (event) => {
      event.preventDefault();
      this.#run("Applying…", () => this.#apply());
    };
    const actions = el(
      ".controls.actions",
      press("Try", () => this.#run("Judging the open days by this file…", () => this.#try())),
      forOperators(
        el(
          "form.controls",
          { onsubmit },
          el("label.field", "Reason", this.#reason),
          el("button.primary", "Apply"),
        ),
      ),
    );
    this.element = el(
      "section.panel",
      { ariaLabel: TITLE },
      el("header", el("div", el("h2", TITLE), el("p.muted", HINT)), files),
      el(
        ".halves",
        el(".stack", this.#state, this.#editor.element, this.#lists.element, actions),
        el(".stack", this.#warning, this.#outcome),
      ),
    );
    this.#restore();
  }

  show() {
    this.#poll.now();
  }

  stop() {
    this.#poll.stop();
  }

  /** A reload keeps the text. The lists may be too large to keep, so they are asked for again. */
  #restore() {
    const { kept } = this.#editor;
    if (!kept) return;
    [this.#editor.text, this.#draftOf] = [kept.text, kept.draftOf];
    if (kept.lists.length) fill(this.#outcome, caution(`Add these lists again: ${kept.lists.join(", ")}.`));
  }

  async #check() {
    const { version } = await get("rules");
    if (version !== this.#inForce?.version) {
      this.#inForce = await get("rules/file");
      if (this.#draftOf === null) this.#editor.text = this.#inForce.text;
      this.#lists.setInForce(this.#inForce.lists);
    }
    const trial = this.#trial;
    if (trial) trial.isStale = (await basisOf({})) !== trial.basis;
  }

  #edited() {
    this.#draftOf ??= this.#inForce?.version ?? 0;
    this.#edits++;
    this.#editor.keep({ draftOf: this.#draftOf, lists: this.#lists.names });
    this.#draw();
  }

  #discard() {
    this.#editor.text = this.#inForce?.text ?? "";
    this.#edits++;
    this.#endDraft();
  }

  #endDraft() {
    this.#draftOf = null;
    this.#editor.keep(null);
    this.#lists.clear();
    this.#draw();
  }

  #draw(error) {
    const [version, draftOf, trial] = [this.#inForce?.version, this.#draftOf, this.#trial];
    const stored = version
      ? `Version ${version}, which is in force.`
      : "A file to start from. No rules are in force.";
    const state =
      draftOf !== null ? "A draft, which is not applied." : version === undefined ? "Loading…" : stored;
    this.#state.textContent = state;
    const warnings = [
      error && `The rules in force could not be read. ${error.message}`,
      draftOf !== null &&
        version > draftOf &&
        `Version ${version} was applied after this draft began. Applying the draft replaces it.`,
      trial && trial.edits !== this.#edits && "Stale: the file has changed since this trial.",
      trial?.isStale && "Stale: clicks or verdicts have changed since this trial.",
    ].filter(Boolean);
    if (warnings.join("") !== this.#warning.textContent)
      fill(
        this.#warning,
        warnings.map((text) => caution(text)),
      );
  }

  async #run(news, action) {
    if (this.#isBusy) return;
    [this.#isBusy, this.#trial] = [true, null];
    const buttons = this.element.querySelectorAll(".actions button");
    for (const button of buttons) button.ariaDisabled = "true";
    fill(this.#outcome, empty(news));
    this.#draw();
    await action().catch((error) => this.#fail(error));
    for (const button of buttons) button.ariaDisabled = null;
    this.#isBusy = false;
    this.#draw();
  }

  get #request() {
    const { text } = this.#editor;
    return { text, lists: this.#lists.textsFor(text) };
  }

  async #try() {
    const [request, edits] = [this.#request, this.#edits];
    const basis = await basisOf({});
    fill(this.#outcome, trialOutcome(await post("what-if", request)));
    this.#trial = { edits, basis };
  }

  async #apply() {
    const [body, edits] = [{ ...this.#request, reason: this.#reason.value }, this.#edits];
    const onNews = (text) => fill(this.#outcome, caution(text));
    const answer = await sendUntilKnown("rules", body, onNews, ({ judged }) => judged);
    fill(
      this.#outcome,
      el("p.success", answer.summary.join(" ")),
      answer.warnings.map((text) => caution(text)),
    );
    if (this.#reason.value === body.reason) this.#reason.value = "";
    // What was typed in the meantime is a draft of the version that has just been applied.
    this.#draftOf = answer.version;
    if (edits === this.#edits) this.#endDraft();
    if (this.element.isConnected) this.#poll.now();
  }

  #fail({ message }) {
    this.#trial = null;
    fill(this.#outcome, el("p.problem", { role: "alert" }, message.replace(/^the /, "The ")));
    const line = /^the rules, line (\d+):/.exec(message)?.[1];
    if (line) this.#editor.point(Number(line));
  }
}
