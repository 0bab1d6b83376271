// Where the join's events and its resource files stand.

import { get } from "../core/api.js";
import { number } from "../core/format.js";
import { Panel } from "../core/panel.js";
import { badge, empty, figure, figures, id, table } from "../core/widgets.js";

const FILES_SHOWN = 20;
const FILE_TONES = { loaded: "good", stopped: "bad" };

const FILE_COLUMNS = [
  ["File", (row) => id(row.file)],
  ["State", (row) => badge(row.state, FILE_TONES[row.state] ?? "warn")],
  ["Rows#", (row) => row.rows],
  ["Rejected#", (row) => row.rejected],
];

export const enrichment = () =>
  new Panel({
    title: "Enrichment",
    hint: "Events joined with the daily resource files",
    load: () => get("enrichment"),
    draw({ enrichment: { events, files } }) {
      if (!events.read && !files.length) return empty("No events and no resource files yet.");
      return [
        figures(
          figure("Read", number(events.read), "events"),
          events.skipped > 0 && figure("Skipped", number(events.skipped), "left out on purpose"),
          figure("Matched", number(events.matched), "left with a resource"),
          figure("Unmatched", number(events.unmatched), "left with nulls"),
          figure("Waiting", number(events.waiting), "for a file"),
        ),
        files.length > 0 && table(FILE_COLUMNS, files.slice(-FILES_SHOWN).reverse()),
      ];
    },
  });
