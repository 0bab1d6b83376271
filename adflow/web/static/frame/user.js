// The drawer that opens over any page for the user whom the address names.

import { el, fill } from "../core/dom.js";
import { choose } from "../core/link.js";
import { id } from "../core/widgets.js";
import { Decision } from "../panels/decision.js";
import { evidence } from "../panels/evidence.js";

export class UserDrawer {
  #dialog;
  #user;
  #evidence;

  constructor(dialog) {
    this.#dialog = dialog;
    dialog.onclose = () => !dialog.open && this.#user && choose({ user: null, offence: null });
    // Only the backdrop is the dialog itself; its content fills the rest.
    dialog.onpointerdown = ({ target }) => target === dialog && dialog.close();
  }

  show(choices) {
    if (choices.user !== this.#user) {
      this.#evidence?.stop();
      this.#user = choices.user;
      this.#evidence = this.#user ? this.#open(this.#user) : this.#dialog.close();
    }
    this.#evidence?.show(choices);
  }

  #open(user) {
    const decision = new Decision(user, () => panel.poll.now());
    const panel = evidence(user, decision.offer);
    const close = el("button", { onclick: () => this.#dialog.close() }, "Close");
    const heading = el(".heading", el("h2", el("span.quiet", "User "), id(user)), close);
    fill(this.#dialog, el(".stack", heading, panel.element, decision.element));
    if (!this.#dialog.open) this.#dialog.showModal();
    return panel;
  }
}
