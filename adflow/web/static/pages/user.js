// The drawer that opens over any page for one user: why they are banned or not, and the commands.

import { choose, chosen, linkFiltered, linkWith } from "../core/address.js";
import { nameAds, segment, sendCommand, useReading } from "../core/api.js";
import { chart, figure, figures } from "../core/chart.js";
import { button, Dialog, ForOperators, field } from "../core/controls.js";
import { banDay, counted, duration, money, nameDays, number, today } from "../core/format.js";
import { download, listing } from "../core/listing.js";
import { box, readingOf, section } from "../core/panel.js";
import {
  adLabel,
  clicksLink,
  current,
  date,
  finality,
  html,
  id,
  link,
  note,
  time,
  userLink,
} from "../core/widgets.js";

const { useRef, useState } = preactHooks;

// Quiet minutes on both sides, so that a burst looks like one.
const MARGIN_MINUTES = 7;
const EARLIEST_DAY = "2000-01-01";

const userPath = (user) => `blacklist/${segment(user)}`;

/** A command outlives the drawer. Its news then goes to the top of the page. */
export function UserDrawer({ user }) {
  const [commands, setCommands] = useState(/** @type {any[]} */ ([]));
  const others = (all, name) => all.filter((each) => each.user !== name);
  const forget = (name) => setCommands((all) => others(all, name));
  const own = commands.find((each) => each.user === user);

  async function send(action, reason) {
    const tell = (tone, text, isUnderWay = false) =>
      setCommands((all) => [...others(all, user), { user, action, tone, text, isUnderWay }]);
    tell("note", "Sending…", true);
    try {
      const [onNews, isSettled] = [(text) => tell("caution", text, true), ({ command }) => command.settled];
      const { command, summary } = await sendCommand(
        `${userPath(user)}/${action}`,
        { reason },
        onNews,
        isSettled,
      );
      tell(command.seen === false ? "problem" : "success", summary.join(" "));
      return true;
    } catch (error) {
      tell("problem", error.message);
    }
  }

  function close() {
    if (!own?.isUnderWay) forget(user);
    choose({ user: null, offence: null });
  }

  const notice = (each) => html`
    <p class=${each.tone}>
      ${ACTIONS[each.action].label} ${userLink(each.user)}: ${each.text}${" "}
      ${button("Dismiss", () => forget(each.user))}
    </p>`;
  return html`
    <div id="notices" role="status">${others(commands, user).map(notice)}</div>
    ${user && html`<${Drawer} key=${user} ...${{ user, command: own, send, close }} />`}`;
}

function Drawer({ user, command, send, close }) {
  async function load({ get }) {
    const [why, { preview }] = await Promise.all([
      get(userPath(user)),
      get(`users/${segment(user)}/preview`),
    ]);
    await nameAds(get, [...why.offences, ...why.clicks]);
    return { ...why, preview };
  }
  const reading = useReading(user, load);
  return html`
    <${Dialog} class="drawer" aria-label="A user's evidence" onClose=${close}>
      <div class="stack">
        ${box("heading", html`<h2><span class="quiet">User </span>${id(user)}</h2>`, button("Close", close))}
        <section aria-label="Evidence">${readingOf(reading, evidence)}</section>
        ${reading.answer && html`<${Decision} why=${reading.answer} command=${command} send=${send} />`}
      </div>
    <//>`;
}

// The commands. Each button says what it would do.

const describeBan = (day) =>
  day < today()
    ? `Bans from ${banDay(day)}, not from today, as an earlier offence or ban counts again.`
    : `Bans from ${day}.`;

const ACTIONS = {
  unban: { label: "Unban", style: "primary", does: () => "Forgives every offence up to today." },
  ban: { label: "Ban", style: "danger", does: (effect) => describeBan(effect.banned_from) },
  allow: { label: "Allow", style: "", does: () => "Exempts the user until the next ban or unban." },
};

