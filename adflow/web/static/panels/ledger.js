// Where every click that was read now stands, and how far behind the workers are.

import { get } from "../core/api.js";
import { el } from "../core/dom.js";
import { number, percent } from "../core/format.js";
import { linkToPage } from "../core/link.js";
import { Panel } from "../core/panel.js";
import { atLeast, isWhole, lagOf } from "../core/status.js";
import { figure, figures } from "../core/widgets.js";

const RATE_OVER_MS = 30_000;

export function ledger() {
  let readings = [];

  /** Clicks read per second lately, or null until there are two readings. */
  function rate(read) {
    const timeMs = performance.now();
    readings = [
      ...readings.filter((each) => timeMs - each.timeMs < RATE_OVER_MS && each.read <= read),
      { timeMs, read },
    ];
    return readings.length > 1 ? (1000 * (read - readings[0].read)) / (timeMs - readings[0].timeMs) : null;
  }

  return new Panel({
    title: "Ledger",
    hint: "Every click of every day: read = valid + invalid + rejected + skipped + duplicate + in flight",
    async load() {
      const [{ ledger: totals }, { status }] = await Promise.all([get("ledger"), get("status")]);
      return { ...totals, lag: lagOf(status.workers), whole: isWhole(status), rate: rate(totals.read) };
    },
    draw(totals) {
      const { read, valid, invalid, rejected, skipped, duplicate, in_flight: inFlight } = totals;
      const share = (part, page, label) => [
        percent(part, read),
        " · ",
        el("a", { href: linkToPage(page) }, label),
      ];
      const pace = totals.rate === null ? "from Kafka" : `${number(Math.round(totals.rate))} a second`;
      return [
        figures(
          figure("Read", number(read), pace),
          figure("Valid", number(valid), share(valid, "counts", "counts"), valid ? "good" : "plain"),
          figure("Invalid", number(invalid), share(invalid, "rules", "rules"), invalid ? "bad" : "plain"),
          figure(
            "Rejected",
            number(rejected),
            share(rejected, "health", "reasons"),
            rejected ? "warn" : "plain",
          ),
          figure("Skipped", number(skipped), "not clicks"),
          figure("Duplicate", number(duplicate), "sent again"),
          figure("In flight", number(inFlight), "not yet counted"),
          figure(
            "Lag",
            atLeast(totals.lag, totals.whole),
            totals.whole ? "records to read" : "a worker is not running",
          ),
        ),
        read > 0 &&
          shares({ good: valid, bad: invalid, warn: rejected, plain: skipped + duplicate + inFlight }, read),
      ];
    },
  });
}

function shares(byTone, whole) {
  const parts = Object.entries(byTone).filter(([, value]) => value);
  const part = ([tone, value]) => {
    const element = el(`span.${tone}`);
    element.style.flexGrow = (100 * value) / whole;
    return element;
  };
  return el(".shares", parts.map(part));
}
