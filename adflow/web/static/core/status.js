// Readings of the workers' status that several panels show.

import { sum } from "./format.js";

export const lagOf = (workers) => sum(workers.flatMap(({ lag = {} }) => Object.values(lag)));

export const outputsOf = (worker) => Object.entries(worker.notes?.sinks ?? {});

export const outputName = (key) => ({ redis: "Redis", mysql: "MySQL" })[key] ?? key;

/** All that needs a person's attention, as sentences. */
export function troubles({ problems, workers }) {
  const found = workers.flatMap((worker) => [
    ...Object.entries(worker.paused ?? {}).map(([job, cause]) => `The ${job} job is paused: ${cause}`),
    ...Object.values(worker.warnings ?? {}),
    ...outputsOf(worker)
      .filter(([, { state }]) => state === "failing")
      .map(([key, { error }]) => `The ${outputName(key)} output waits, and will catch up: ${error}`),
    ...(worker.notes?.resources?.problems ?? []),
  ]);
  return [...new Set([...problems, ...found])].map((text) => text[0].toUpperCase() + text.slice(1));
}