function describe(effect) {
  const { action, taken_back: takenBack, restored, still_marked: marked, final_days: finalDays } = effect;
  const sentences = [
    ACTIONS[action].does(effect),
    takenBack > 0 && `Takes back ${counted(takenBack, "click")}, for ${money(effect.taken_back_amount)}.`,
    restored > 0 && `Restores ${counted(restored, "click")}, for ${money(effect.restored_amount)}.`,
    !takenBack && !restored && "No counted click changes.",
    action !== "ban" && marked > 0 && `The rules' marks stay, and keep ${counted(marked, "click")} invalid.`,
    finalDays.length > 0 && `Final days stay as they are: ${nameDays(finalDays)}.`,
  ];
  return sentences.filter(Boolean).join(" ");
}

/** It is no form, since Enter must not choose between a ban and an unban. */
function Decision({ why: { banned, allowed, preview }, command, send }) {
  const reason = useRef(/** @type {any} */ (null));
  async function decide(action) {
    const input = reason.current;
    input.value = input.value.trim();
    if (input.reportValidity() && (await send(action, input.value))) input.value = "";
  }
  const offer = (action) => [
    button(ACTIONS[action].label, () => decide(action), {
      class: ACTIONS[action].style,
      isOff: command?.isUnderWay,
    }),
    html`<span class="note">${describe(preview.find((effect) => effect.action === action))}</span>`,
  ];
  const actions = [(banned || allowed) && "unban", !banned && "ban", !allowed && "allow"].filter(Boolean);
  const input = { ref: reason, required: true, maxlength: 1000, placeholder: "Kept in the user's history" };
  return html`
    <div class="decision" role="group" aria-label="Decision">
      ${command && html`<p class=${command.tone} role="status">${command.text}</p>`}
      <${ForOperators}>${box("stack", field("Reason", input), box("offers", actions.map(offer)))}<//>
    </div>`;
}

// The evidence.

function evidence(why) {
  const { user, totals, offences, rule_offences: broken, history } = why;
  const save = (list) => download(userPath(user), list);
  const charted = [...offences, ...broken];
  const past = { columns: HISTORY_COLUMNS, rows: history.toReversed(), download: save("history") };
  return [
    verdict(why),
    !why.settled && note("This user's clicks are still being moved to match."),
    figures(
      figure("Clicks", number(totals.gross), "on the days with detail"),
      figure("Valid", number(totals.valid), "counted"),
      figure("Invalid", number(totals.invalid), "refused or taken back", totals.invalid ? "bad" : "plain"),
    ),
    why.reasons.length > 0 && reasons(why),
    charted.length > 0 && perMinute(charted, why.more_offences + why.more_rule_offences),
    broken.length > 0 && ruleOffences(user, broken, save("rule_offences")),
    why.clicks.length > 0 && clicksByAd(why, save("clicks")),
    why.note && note(why.note),
    history.length > 0 && section("History", listing(HISTORY, past)),
  ];
}

function verdict(why) {
  const usual = html`<p class="verdict ${why.banned ? "bad" : "good"}">${why.rule}</p>`;
  if (why.totals.gross || why.offences.length || why.rule_offences.length) return usual;
  const when = why.detail_gone.length ? " on the days that still have detail" : "";
  const unseen = html`
    <p class="verdict warn">This id was never seen${when}. Check its spelling, or search for a part.</p>`;
  return [unseen, why.history.length > 0 && usual];
}

function reasons({ user, reasons: rows, clicks, more_clicks: more }) {
  const from = more ? EARLIEST_DAY : clicks.map(({ day }) => day).sort()[0];
  const part = ({ reason, clicks: count }, at) =>
    html`${at > 0 && ","} ${id(reason)} ${clicksLink(count, { user, reason, from })}`;
  return note("Invalid by reason:", rows.map(part));
}

const windowOf = (ms) => (!ms ? "a day" : ms % 1000 ? `${number(ms)} ms` : duration(ms / 1000));
const unitOf = ({ distinct }) => (distinct ? `values of ${distinct}` : "clicks");
const limitOf = (row) => `${number(row.over)} ${unitOf(row)} in ${windowOf(row.per_ms)}`;

