// The frame around every page: the tabs, the day, who is signed in, and whether the numbers are live.

import { choose, chosen, exactLink, linkToPage, useAddress, usePin } from "./core/address.js";
import { lastRefusal, switchToken, useAnswer } from "./core/api.js";
import { button, Dialog, field, form, Role } from "./core/controls.js";
import { box, panel } from "./core/panel.js";
import { badge, current, html, id, link, problem } from "./core/widgets.js";
import { AdjustmentsPage } from "./pages/adjustments.js";
import { AuditPage } from "./pages/audit.js";
import { BlacklistPage, WhatIfPage } from "./pages/bans.js";
import { BillPage, RevenuePage } from "./pages/bill.js";
import { ClicksPage, CountsPage } from "./pages/counts.js";
import { Alarm, HealthPage, Pulse, StatusProvider } from "./pages/health.js";
import { OverviewPage } from "./pages/overview.js";
import { PricesPage } from "./pages/prices.js";
import { RulesPage } from "./pages/rules.js";
import { KeywordsPage, SessionsPage } from "./pages/sessions.js";
import { SuspectsPage } from "./pages/suspects.js";
import { UserDrawer } from "./pages/user.js";

const { useEffect, useMemo, useRef, useState } = preactHooks;

// A page is shown only if its job runs. One that `hasDay` follows the newest day, unless days are chosen.
const PAGES = [
  { name: "overview", title: "Overview", group: "Overview", job: "clicks", hasDay: true, View: OverviewPage },
  { name: "bill", title: "Bill", group: "Billing", job: "clicks", View: BillPage },
  { name: "revenue", title: "Publishers", group: "Billing", job: "clicks", View: RevenuePage },
  { name: "prices", title: "Prices", group: "Billing", job: "clicks", View: PricesPage },
  { name: "adjustments", title: "Adjustments", group: "Billing", job: "clicks", View: AdjustmentsPage },
  { name: "suspects", title: "Suspects", group: "Fraud", job: "clicks", View: SuspectsPage },
  { name: "rules", title: "Rules", group: "Fraud", job: "clicks", hasDay: true, View: RulesPage },
  { name: "blacklist", title: "Blacklist", group: "Fraud", job: "clicks", View: BlacklistPage },
  { name: "what-if", title: "What-if", group: "Fraud", job: "clicks", View: WhatIfPage },
  { name: "counts", title: "Counts", group: "Explore", job: "clicks", hasDay: true, View: CountsPage },
  { name: "clicks", title: "Clicks", group: "Explore", job: "clicks", hasDay: true, View: ClicksPage },
  { name: "keywords", title: "Keywords", group: "Explore", job: "searches", View: KeywordsPage },
  { name: "sessions", title: "Sessions", group: "Explore", job: "sessions", View: SessionsPage },
  { name: "health", title: "Health", group: "System", View: HealthPage },
  { name: "audit", title: "Audit", group: "System", View: AuditPage },
];

// A frozen worker is noticed within the sum of these.
const HEARTBEAT = { everyMs: 1000, timeoutMs: 3000, rest: 0 };
// A worker does not read a longer header, so it could not even refuse the token.
const MAX_TOKEN_BYTES = 8000;

function App() {
  const heartbeat = useAnswer("app", {}, HEARTBEAT);
  const { absences, ...app } = heartbeat.answer?.app ?? {};
  // The pages are not drawn again for each heartbeat.
  const content = useMemo(
    () => (app.jobs ? html`<${Pages} app=${app} />` : html`<${Alarm} />`),
    [JSON.stringify(app)],
  );
  const needsToken = !app.jobs && [401, 403, 431].includes(heartbeat.error?.status ?? 0);
  if (needsToken) return html`<${SignIn} error=${heartbeat.error} />`;
  return html`<${StatusProvider} heartbeat=${heartbeat}>${content}<//>`;
}

function SignIn({ error }) {
  const [refusal, setRefusal] = useState(error.status === 403 ? error.message : lastRefusal());
  function signIn({ token }) {
    if (new Blob([token]).size > MAX_TOKEN_BYTES) return setRefusal("That is too long for a token.");
    switchToken(token.trim());
  }
  const content = html`
    <h2>This worker needs its token</h2>
    <p class="muted">Give your named token, or the value of <code>ADFLOW_API_TOKEN</code>.
      It is kept in this tab only.</p>
    ${field("Token", { name: "token", type: "password", autocomplete: "off", required: true })}
    ${refusal && problem(refusal)}
    <button class="primary">Open the dashboard</button>`;
  return html`
    <${Dialog} class="prompt" closedby="none" aria-label="Sign in" onClose=${() => {}}>
      ${form("stack", signIn, content)}
    <//>`;
}

