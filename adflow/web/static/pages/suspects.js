// What stands out among the valid clicks. Each finding leads to its clicks, and to a prepared rule or credit.

import { chosen, daysOf, linkFiltered, query } from "../core/address.js";
import { DEAR, useAnswer } from "../core/api.js";
import { swatch } from "../core/chart.js";
import { LABELS, periodFilters } from "../core/controls.js";
import { counted, money, nameDays, number } from "../core/format.js";
import { download, listing } from "../core/listing.js";
import { box, gone, noClicks, panel } from "../core/panel.js";
import { badge, caution, code, html, id, link, muted, note, userLink, withCode } from "../core/widgets.js";
import { rate } from "./counts.js";

const SUSPECTS = { name: "suspects", noun: "suspect", sort: "-amount", size: 20 };

export function SuspectsPage() {
  const { day, ...question } = daysOf(chosen());
  return panel({
    title: "Suspects",
    hint: "What stands out among the valid clicks, by default of the last 30 days, most money first",
    controls: periodFilters(),
    reading: useAnswer("suspects", question, DEAR),
    draw(answer, asked) {
      const { suspects: rows, days, more, not_checked: unchecked } = answer;
      if (!days.length) return noClicks(answer, asked);
      return [
        note(
          `Over ${nameDays(days.map((each) => each.day))}. A finding is a reason to look, and changes no bill.`,
        ),
        answer.note && caution(withCode(answer.note)),
        gone(answer.expired),
        more > 0 && caution(`${counted(more, "smaller suspect")} are left out.`),
        listing(SUSPECTS, {
          rows,
          show: (page) => page.map(finding),
          download: download("suspects", "suspects", question),
          none: "Nothing stands out.",
        }),
        unchecked.map(({ finding: name, why }) =>
          note("Not checked: ", code(name), ", since ", withCode(why), "."),
        ),
      ];
    },
  });
}

function finding(row) {
  const { field, value, clicks, credited, rule, credit } = row;
  const toCredit = credit && linkFiltered("adjustments", { ...credit.filter, why: credit.reason });
  const step = (label, href) => link(href, label, { class: "button" });
  return html`
    <article class="finding" aria-label="${row.finding} ${value}">
      <div class="stack">
        <h3>${LABELS[field]} ${field === "user" ? userLink(value) : id(value)} ${badge(row.finding, "warn")}</h3>
        <p><strong>${money(row.amount)}</strong> for ${counted(clicks, "valid click")}
          ${credited > 0 && [" ", badge(`${number(credited)} credited`, "good")]}</p>
        <p class="prose">${row.text}</p>
        <div class="controls">
          ${step("Show its clicks", linkFiltered("clicks", { ...row.filter, valid: true }))}
          ${rule && step("Prepare a rule", `#${query({ page: "rules", add: rule })}`)}
          ${credit && step("Prepare a credit", toCredit)}
        </div>
      </div>
      ${againstTheRest(row)}
    </article>`;
}

/** A pair of columns for each day: the suspect's figure, and the others'. */
function againstTheRest({ measure, unit, seen, usual, chart: points }) {
  const show = (value) => (value == null ? "none" : unit === "share" ? rate(value) : number(value));
  const most = Math.max(...points.flatMap((point) => [point.seen, point.usual])) || 1;
  const column = (tone, value) =>
    html`<span class=${value == null ? "none" : tone} style=${{ height: `${(100 * value) / most}%` }} />`;
  const key = (colour, text) => html`<span class="unbroken">${swatch(colour)} ${text}</span>`;
  const pair = (point) => html`
    <div title="${point.day}: ${show(point.seen)} against ${show(point.usual)}">
      ${column("bad", point.seen)}${column("plain", point.usual)}
    </div>`;
  return html`
    <figure role="img" aria-label="${measure}: ${show(seen)} against ${show(usual)} for the rest">
      ${note(html`<b>${measure}</b>`)}
      ${note(key("bad", `${show(seen)} suspect`), key("accent", `${show(usual)} usual`))}
      ${box("pairs", points.map(pair))}
      ${box("line", muted(points[0]?.day), points.length > 1 && muted(points.at(-1).day))}
    </figure>`;
}
