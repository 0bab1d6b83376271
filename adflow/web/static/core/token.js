// The API's token: asked for when a worker refuses a request, and kept for this tab.

import { byId } from "./dom.js";

const KEY = "adflow-token";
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
    form.reset();
    form.querySelector(".problem").hidden = !refused;
    form.onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem(KEY, form.elements.token.value.trim());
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
