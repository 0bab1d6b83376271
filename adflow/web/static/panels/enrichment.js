// Where the join's events and its resource files stand.

import { get } from "../core/api.js";
import { number } from "../core/format.js";
import { Listing } from "../core/listing.js";
import { Panel } from "../core/panel.js";
import { badge, empty, figure, figures, id } from "../core/widgets.js";

const FILE_TONES = { loaded: "good", stopped: "bad" };

const FILE_COLUMNS = [
  ["File", (row) => id(row.file), "file"],
  ["State", (row) => badge(row.state, FILE_TONES[row.state] ?? "warn"), "state"],
  ["Rows#", (row) => row.rows, "rows"],
  ["Rejected#", (row) => row.rejected, "rejected"],
];

export function enrichment() {
  const listing = new Listing({ name: "files", noun: "file", sort: "-file", size: 20 });
  return new Panel({
    title: "Enrichment",
    hint: "Events joined with the resource files: read = matched + unmatched + waiting + rejected + skipped + in flight",
    load: () => get("enrichment"),
    draw({ enrichment: { events, files } }) {
      if (!events.read && !files.length) return empty("No events and no resource files yet.");
      const { matched, unmatched, waiting, rejected, skipped } = events;
      const placed = matched + unmatched + waiting + rejected + skipped;
      // Partitions are read one after another, so the join may be seen ahead of its source.
      const read = Math.max(events.read, placed);
      const download = { path: "enrichment", list: "enrichment.files" };
      return [
        figures(
          figure("Read", number(read), "events"),
          figure("Matched", number(matched), "left with a resource"),
          figure("Unmatched", number(unmatched), "left with nulls"),
          figure("Waiting", number(waiting), "for a file"),
          figure("Rejected", number(rejected), "could not be used", rejected ? "warn" : "plain"),
          figure("Skipped", number(skipped), "left out on purpose"),
          figure("In flight", number(read - placed), "not yet joined"),
        ),
        listing.draw({ columns: FILE_COLUMNS, rows: files, download, none: "No resource files yet." }),
      ];
    },
  });
}
