// Finds users by their id or a part of it, and lists those whom an operator has allowed.

import { get, NO_TIMEOUT } from "../core/api.js";
import { el } from "../core/dom.js";
import { moment, now } from "../core/format.js";
import { choose, chosen } from "../core/link.js";
import { Listing } from "../core/listing.js";
import { Panel } from "../core/panel.js";
import { badge, id, note, userLink } from "../core/widgets.js";

const STATES = { banned: ["banned", "bad"], allowed: ["allowed", "good"], clear: ["not banned"] };

const USER = ["User", (row) => userLink(row.user), "user"];
const STATE = ["State", (row) => badge(...STATES[row.state]), "state"];
const CLICKS = ["Clicks on open days#", (row) => row.clicks, "clicks"];

/** A search reads every open row, so it runs when it is asked for and after a command. */
export function findUsers() {
  const listing = new Listing({ name: "found", noun: "user", sort: "-clicks", size: 20, paging: "offset" });
  const search = (contains) => (contains === chosen().contains ? panel.poll.now() : choose({ contains }));
  const panel = new Panel({
    title: "Find a user",
    hint: "Look up a whole id, or search for a part of one",
    ask: ({ contains }) => ({ contains, ...listing.ask() }),
    load: async (question) =>
      question.contains ? { ...(await get("users", question, NO_TIMEOUT)), foundMs: now() } : {},
    isLast: () => true,
    controls: ({ contains = "" }) => [lookUp(contains, search)],
    draw: ({ users: rows, total, foundMs }, choices, question) =>
      rows && [
        note("Ids that hold “", id(question.contains), `”, as of ${moment(foundMs)}.`),
        listing.draw({
          columns: [USER, STATE, CLICKS],
          rows,
          total,
          download: { path: "users", list: "users", question },
          none: "No such user has a click on an open day, an offence or a command.",
        }),
      ],
  });
  return panel;
}

function lookUp(value, search) {
  const input = el("input", {
    ariaLabel: "Any user's id",
    placeholder: "Any user's id",
    required: true,
    value,
  });
  const onsubmit = (event) => {
    event.preventDefault();
    choose({ user: input.value.trim() });
  };
  const part = el("button", { type: "button", onclick: () => search(input.value.trim()) }, "Search");
  return el("form.controls", { onsubmit }, input, el("button", "Look up"), part);
}

export function allowedUsers() {
  const listing = new Listing({ name: "allowed", noun: "user", sort: "-clicks", size: 20, paging: "offset" });
  return new Panel({
    title: "Allowed",
    hint: "Every click of these users is valid",
    ask: () => ({ allowed: true, ...listing.ask() }),
    load: (question) => get("users", question),
    draw: ({ users: rows, total }, choices, question) =>
      listing.draw({
        columns: [USER, CLICKS],
        rows,
        total,
        download: { path: "users", list: "users", question },
        none: "Nobody is allowed.",
      }),
  });
}
