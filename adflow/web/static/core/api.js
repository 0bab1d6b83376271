// Requests to the worker. A failure is an Error whose message can be shown as it is.

import { setClock } from "./format.js";
import { query } from "./link.js";
import { askForToken, authorization, currentToken } from "./token.js";

const GET_TIMEOUT_MS = 20_000;
export const NO_TIMEOUT = Number.MAX_SAFE_INTEGER;

// A browser opens six connections to a worker, and a request that waits for a frozen worker holds one.
// So the panels share four, which leaves one for the workers' status and one for a command.
let freeConnections = 4;
const waiting = [];
let statusUnderWay;

export async function get(path, parameters = {}, timeoutMs = GET_TIMEOUT_MS) {
  const send = () => request(`${path}?${query(parameters)}`, {}, timeoutMs);
  if (path === "status") return (statusUnderWay ??= send().finally(() => (statusUnderWay = null)));
  if (--freeConnections < 0) await new Promise((resolve) => waiting.push(resolve));
  try {
    return await send();
  } finally {
    freeConnections++;
    waiting.shift()?.();
  }
}

export const post = (path, body) => request(path, { method: "POST", body: JSON.stringify(body) }, NO_TIMEOUT);

/** Browsers resolve "." and ".." in a path however they are quoted. The worker trims the blank. */
export const segment = (text) => encodeURIComponent(/^\.\.?$/.test(text) ? ` ${text}` : text);

export const userPath = (user) => `blacklist/${segment(user)}`;

/** A download, with the name that the worker gives it. It fails if the worker breaks it off. */
export const getFile = (path, parameters) =>
  request(`${path}?${query(parameters)}`, {}, NO_TIMEOUT, async (response) => ({
    name: /filename="(.*)\.csv"/.exec(response.headers.get("Content-Disposition"))[1],
    blob: await response.blob(),
  }));

async function readJson(response) {
  const answer = await response.json();
  setClock(answer.timezone, Date.parse(response.headers.get("Date")));
  return answer;
}

/** An error has the answer's `status`, if there was an answer. */
async function request(path, options, timeoutMs, read = readJson) {
  for (;;) {
    const token = currentToken();
    const headers = { ...authorization(token), ...(options.body && { "Content-Type": "application/json" }) };
    let response, answer;
    try {
      response = await fetch(`api/${path}`, { ...options, headers, signal: AbortSignal.timeout(timeoutMs) });
      if (response.ok) return await read(response);
      // A proxy refuses a long token with a page of its own.
      answer = response.status === 431 ? {} : await response.json();
    } catch (error) {
      if (error.name === "TimeoutError") throw new Error("The worker did not answer in time");
      if ([400, 414].includes(response?.status)) throw new Error("What was typed is too long to send");
      if (response?.ok) throw new Error("The worker's answer was cut short; try again");
      throw new Error(`The worker cannot be reached${response ? ` (HTTP ${response.status})` : ""}`);
    }
    const { status } = response;
    if (status !== 401 && status !== 431) throw Object.assign(new Error(answer.error), { status });
    await askForToken(token);
  }
}
