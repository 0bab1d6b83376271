// Replaces elements and keeps what a person has put into them: the focus, typed text and scrolling.

import { fill } from "./dom.js";

const STOPS = "a, button, input, select, textarea, summary";
// The value that each input was drawn with. One that differs from it holds typed text.
const drawnValues = new WeakMap();

const inputsOf = (element) => [element, ...element.querySelectorAll("*")].filter((e) => e.matches("input"));
const nameOf = (element) => element.dataset.stop ?? element.ariaLabel ?? element.textContent;

/** The focus goes to the same link or button, or else to the one that has taken its place. */
export function keepingFocus(container, change) {
  const stops = () => [...container.querySelectorAll(STOPS)];
  const focused = document.activeElement;
  const index = stops().indexOf(focused);
  const namesakes = () => stops().filter((stop) => nameOf(stop) === nameOf(focused));
  const nth = index < 0 ? -1 : namesakes().indexOf(focused);
  change();
  if (index < 0 || container.contains(document.activeElement)) return;
  const next = namesakes()[nth] ?? stops()[index] ?? stops().at(-1) ?? container.closest("[tabindex]");
  next?.focus({ preventScroll: true });
}

export function keepingScroll(container, change) {
  const boxes = () => [...container.querySelectorAll(".scroll")];
  const places = boxes().map((box) => [box.scrollLeft, box.scrollTop]);
  change();
  boxes().forEach((box, index) => box.scrollTo(...(places[index] ?? [0, 0])));
}

/** A control that is being typed in stays, and takes a new value only when its choice has changed. */
export function replaceControls(container, controls) {
  for (const input of controls.flatMap(inputsOf)) drawnValues.set(input, input.value);
  const olds = [...container.children];
  if (olds.length !== controls.length) return fill(container, controls);
  const isInUse = (input) => input === document.activeElement || input.value !== drawnValues.get(input);
  olds.forEach((old, index) => {
    if (!inputsOf(old).some(isInUse)) return old.replaceWith(controls[index]);
    inputsOf(controls[index]).forEach(({ value }, at) => {
      const input = inputsOf(old)[at];
      if (value !== drawnValues.get(input) && value !== input.value) input.value = value;
      drawnValues.set(input, value);
    });
  });
}
