// The button that copies a link to exactly this view.

import { exactLink } from "../core/link.js";

export function offerLink(button) {
  const label = button.textContent;
  button.onclick = async () => {
    const link = exactLink();
    try {
      await navigator.clipboard.writeText(link);
      button.textContent = "Copied";
      setTimeout(() => (button.textContent = label), 2000);
    } catch {
      // A page on plain HTTP has no clipboard, unless it is on this machine.
      prompt("A link to this view", link);
    }
  };
}