/** One offence at a time, against the threshold or against a rule. */
function perMinute(offences, more) {
  const shown = offences[chosen().offence] ?? offences[0];
  const name = (row) => [
    row.rule ? ["Rule ", id(row.rule)] : adLabel(row, "Ad "),
    ` on ${row.day}${row.forgiven ? " (forgiven)" : ""}`,
  ];
  const chip = (row, at) =>
    link(linkWith({ offence: at }), html`<span>${name(row)}</span>`, {
      class: "chip",
      ...current(row === shown),
    });
  const against = shown.rule
    ? `${number(shown.counted)} ${unitOf(shown)}, against a limit of ${limitOf(shown)}`
    : `${counted(shown.clicks, "click")}, against a limit of ${number(shown.threshold)}`;
  return section(
    "Clicks per minute",
    offences.length > 1 && box("chips", offences.map(chip)),
    shown.minutes?.length
      ? [note(name(shown), `: ${against}.`), minutesChart(shown.minutes)]
      : note(name(shown), ": the detail of this day has expired."),
    more > 0 && note(`${counted(more, "more offence")} not shown.`),
  );
}

function minutesChart(minutes) {
  const clicks = new Map(minutes.map((minute) => [minute.time_ms / 1000, minute.clicks]));
  const first = minutes[0].time_ms / 1000 - MARGIN_MINUTES * 60;
  const length = (minutes.at(-1).time_ms - minutes[0].time_ms) / 60_000 + 1 + 2 * MARGIN_MINUTES;
  const xs = Array.from({ length }, (_, at) => first + at * 60);
  const series = [{ label: "Clicks", colour: "bad", values: xs.map((x) => clicks.get(x) ?? 0) }];
  return chart({ label: "Clicks per minute", height: 150, bars: true, xs, series });
}

function ruleOffences(user, rows, save) {
  const rule = ({ day, rule: name, forgiven }) => [
    link(linkFiltered("clicks", { user, day, rule: name }), id(name)),
    forgiven && " (forgiven)",
  ];
  const columns = [
    ["Day", (row) => date(row.day), "day"],
    ["Rule", rule, "rule"],
    ["Limit", (row) => `Over ${limitOf(row)}`],
    ["First window", (row) => row.per_ms > 0 && time(row.window_ms)],
  ];
  const list = { name: "user.rules", noun: "offence", sort: "day", size: 10 };
  return section("Offences against rules", listing(list, { columns, rows, download: save }));
}

function clicksByAd({ user, clicks: rows, more_clicks: more }, save) {
  const columns = [
    ["Day", (row) => [date(row.day), " ", row.final && finality(true)], "day"],
    ["Ad", adLabel, "ad"],
    ["Clicks#", ({ gross, day, ad }) => clicksLink(gross, { user, day, ad }), "gross"],
    ["Valid#", (row) => row.valid, "valid"],
    ["Taken back#", ({ invalid, day, ad }) => clicksLink(invalid, { user, day, ad, invalid }), "invalid"],
  ];
  return section(
    "By day and ad",
    listing({ name: "user.ads", size: 20 }, { columns, rows, download: save }),
    more > 0 && note(`${counted(more, "smaller row")} not shown.`),
  );
}

const commandOf = (row) => [
  row.action,
  row.source === "mysql" && " from MySQL",
  row.ignored && " (no effect)",
  row.ended_allow && note("Ended an allow"),
  row.seen === false && note("The id was never seen on the open days"),
  !row.settled && note("Under way"),
];

const reasonOf = (row) => [
  id(row.reason),
  row.final_days.length > 0 && note(`Already final: ${row.final_days.join(", ")}`),
  row.more_final_days > 0 && note(`And ${counted(row.more_final_days, "earlier day")}.`),
];

const HISTORY = { name: "user.history", noun: "command", sort: "-time_ms", size: 10 };
const HISTORY_COLUMNS = [
  ["When", (row) => time(row.time_ms), "time_ms"],
  ["Command", commandOf],
  ["Taken back#", (row) => row.taken_back],
  ["Restored#", (row) => row.restored],
  ["Reason", reasonOf],
];
