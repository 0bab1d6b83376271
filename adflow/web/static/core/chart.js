// Charts, drawn by uPlot. A chart is updated in place, so the pointer's reading survives new data.

import { el, fill } from "./dom.js";
import { hourName, minuteOfDay, number } from "./format.js";

export const SERIES_COLOURS = 8;

const compact = new Intl.NumberFormat("en-US", { notation: "compact", maximumFractionDigits: 1 });
const WHOLE_STEPS = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9].flatMap((power) =>
  [1, 2, 5].map((step) => step * 10 ** power),
);
const MINUTE_STEPS_S = [1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720].map((minutes) => minutes * 60);

// A function, which uPlot calls at each drawing, so colours follow the light or dark scheme.
const colour = (name) => () => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

const tick = (seconds) => minuteOfDay(seconds * 1000);

export function swatch(colourName) {
  const element = el("span.swatch");
  element.style.background = `var(--${colourName})`;
  return element;
}

export class Chart {
  #plot;
  #shape;
  #series;
  #tip = el(".tip", { hidden: true });

  /** With `bars` it draws one series as columns. Across it run epoch seconds. */
  constructor({ label, height, bars = false }) {
    Object.assign(this, { height, bars });
    this.element = el(".chart", { role: "img", ariaLabel: label });
    this.element.style.height = `${height}px`;
    new ResizeObserver(() => this.#fit()).observe(this.element);
  }

  /**
   * `series` are {label, colour, values}, each with a value for every one of `xs`. While the last value is
   * `unfinished`, the line to it is dotted, so that it does not read as a fall.
   */
  set(xs, series, unfinished = false) {
    this.#series = series;
    const last = xs.length - 1;
    const whole = series.map(({ values }) => (unfinished ? values.with(last, null) : values));
    const dotted = series.map(({ values }) =>
      values.map((value, at) => (unfinished && at >= last - 1 ? value : null)),
    );
    const data = [xs, ...whole, ...dotted];
    const shape = JSON.stringify(series.map(({ colour: name }) => name));
    if (shape === this.#shape) return this.#plot.setData(data);
    this.#shape = shape;
    this.#plot?.destroy();
    this.#plot = new uPlot(this.#options(), data, this.element);
    this.#plot.over.append(this.#tip);
  }

  /** A chart that has left the page lets its plot go, since uPlot's own listeners would keep it for good. */
  #fit() {
    if (this.element.getClientRects().length) return this.#plot?.setSize(this.#size());
    this.#plot?.destroy();
    this.#plot = this.#shape = null;
  }

  #size() {
    return { width: this.element.clientWidth || 300, height: this.height };
  }

  #options() {
    const font = `12px ${getComputedStyle(document.body).fontFamily}`;
    const axis = { stroke: colour("muted"), font, ticks: { show: false }, grid: { show: false } };
    const margin = this.bars ? 40 : 0;
    const styles = this.#series.map((series) => this.#style(colour(series.colour)));
    return {
      ...this.#size(),
      padding: [10, this.bars ? 4 : 18, 0, 0],
      legend: { show: false },
      focus: { alpha: 0.25 },
      cursor: {
        y: false,
        focus: { prox: this.bars ? -1 : 12 },
        drag: { x: false, y: false },
        points: { show: !this.bars && undefined },
      },
      scales: {
        x: { time: false, range: (_, first, last) => [first - margin, last + margin] },
        y: { range: (_, least, most) => [0, Math.max(most, 1) * 1.08] },
      },
      axes: [
        { ...axis, incrs: MINUTE_STEPS_S, space: 64, size: 28, values: (_, xs) => xs.map(tick) },
        {
          ...axis,
          size: 44,
          incrs: WHOLE_STEPS,
          grid: { stroke: colour("line"), width: 1 },
          values: (_, ys) => ys.map(compact.format),
        },
      ],
      series: [{}, ...styles, ...styles.map((style) => ({ ...style, dash: [2, 4], alpha: 0.6 }))],
      hooks: { setCursor: [(plot) => this.#showTip(plot)] },
    };
  }

  #style(paint) {
    const columns = { paths: uPlot.paths.bars({ size: [0.75, 48, 2], radius: 0.08 }), fill: paint, width: 0 };
    return { stroke: paint, width: 1.75, points: { show: false }, ...(this.bars && columns) };
  }

  #showTip({ cursor, data, over }) {
    this.#tip.hidden = cursor.idx == null;
    if (this.#tip.hidden) return;
    const rows = this.#series
      .map((series) => ({ ...series, value: series.values[cursor.idx] }))
      .sort((a, b) => b.value - a.value)
      .map((row) => el("div", swatch(row.colour), el("bdi", row.label), el("b", number(row.value))));
    fill(this.#tip, el("strong", hourName(data[0][cursor.idx] * 1000)), rows);
    const fitsRight = cursor.left + 14 + this.#tip.offsetWidth < over.clientWidth;
    this.#tip.style.left = `${fitsRight ? cursor.left + 14 : cursor.left - 14 - this.#tip.offsetWidth}px`;
  }
}