function Pages({ app }) {
  const address = useAddress();
  const caller = useAnswer("caller", {}, { everyMs: 10_000 }).answer?.caller;
  const days = useAnswer("days", app.jobs.includes("clicks") ? {} : null);
  const pages = PAGES.filter(({ job }) => !job || app.jobs.includes(job));
  const page = pages.find(({ name }) => name === address.page) ?? pages[0];
  const newest = days.answer?.days.at(-1)?.day;
  const choices = { day: newest, ...address };
  const isOnOneDay = page.hasDay && !address.from && !address.to && !address.month;
  usePin("day", isOnOneDay ? choices.day : null);
  useFirstPages(isOnOneDay && !address.day ? newest : null);
  useEffect(() => {
    document.title = `${page.title} · adflow`;
    scrollTo(0, 0);
  }, [page]);

  // With the days unknown, the page could not tell an outage from an app that has no clicks.
  const waits = page.job === "clicks" && !days.answer && !address.day;
  const content = waits
    ? panel({ title: page.title, reading: days, draw: () => null })
    : html`<${page.View} choices=${choices} app=${app} />`;
  return html`
    <${Role.Provider} value=${caller?.role}>
      <header class="top">
        <a class="brand" href="#"><img src="static/icon.svg" alt="" width="22" height="22" />adflow</a>
        ${tabs(pages, page)}
        ${box("tools", isOnOneDay && dayPicker(days.answer?.days, address.day), html`<${CopyLink} />`)}
        ${caller?.name && signedIn(caller)}
        <${Pulse} />
      </header>
      <${Alarm} />
      <${UserDrawer} user=${address.user} />
      <main>${content}</main>
    <//>`;
}

/** When the page moves on to a newer day, its lists start on their first page again. */
function useFirstPages(day) {
  const before = useRef(day);
  useEffect(() => {
    const paged = Object.keys(chosen()).filter((name) => name.endsWith(".page"));
    if (day && before.current && paged.length)
      choose(Object.fromEntries(paged.map((name) => [name, null])), { replace: true });
    before.current = day;
  }, [day]);
}

/** A tab for each group, and below them the pages of the open group. */
function tabs(pages, open) {
  const href = ({ name }) => linkToPage(name, { ad: chosen().ad, month: chosen().month });
  const firsts = pages.filter((page) => page === pages.find(({ group }) => group === page.group));
  const siblings = pages.filter(({ group }) => group === open.group);
  const groupTab = (page) => link(href(page), page.group, current(page.group === open.group));
  const pageTab = (page) => link(href(page), page.title, current(page === open));
  return html`
    <nav id="groups" aria-label="Groups of pages">${firsts.map(groupTab)}</nav>
    ${siblings.length > 1 && html`<nav id="tabs" aria-label="Pages">${siblings.map(pageTab)}</nav>`}`;
}

function dayPicker(days, day = "") {
  const newest = days?.length ? `Newest: ${days.at(-1).day}` : days ? "No day yet" : "Days unknown";
  const options = new Map([["", newest]]);
  for (const each of days?.toReversed() ?? [])
    options.set(each.day, each.day + (each.final ? " (final)" : ""));
  if (!options.has(day)) options.set(day, day);
  return html`
    <select aria-label="Day" value=${day} onChange=${({ target }) => choose({ day: target.value, end: null })}>
      ${[...options].map(([value, label]) => html`<option key=${value} value=${value}>${label}</option>`)}
    </select>`;
}

function CopyLink() {
  const [isCopied, setCopied] = useState(false);
  async function copy() {
    try {
      await navigator.clipboard.writeText(exactLink());
      setCopied(true);
      setTimeout(() => setCopied(false), 2000);
    } catch {
      // A page on plain HTTP has no clipboard, unless it is on this machine.
      prompt("A link to this view", exactLink());
    }
  }
  return button(isCopied ? "Copied" : "Copy link", copy, { "aria-live": "polite" });
}

const signedIn = ({ name, role }) => html`
  <div class="tools" role="group" aria-label="Signed in as">
    ${id(name)}${badge(role)}${button("Sign out", () => switchToken(null))}
  </div>`;

preact.render(html`<${App} />`, /** @type {Element} */ (document.getElementById("app")));
