// Readings of the workers' status that several panels show.

import { moment, number, secondsSince, sum } from "./format.js";

// A worker that left is a warning for this long. Health names it for a day.
const LEFT_LATELY_S = 600;

export const lagOf = (workers) => sum(workers.flatMap(({ lag = {} }) => Object.values(lag)));

/** Only a running worker knows its lag, so a sum without one of them is only a part. */
export const isWhole = ({ ready, workers }) => ready && workers.every(({ phase }) => phase === "running");

export const atLeast = (value, whole) => (whole ? number(value) : value ? `≥ ${number(value)}` : "unknown");

export const outputsOf = (worker) => Object.entries(worker.notes?.sinks ?? {});

export const outputName = (key) => ({ redis: "Redis", mysql: "MySQL" })[key] ?? key;

const sentences = (texts) => [...new Set(texts)].map((text) => text[0].toUpperCase() + text.slice(1));

/** What has stopped. */
export const outages = ({ problems, workers }) =>
  sentences([
    ...problems,
    ...workers.flatMap((worker) => [
      ...Object.entries(worker.paused ?? {}).map(([job, cause]) => `The ${job} job is paused: ${cause}`),
      ...outputsOf(worker)
        .filter(([, { state }]) => state === "failing")
        .map(([key, { error }]) => `The ${outputName(key)} output waits, and will catch up: ${error}`),
    ]),
  ]);

/** What else needs a person's attention. */
export const warnings = ({ workers, left = [] }) =>
  sentences([
    ...left
      .filter(({ left_ms: leftMs }) => secondsSince(leftMs) < LEFT_LATELY_S)
      .map(
        ({ url, left_ms: leftMs }) =>
          `The worker at ${url} left at ${moment(leftMs)}, and its partitions moved.`,
      ),
    ...workers.flatMap((worker) => [
      ...Object.values(worker.warnings ?? {}),
      ...(worker.notes?.resources?.problems ?? []),
    ]),
  ]);
