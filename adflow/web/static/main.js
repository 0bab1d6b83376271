// Shows the page that the address names, and keeps it in step with the address and the newest day.

import { byId, el, fill } from "./core/dom.js";
import { chosen, clearPins, linkToPage, pin } from "./core/link.js";
import { watchCaller } from "./frame/caller.js";
import { offerLink } from "./frame/copy-link.js";
import { watchDays } from "./frame/days.js";
import { watchPulse } from "./frame/pulse.js";
import { UserDrawer } from "./frame/user.js";
import { audit } from "./panels/audit.js";
import { blacklist, nearLimit, recentBans } from "./panels/bans.js";
import { bill } from "./panels/bill.js";
import { singleClicks } from "./panels/clicks.js";
import { counts, days } from "./panels/counts.js";
import { dayChart } from "./panels/day-chart.js";
import { enrichment } from "./panels/enrichment.js";
import { keywordsByDay, keywordsOfDay } from "./panels/keywords.js";
import { ledger } from "./panels/ledger.js";
import { publishers } from "./panels/publishers.js";
import { rejects } from "./panels/rejects.js";
import { ruleEditor } from "./panels/rule-editor.js";
import { ruleVersions } from "./panels/rule-versions.js";
import { ruleActivity, ruleTop } from "./panels/rules.js";
import { sessionHistory } from "./panels/session-history.js";
import { sessionResults } from "./panels/session-results.js";
import { SessionTask } from "./panels/session-task.js";
import { topAds } from "./panels/top-ads.js";
import { trend } from "./panels/trend.js";
import { allowedUsers, findUsers } from "./panels/users.js";
import { whatIf } from "./panels/what-if.js";
import { workers } from "./panels/workers.js";

// A layout is a page's panels from the top. A list in it is a column: the wide one, then the narrow one.
const PAGES = {
  overview: {
    title: "Overview",
    hasDay: true,
    layout: () => [
      ledger(),
      [dayChart(), trend(), topAds()],
      [recentBans(), nearLimit({ size: 5 }), keywordsOfDay()],
    ],
  },
  counts: { title: "Counts", hasDay: true, layout: () => [[counts()], [days()]] },
  clicks: { title: "Clicks", hasDay: true, layout: () => [singleClicks()] },
  bill: { title: "Bill", layout: () => [bill()] },
  rules: {
    title: "Rules",
    hasDay: true,
    layout: () => [[ruleActivity(), ruleTop()], [publishers(), ruleVersions()], ruleEditor()],
  },
  blacklist: {
    title: "Blacklist",
    layout: () => [
      [findUsers(), blacklist()],
      [allowedUsers(), nearLimit({ size: 50, ownDay: true })],
    ],
  },
  "what-if": { title: "What-if", layout: () => [whatIf()] },
  keywords: { title: "Keywords", layout: () => [keywordsByDay()] },
  sessions: {
    title: "Sessions",
    layout() {
      const form = new SessionTask();
      return [form, sessionResults(form.recall), sessionHistory()];
    },
  },
  audit: { title: "Audit", layout: () => [audit()] },
  health: { title: "Health", layout: () => [workers(), rejects(), enrichment()] },
};

const tabs = new Map(Object.entries(PAGES).map(([name, { title }]) => [name, el("a", title)]));
const drawer = new UserDrawer(byId("user"));
let [page, panels] = [null, []];

function show(newestDay) {
  const choices = { day: newestDay, ...chosen() };
  const name = tabs.has(choices.page) ? choices.page : "overview";
  if (name !== page) open(name);
  for (const [each, tab] of tabs) {
    const href = linkToPage(each, { ad: choices.ad });
    Object.assign(tab, { href, ariaCurrent: each === page ? "page" : null });
  }
  const hasDay = PAGES[page].hasDay && !choices.from && !choices.to;
  byId("day").hidden = !hasDay;
  clearPins();
  if (hasDay) pin({ day: choices.day });
  for (const panel of [...panels, drawer]) panel.show(choices);
}

function open(name) {
  const { title } = PAGES[name];
  const layout = PAGES[name].layout();
  for (const panel of panels) panel.stop();
  [page, panels] = [name, layout.flat()];
  const build = (part) => (Array.isArray(part) ? el(".column", part.map(build)) : part.element);
  fill(byId("page"), layout.map(build));
  document.title = `${title} · adflow`;
  scrollTo(0, 0);
}

fill(byId("tabs"), [...tabs.values()]);
offerLink(byId("copy-link"));
watchCaller(byId("caller"));
watchPulse(byId("pulse"), byId("alarm"));
watchDays(byId("day"), show);
