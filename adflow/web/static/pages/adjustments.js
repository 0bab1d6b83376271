// Corrections to final days: credits, reprices and undos. Each shows its clicks and money before it is made.

import { chosen, daysOf } from "../core/address.js";
import { post, sendCommand, useAction, useAllPages } from "../core/api.js";
import {
  button,
  confirmation,
  ForOperators,
  field,
  filter,
  form,
  LABELS,
  outcomeOf,
  periodFilters,
  switcher,
} from "../core/controls.js";
import { money, number, placesOf } from "../core/format.js";
import { download, listing, table } from "../core/listing.js";
import { box, card, panel } from "../core/panel.js";
import { badge, caution, html, id, note, time, withCode } from "../core/widgets.js";
import { choiceOf, FILTERS } from "./counts.js";

const { useRef, useState } = preactHooks;

const ADJUSTMENTS = { name: "adjustments", noun: "adjustment", size: 20, sort: "-number" };
const KINDS = {
  credit: {
    label: "Credit",
    hint: "Takes the valid clicks that pass every filter off the net. A click is credited only once.",
    // A valid click has no reason, and `id` names the request.
    filters: FILTERS.filter((name) => name !== "reason" && name !== "id"),
  },
  reprice: {
    label: "Reprice",
    hint: "Prices those days by the ads file now in force, which also gives unpriced clicks a price.",
    filters: ["ad", "advertiser"],
  },
};

export const AdjustmentsPage = ({ choices }) =>
  html`<${NewAdjustment} choices=${choices} /><${Adjustments} />`;

/** A dry run, then the question, then just the change that was shown. */
function useAdjusting(subject) {
  const action = useAction(subject);
  const [proposal, propose] = useState(/** @type {any} */ (null));
  const reason = useRef(/** @type {any} */ (null));

  const preview = (path, body, why = "") =>
    action.run(async (tell) => {
      tell("Working out what would change…");
      const answer = await post(path, { ...body, dry_run: true });
      if (!answer.adjustment.clicks) return [...answer.summary, ...answer.warnings].join(" ");
      propose({ path, body, why, ...answer });
    });

  function make() {
    if (!reason.current.reportValidity()) return;
    const body = { ...proposal.body, reason: reason.current.value, expect: proposal.digest };
    propose(null);
    action.run(async (tell) => {
      tell("Sending…");
      return (await sendCommand(proposal.path, body, tell)).summary.join(" ");
    });
  }

  const question = ({ adjustment, warnings, why }) =>
    confirmation({
      title: `Make this ${adjustment.kind}?`,
      content: [
        note(id(adjustment.scope), ` · ${adjustment.from} to ${adjustment.to}`),
        byAdvertiser(adjustment),
        warnings.map((text) => caution(withCode(text))),
        field("Reason", { ref: reason, required: true, maxlength: 1000, defaultValue: why }),
      ],
      yes: "Yes, make it",
      onYes: make,
      onNo: () => propose(null),
    });
  return { preview, isRunning: action.isRunning, shown: [outcomeOf(action), proposal && question(proposal)] };
}

function byAdvertiser({ advertisers, clicks, amount }) {
  const places = placesOf([amount, ...advertisers.map((row) => row.amount)]);
  const columns = [
    ["Advertiser", (row) => id(row.advertiser)],
    ["Clicks#", (row) => row.clicks],
    ["Change in net#", (row) => money(row.amount, places)],
  ];
  return table(columns, advertisers, {
    footer: { Advertiser: "In all", Clicks: clicks, "Change in net": money(amount, places) },
  });
}

function NewAdjustment({ choices }) {
  const name = choices.kind in KINDS ? choices.kind : "credit";
  const { hint, filters } = KINDS[name];
  const { preview, isRunning, shown } = useAdjusting(location.hash);

  // The address is read only now, since Enter in a field changes it and submits in one step.
  function submit() {
    const now = chosen();
    const { day, ...days } = daysOf(now);
    const given = filters.filter((each) => now[choiceOf(each)]).map((each) => [each, [now[choiceOf(each)]]]);
    preview(`adjustments/${name}`, { ...days, ...Object.fromEntries(given) }, now.why);
  }

  const fields = [
    periodFilters(),
    filters.map((each) => filter(choiceOf(each), { label: LABELS[each] })),
    html`<button class="primary" aria-disabled=${isRunning || undefined}>Preview</button>`,
  ];
  const kinds = Object.fromEntries(Object.entries(KINDS).map(([each, { label }]) => [each, label]));
  return card(
    { title: "Correct final days", hint, controls: switcher("kind", kinds) },
    box("stack", html`<${ForOperators}>${form("fields", submit, fields)}<//>`, shown),
  );
}

function Adjustments() {
  const question = { month: chosen().made };
  const { preview, isRunning, shown } = useAdjusting("");
  function undo(row) {
    if (row.undone_by) return badge(`undone by ${row.undone_by}`);
    const start = () => preview(`adjustments/${row.number}/undo`, {});
    const offer = button("Undo", start, { isOff: isRunning, "aria-label": `Undo ${row.number}` });
    return row.kind !== "undo" && html`<${ForOperators}>${offer}<//>`;
  }
  const shares = ({ advertisers }) =>
    advertisers.map((row) => note(id(row.advertiser), `: ${money(row.amount)} for ${number(row.clicks)}`));
  const columns = [
    ["Number", (row) => [`${row.number} `, badge(row.undoes ? `undo of ${row.undoes}` : row.kind)]],
    ["Made", (row) => [time(row.time_ms), row.actor && note("By ", id(row.actor))]],
    ["Why", (row) => [id(row.reason), note(id(row.scope))]],
    ["Days", (row) => `${row.from} to ${row.to}`],
    ["By advertiser", shares],
    ["Clicks#", (row) => row.clicks],
    ["Amount#", (row) => money(row.amount)],
    ["", undo],
  ];
  const save = download("adjustments", "adjustments", question);
  return panel({
    title: "Adjustments",
    hint: "An amount is the change in net, so a credit's is negative. A bill's own amount never changes.",
    controls: filter("made", { label: "Made in", type: "month" }),
    reading: useAllPages("adjustments", question, "adjustments"),
    draw: (rows) => [
      shown,
      listing(ADJUSTMENTS, { columns, rows, download: save, none: "No adjustment has been made." }),
    ],
  });
}
