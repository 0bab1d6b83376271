// On every page: whose token the tab holds, and the way to give another.

import { get } from "../core/api.js";
import { el, fill } from "../core/dom.js";
import { Poll } from "../core/poll.js";
import { setRole } from "../core/role.js";
import { signOut } from "../core/token.js";
import { badge, id } from "../core/widgets.js";

export function watchCaller(element) {
  let shown;

  function onAnswer({ caller }) {
    if (JSON.stringify(caller) === shown) return;
    shown = JSON.stringify(caller);
    setRole(caller.role);
    element.hidden = caller.name === null;
    fill(element, id(caller.name), badge(caller.role), el("button", { onclick: signOut }, "Sign out"));
  }

  // The pulse reports a worker that does not answer.
  new Poll({ load: () => get("caller"), onAnswer, onError() {} }).now();
}
