// The form that bans, unbans or allows one user. Each button says what it would do.

import { userPath } from "../core/api.js";
import { sendCommand } from "../core/commands.js";
import { byId, el, fill } from "../core/dom.js";
import { banDay, counted, today } from "../core/format.js";
import { afterPress } from "../core/press.js";
import { keepingFocus } from "../core/redraw.js";
import { forOperators } from "../core/role.js";
import { nameDays, userLink } from "../core/widgets.js";

const ACTIONS = {
  unban: { label: "Unban", style: "button.primary", does: () => "Forgives every offence up to today." },
  ban: { label: "Ban", style: "button.danger", does: ({ banned_from: day }) => describeBan(day) },
  allow: { label: "Allow", style: "button", does: () => "Exempts the user until the next ban or unban." },
};

const describeBan = (day) =>
  day < today()
    ? `Bans from ${banDay(day)}, not from today, as an earlier offence or ban counts again.`
    : `Bans from ${day}.`;

function describe(effect) {
  const { action, taken_back: takenBack, restored, final_days: finalDays } = effect;
  const sentences = [
    ACTIONS[action].does(effect),
    takenBack > 0 && `Takes back ${counted(takenBack, "click")}.`,
    restored > 0 && `Restores ${counted(restored, "click")}.`,
    !takenBack && !restored && "No counted click changes.",
    finalDays.length > 0 && `Final days stay as they are: ${nameDays(finalDays)}.`,
  ];
  return sentences.filter(Boolean).join(" ");
}

// A command outlives the drawer, and the same form comes back while it is under way.
const underWay = new Map();

export const decisionFor = (user) => underWay.get(user) ?? new Decision(user);

class Decision {
  #reason = el("input", { required: true, maxLength: 1000, placeholder: "Kept in the user's history" });
  #offers = el(".offers");
  #outcome = el("p", { role: "status", hidden: true, tabIndex: -1 });
  #notice = el("p");
  #offered;

  constructor(user) {
    this.user = user;
    // No form element: Enter must not choose between a ban and an unban.
    const form = el(".stack", el("label.field", "Reason", this.#reason), this.#offers);
    const fields = [this.#outcome, forOperators(form)];
    this.element = el("fieldset.decision", { hidden: true, ariaLabel: "Decision" }, fields);
  }

  /** Offer the commands that would change the user's ban state. */
  offer = ({ banned, allowed, preview }) => {
    const actions = [(banned || allowed) && "unban", !banned && "ban", !allowed && "allow"].filter(Boolean);
    const offers = actions.map((name) => [name, describe(preview.find(({ action }) => action === name))]);
    if (String(offers) === this.#offered) return;
    this.#offered = String(offers);
    const draw = ([action, text]) => {
      const button = el(ACTIONS[action].style, { onclick: () => this.#send(action) }, ACTIONS[action].label);
      return [button, el("span.note", text)];
    };
    afterPress(() => keepingFocus(this.element, () => fill(this.#offers, offers.map(draw))));
    this.element.hidden = false;
  };

  /** Call it when the drawer closes. The news of a command under way then goes to the top of the page. */
  leave() {
    if (underWay.has(this.user)) byId("notices").append(this.#notice);
  }

  async #send(action) {
    const reason = (this.#reason.value = this.#reason.value.trim());
    if (!this.#reason.reportValidity()) return;
    const tell = (tone, text) => this.#tell(tone, ACTIONS[action].label, text);
    tell("note", "Sending…");
    this.#outcome.focus();
    this.element.disabled = true;
    underWay.set(this.user, this);
    try {
      const answer = await sendCommand(`${userPath(this.user)}/${action}`, reason, (news) =>
        tell("caution", news),
      );
      tell(answer.command.seen === false ? "problem" : "success", answer.summary.join(" "));
      this.#reason.value = "";
    } catch (error) {
      tell("problem", error.message);
    }
    underWay.delete(this.user);
    this.element.disabled = false;
  }

  #tell(className, label, textContent) {
    Object.assign(this.#outcome, { className, textContent, hidden: false });
    const dismiss = el("button", { onclick: () => this.#notice.remove() }, "Dismiss");
    this.#notice.className = className;
    fill(this.#notice, `${label} `, userLink(this.user), `: ${textContent} `, dismiss);
  }
}
