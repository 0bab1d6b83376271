// Requests to the worker, and the hooks that keep an answer current.

import { query } from "./address.js";
import { now, setClock } from "./format.js";

const { useEffect, useRef, useState } = preactHooks;

const [TOKEN, REFUSAL] = ["adflow-token", "adflow-refusal"];
const TIMEOUT_MS = 20_000;
// A live panel whose answer is slow may lag by this much before it is marked stale.
const UNMARKED_MS = 10_000;
const RETRY_MS = 2000;
const NOT_CONFIRMED = "Not confirmed: the command may still take effect. This page keeps sending it";

/** Its message can be shown as it is. It has the answer's status, or 0 if there was no answer. */
export class ApiError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

/** Whether asking again would give the same error. */
const isRefusal = (error) => error.status >= 400 && error.status < 429;

/** Loads the page anew, so that nothing that one token has shown, typed or sent outlives it. */
export function switchToken(token, refusal = "") {
  sessionStorage.clear();
  sessionStorage.setItem(token ? TOKEN : REFUSAL, token || refusal);
  location.reload();
}

export const lastRefusal = () => sessionStorage.getItem(REFUSAL);

/** Browsers resolve "." and ".." in a path however they are quoted. The worker trims the blank. */
export const segment = (text) => encodeURIComponent(/^\.\.?$/.test(text) ? ` ${text}` : text);

let commandsUnderWay = 0;

/** @param {RequestInit} options */
async function request(path, options, read = readJson) {
  const token = sessionStorage.getItem(TOKEN);
  const headers = new Headers();
  // A header holds bytes, and the worker compares them as UTF-8.
  if (token)
    headers.set("Authorization", `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}`);
  let response, answer;
  try {
    response = await fetch(`api/${path}`, { ...options, headers });
    if (response.ok) return await read(response);
    // A proxy refuses a long token with a page of its own.
    answer = response.status === 431 ? {} : await response.json();
  } catch (error) {
    if (error.name === "TimeoutError") throw new ApiError("The worker did not answer in time");
    if (response?.status === 400 || response?.status === 414)
      throw new ApiError("What was typed is too long to send", 400);
    if (response?.ok) throw new ApiError("The worker's answer was cut short; try again");
    throw new ApiError(`The worker cannot be reached${response ? ` (HTTP ${response.status})` : ""}`);
  }
  if ([401, 431].includes(response.status) && token && token === sessionStorage.getItem(TOKEN)) {
    const dropped = commandsUnderWay ? " The command that was under way is not sent again." : "";
    switchToken(null, `That token was refused.${dropped}`);
  }
  throw new ApiError(answer.error, response.status);
}

/** @returns {Promise<any>} */
async function readJson(response) {
  const answer = await response.json();
  setClock(answer.timezone, Date.parse(response.headers.get("Date")));
  return { ...answer, changeToken: response.headers.get("Change-Token") };
}

// A browser opens six connections to a worker, and a request that waits for a frozen worker holds one.
// So the panels share three, which leaves one each for the heartbeat, the workers' status and a command.
let freeConnections = 3;
const waiting = [];

async function inTurn(path, send) {
  if (path === "app" || path === "status") return send();
  if (--freeConnections < 0) await new Promise((resolve) => waiting.push(resolve));
  try {
    return await send();
  } finally {
    freeConnections++;
    waiting.shift()?.();
  }
}

export const get = (path, parameters = {}) => request(`${path}?${query(parameters)}`, {});

export const post = (path, body) => request(path, { method: "POST", body: JSON.stringify(body) });

/** A download, with the name that the worker gives it. It fails if the worker breaks it off. */
export const getFile = (path, parameters) =>
  request(`${path}?${query(parameters)}`, {}, async (response) => ({
    name: /filename="(.*)"/.exec(response.headers.get("Content-Disposition"))?.[1],
    blob: await response.blob(),
  }));

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/**
 * Sends a command until its answer `isSettled`, and calls onNews(text) on the way. It throws only when the
 * command is refused. Every try has the same id, so the command is applied once.
 */
