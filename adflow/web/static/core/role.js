// Disables what the token's role may not do. The worker refuses it in any case.

import { el } from "./dom.js";
import { note } from "./widgets.js";

let mayOperate = true;

export function setRole(role) {
  mayOperate = role === "operate";
  for (const fieldset of document.querySelectorAll("fieldset.for-operators")) fieldset.disabled = !mayOperate;
}

/** Put around the controls that change something. Its note shows only while they are disabled. */
export const forOperators = (...controls) =>
  el("fieldset.for-operators", { disabled: !mayOperate }, controls, note("This needs a token with the role operate."));
