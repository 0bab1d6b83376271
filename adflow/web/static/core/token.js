// The API's token: asked for when a worker refuses a request, and kept for this tab.

import { byId } from "./dom.js";

const KEY = "adflow-token";
// A worker does not read a longer header, so it could not even refuse the token.
const MAX_BYTES = 8000;
let asking = null;

export const currentToken = () => sessionStorage.getItem(KEY);

export function authorization(token) {
  if (!token) return {};
  // A header holds bytes, and the worker compares them as UTF-8.
  return { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}` };
}

/** Resolves once there is a token other than `refused` to try. All who wait share one prompt. */
export async function askForToken(refused) {
  if (refused !== currentToken()) return;
  asking ??= new Promise((resolve) => {
    const dialog = byId("token");
    const form = dialog.querySelector("form");
    const refuse = (textContent) => {
      form.reset();
      Object.assign(form.querySelector(".problem"), { textContent, hidden: !textContent });
    };
    refuse(refused ? "That token was refused." : "");
    form.onsubmit = (event) => {
      event.preventDefault();
      const token = form.elements.token.value.trim();
      if (new Blob([token]).size > MAX_BYTES) return refuse("That is too long for a token.");
      sessionStorage.setItem(KEY, token);
      asking = null;
      dialog.close();
      resolve();
    };
    dialog.showModal();
  });
  await asking;
}

/** The page is loaded again, so that nothing that the token has shown stays on it. */
export function signOut() {
  sessionStorage.removeItem(KEY);
  location.reload();
}