export async function sendCommand(path, body, onNews, isSettled = (_answer) => true) {
  const id = crypto.getRandomValues(new Uint32Array(4)).join("-");
  for (let tries = 0; ; tries++) {
    const slow = setTimeout(() => tries || onNews(`${NOT_CONFIRMED}.`), 3000);
    commandsUnderWay++;
    try {
      const answer = await post(path, { ...body, id });
      dispatchEvent(new Event("applied"));
      if (isSettled(answer)) return answer;
      onNews(answer.summary.join(" "));
    } catch (error) {
      if (isRefusal(error)) {
        if (tries) error.message += ". An earlier try may have taken effect: see the audit.";
        throw error;
      }
      onNews(`${NOT_CONFIRMED}, since ${error.status ? "no worker has applied it" : "no answer came"}.`);
      await sleep(RETRY_MS);
    } finally {
      commandsUnderWay--;
      clearTimeout(slow);
    }
  }
}

/**
 * @typedef {object} Pace
 * @property {number} [everyMs] How often the answer is checked.
 * @property {number} [timeoutMs] How long one request may take, or 0 for any time.
 * @property {number} [renewWithinMs] An answer that took longer is marked stale, and not asked for again.
 * @property {number} [rest] An answer is renewed only after this many times its own time.
 */

/** For an answer that may be dear, and for one that is worked out only when a person asks. */
export const [DEAR, ONCE] = [1500, 0].map((renewWithinMs) => ({ renewWithinMs, timeoutMs: 0 }));

/**
 * @typedef {object} Reading
 * @property {any} [answer] While a new question is under way, this is still the last one's.
 * @property {any} [asked] The question of `answer`.
 * @property {number} [readMs] When `answer` was asked for.
 * @property {number} [checkedMs] After an error, when `answer` was last known to be current.
 * @property {ApiError} [error]
 * @property {boolean} [isStale]
 * @property {boolean} [isPart]
 * @property {boolean} isBusy
 * @property {boolean} isDear
 * @property {() => void} refresh
 */

/**
 * Keeps what `load` gives current, by comparing the change token of each of its requests. A question of null
 * asks for nothing. `load` may hand a part of its result to `show` before it ends.
 * @param {(source: {get: typeof get, post: typeof post, show: (part: any) => void}) => Promise<any>} load
 * @param {Pace} pace
 * @returns {Reading}
 */
export function useReading(question, load, pace = {}) {
  const [turn, setTurn] = useState(0);
  const [state, setState] = useState(/** @type {any} */ ({}));
  const key = JSON.stringify([question, turn]);
  useEffect(() => {
    if (question === null) return setState({ key });
    const stop = new AbortController();
    const report = (news) => stop.signal.aborted || setState({ ...news, asked: question, key });
    keepCurrent(load, pace, stop.signal, report);
    return () => stop.abort();
  }, [key]);
  const isBusy = state.key !== key;
  const refresh = () => setTurn((count) => count + 1);
  return {
    ...state,
    error: isBusy ? undefined : state.error,
    isBusy,
    isDear: "renewWithinMs" in pace,
    refresh,
  };
}

/** @param {Pace} [pace] */
export const useAnswer = (path, question, pace) =>
  useReading(question, ({ get }) => get(path, question), pace);

/** The rows under `key` of every page of a short list. */
export function useAllPages(path, question, key) {
  return useReading(question, async ({ get }) => {
    const rows = [];
    for (let cursor; cursor !== null; ) {
      const answer = await get(path, { ...question, cursor });
      rows.push(...answer[key]);
      cursor = answer.next;
    }
    return rows;
  });
}

