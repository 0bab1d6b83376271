// The form that bans, unbans or allows one user.

import { post, userPath } from "../core/api.js";
import { el, fill } from "../core/dom.js";
import { forOperators } from "../core/role.js";

const ACTIONS = {
  ban: {
    label: "Ban",
    style: "button.danger",
    title: "Make every click from today on invalid",
  },
  unban: {
    label: "Unban",
    style: "button.primary",
    title: "Forgive every offence up to today",
  },
  allow: {
    label: "Allow",
    style: "button",
    title: "Exempt the user until the next ban or unban",
  },
};

export class Decision {
  #reason = el("input", { required: true, maxLength: 1000, placeholder: "Kept in the user's history" });
  #buttons = el(".controls");
  #outcome = el("p", { role: "status", hidden: true });
  #offered;
  #unconfirmed;

  constructor(user, onDone) {
    Object.assign(this, { user, onDone });
    const row = el(".row", el("label.field", "Reason", this.#reason), this.#buttons);
    // No form element: Enter must not choose between a ban and an unban.
    this.element = el("fieldset.decision", { hidden: true, ariaLabel: "Decision" }, this.#outcome, forOperators(row));
  }

  /** Offer the commands that would change the user's ban state. */
  offer = ({ banned, allowed }) => {
    const actions = [(banned || allowed) && "unban", !banned && "ban", !allowed && "allow"].filter(Boolean);
    if (String(actions) === this.#offered) return;
    this.#offered = String(actions);
    const button = (action) => {
      const { label, style, title } = ACTIONS[action];
      return el(style, { title, onclick: () => this.#send(action) }, label);
    };
    fill(this.#buttons, actions.map(button));
    this.element.hidden = false;
  };

  async #send(action) {
    const reason = (this.#reason.value = this.#reason.value.trim());
    if (!this.#reason.reportValidity()) return;
    // A second try keeps the id, so a command that did arrive is not applied twice.
    if (this.#unconfirmed?.action !== action || this.#unconfirmed.reason !== reason) {
      this.#unconfirmed = { action, reason, id: crypto.getRandomValues(new Uint32Array(4)).join("-") };
    }
    this.element.disabled = true;
    this.#tell("note", "Sending…");
    try {
      const send = () => post(`${userPath(this.user)}/${action}`, { reason, id: this.#unconfirmed.id });
      let answer = await send();
      // The same id changes nothing more, and gives the figures as they are by then.
      while (!answer.command.settled && this.element.isConnected) {
        this.#tell("note", answer.summary.join(" "));
        answer = await send();
      }
      this.#tell(answer.command.seen === false ? "problem" : "success", answer.summary.join(" "));
      [this.#unconfirmed, this.#reason.value] = [null, ""];
      this.onDone();
    } catch (error) {
      this.#tell("problem", error.message);
    }
    this.element.disabled = false;
  }

  #tell(className, textContent) {
    Object.assign(this.#outcome, { className, textContent, hidden: false });
  }
}
