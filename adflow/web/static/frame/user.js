// The drawer that opens over any page for the user whom the address names.

import { el, fill } from "../core/dom.js";
import { choose } from "../core/link.js";
import { id } from "../core/widgets.js";
import { decisionFor } from "../panels/decision.js";
import { evidence } from "../panels/evidence.js";

export class UserDrawer {
  #dialog;
  #user;
  #evidence;
  #decision;

  constructor(dialog) {
    this.#dialog = dialog;
    dialog.onclose = () => !dialog.open && this.#user && choose({ user: null, offence: null });
    // Only the backdrop is the dialog itself; its content fills the rest.
    dialog.onpointerdown = ({ target }) => target === dialog && dialog.close();
  }

  show(choices) {
    if (choices.user !== this.#user) {
      this.#evidence?.stop();
      this.#decision?.leave();
      this.#evidence = this.#decision = null;
      const before = this.#user;
      this.#user = choices.user;
      if (this.#user) this.#open(this.#user);
      else this.#close(before);
    }
    this.#evidence?.show(choices);
  }

  #open(user) {
    const decision = (this.#decision = decisionFor(user));
    const panel = (this.#evidence = evidence(user, decision.offer));
    const close = el("button", { onclick: () => this.#dialog.close() }, "Close");
    const heading = el(".heading", el("h2", el("span.quiet", "User "), id(user)), close);
    fill(this.#dialog, el(".stack", heading, panel.element, decision.element));
    if (!this.#dialog.open) this.#dialog.showModal();
  }

  /** The link that opened the drawer has since been drawn again, so the browser cannot return to it. */
  #close(user) {
    this.#dialog.close();
    if (document.activeElement.closest("main")) return;
    const links = [...document.querySelectorAll("main a[href*='user=']")];
    links.find((link) => link.textContent === user)?.focus({ preventScroll: true });
  }
}