async function keepCurrent(load, pace, stopped, report) {
  const { everyMs = 2000, timeoutMs = TIMEOUT_MS, renewWithinMs = Infinity, rest = 5 } = pace;
  const send = (path, parameters, options, limitMs) =>
    inTurn(path, () => {
      const signal = AbortSignal.any([stopped, ...(limitMs ? [AbortSignal.timeout(limitMs)] : [])]);
      return request(`${path}?${query(parameters)}`, { ...options, signal });
    });
  const asPost = (body) => ({ method: "POST", body: JSON.stringify(body) });
  let [shown, tokens] = [/** @type {any} */ ({}), /** @type {(string | null)[]} */ ([null])];
  let [tookMs, renewAtMs, checkedMs] = [-1, 0, 0];

  async function mayHaveChanged() {
    if (tokens.includes(null)) return true;
    const current = await send("change-tokens", {}, asPost({ tokens }), TIMEOUT_MS);
    return String(current.tokens) !== String(tokens);
  }

  async function renew() {
    const [seen, readMs, startedMs] = [new Set(), now(), performance.now()];
    const noted = ({ changeToken, ...answer }) => {
      seen.add(changeToken);
      return answer;
    };
    try {
      const answer = await load({
        get: (path, parameters = {}) => send(path, parameters, {}, timeoutMs).then(noted),
        post: (path, body) => send(path, {}, asPost(body), timeoutMs).then(noted),
        show: (part) => report({ answer: part, readMs, isPart: true }),
      });
      [tokens, tookMs] = [[...seen], performance.now() - startedMs];
      return { answer, readMs };
    } finally {
      // So an open dashboard never keeps a worker busy.
      renewAtMs = performance.now() + Math.min(rest * (performance.now() - startedMs), 15_000);
    }
  }

  async function check() {
    const askedMs = now();
    if (!(await mayHaveChanged())) {
      checkedMs = askedMs;
      return { ...shown, error: undefined };
    }
    if (tookMs < renewWithinMs && renewAtMs < performance.now() + everyMs) {
      const renewed = await renew();
      checkedMs = askedMs;
      return renewed;
    }
    const isStale = "renewWithinMs" in pace || askedMs - checkedMs > UNMARKED_MS;
    return shown.answer ? { ...shown, error: undefined, isStale } : shown;
  }

  while (!stopped.aborted) {
    const next = await check().catch((error) => ({ ...shown, error, checkedMs }));
    if (["answer", "error", "isStale"].some((name) => next[name] !== shown[name])) report(next);
    shown = next;
    if (pace === ONCE && !shown.answer && isRefusal(shown.error)) return;
    await nextTurn(everyMs, stopped);
  }
}

/** Ends after `ms`, or sooner on a command or a return to the tab. It does not end while the tab is hidden. */
async function nextTurn(ms, stopped) {
  do {
    const signal = AbortSignal.any([stopped, AbortSignal.timeout(ms)]);
    await new Promise((resolve) => {
      for (const type of ["applied", "visibilitychange"]) addEventListener(type, resolve, { signal });
      setTimeout(resolve, ms);
    });
  } while (document.hidden && !stopped.aborted);
}

/**
 * Runs one thing at a time for a button. `outcome` is {tone, text} for the news or the error of the last run,
 * which is dropped when `subject` changes.
 */
export function useAction(subject = "") {
  const [last, setLast] = useState(/** @type {any} */ (null));
  const running = useRef(false);
  async function run(action) {
    if (running.current) return;
    const tell = (text, tone = "caution") => setLast({ subject, tone, text });
    running.current = true;
    tell("");
    try {
      tell((await action(tell)) ?? "", "success");
    } catch (error) {
      tell(error.message, "problem");
    }
    running.current = false;
  }
  const isKept = last?.text && (last.subject === subject || last.tone !== "problem");
  return { run, isRunning: running.current, outcome: isKept ? last : null };
}

const MOST_NAMED_ADS = 100;
// What fits into a request's first line.
const MOST_CHARACTERS = 4000;

/** Gives each row that has an `ad` its `name` on the row's day, or else on `days`. */
export async function nameAds(get, rows, days = {}) {
  const unnamed = rows.filter((row) => row.ad && !("name" in row));
  for (const day of new Set(unnamed.map((row) => row.day))) {
    const ofDay = unnamed.filter((row) => row.day === day);
    const [ads, names] = [[...new Set(ofDay.map((row) => row.ad))], new Map()];
    while (ads.length) {
      let count = MOST_NAMED_ADS;
      while (count > 1 && query({ ad: ads.slice(0, count) }).length > MOST_CHARACTERS) count >>= 1;
      const answer = await get("ads", { ...(day ? { day } : days), ad: ads.splice(0, count) });
      for (const { ad, name } of answer.ads) names.set(ad, name);
    }
    for (const row of ofDay) row.name = names.get(row.ad);
  }
}

/**
 * As useAnswer, with names for the ads of the rows that `rowsOf` picks from the answer.
 * @param {Pace} [pace]
 */
export function useAnswerWithAds(path, question, rowsOf, pace) {
  async function load({ get }) {
    const answer = await get(path, question);
    await nameAds(get, rowsOf(answer), { day: question.day, from: question.from, to: question.to });
    return answer;
  }
  return useReading(question, load, pace);
}
