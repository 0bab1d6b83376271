// The ads file in force, its versions, and its editor.

import { linkToPage } from "../core/address.js";
import { useAnswer } from "../core/api.js";
import { filter } from "../core/controls.js";
import { Editor, Versions } from "../core/editor.js";
import { counted, money, placesOf } from "../core/format.js";
import { download, listing, pageOf } from "../core/listing.js";
import { panel } from "../core/panel.js";
import { adLabel, caution, date, html, id, link, muted, note, withCode } from "../core/widgets.js";

const PRICES = { name: "prices", noun: "ad", size: 10, paging: "cursor", countedBy: (row) => row.ad };

/** @type {import("../core/editor.js").FileKind} */
const ADS_FILE = {
  path: "ads",
  noun: "prices",
  hint: "The ads file. Apply prices every open day again; a final day changes only by an adjustment.",
  isSettled: (answer) => answer.priced,
  warn: (text) =>
    text.trim().split("\n").length < 2 && "This file may have no ads, and then no click has a price.",
  describe: ({ ads, added, changed, removed }) =>
    note(`${counted(ads, "ad")}: ${added} added, ${changed} changed, ${removed} removed.`),
};

export const PricesPage = ({ choices: { ad, version } }) => html`
  <div class="column"><${Prices} ad=${ad} /></div>
  <div class="column"><${Versions} kind=${ADS_FILE} /></div>
  <${Editor} kind=${ADS_FILE} version=${version} />`;

function Prices({ ad }) {
  const question = { ad, ...pageOf(PRICES) };
  return panel({
    title: "Prices",
    hint: [
      "What a valid click costs on the open days. For final days, ",
      link("#page=adjustments&kind=reprice", "reprice"),
      ".",
    ],
    controls: filter("ad"),
    reading: useAnswer("ads", question),
    draw({ version, priced, rows, notes, next }) {
      const places = placesOf(rows.map((row) => row.cpc));
      const columns = [
        ["Ad", (row) => link(linkToPage("bill", { ad: row.ad }), adLabel(row))],
        ["Advertiser", (row) => id(row.advertiser)],
        ["Campaign", (row) => id(row.campaign)],
        ["From", (row) => row.from && date(row.from)],
        ["To", (row) => row.to && date(row.to)],
        ["Price#", (row) => (row.cpc === null ? muted("none") : money(row.cpc, places))],
      ];
      const none = version
        ? "The prices in force have no such ad."
        : "No prices yet. Open or type an ads file below.";
      return [
        version > 0 && note(`Version ${version}.`),
        !priced && caution("The open days are being priced again."),
        notes.map((text) => caution(withCode(text))),
        listing(PRICES, { columns, rows, next, none, download: download("ads", "rows", question) }),
      ];
    },
  });
}
