// Nothing is drawn again between the press and the release of a link or a button, or the click would be lost.

import { chosen, query } from "./link.js";

// The choices when the press began, or null while nothing is pressed.
let before = null;
const waiting = new Set();

export function afterPress(draw) {
  if (before) waiting.add(draw);
  else draw();
}

function release() {
  before = null;
  const draws = [...waiting];
  waiting.clear();
  for (const draw of draws) draw();
}

/** The press made a field apply its text, which the link under the pointer does not hold yet. */
function addTypedText({ target }) {
  const link = target.closest("a[href^='#']");
  if (!before || !link) return;
  const [now, wanted] = [chosen(), Object.fromEntries(new URLSearchParams(link.hash.slice(1)))];
  const typed = Object.keys({ ...before, ...now }).filter((name) => now[name] !== before[name]);
  for (const name of typed) if ([before[name], undefined].includes(wanted[name])) wanted[name] = now[name];
  if (typed.length) link.href = `#${query(wanted)}`;
}

addEventListener("mousedown", ({ button, target }) => {
  if (button === 0 && target.closest("a, button")) before = chosen();
});
addEventListener("click", addTypedText, true);
for (const type of ["mouseup", "dragend", "contextmenu", "blur"]) {
  addEventListener(type, () => setTimeout(release));
}
