// Figures, bars and charts. A chart is drawn by uPlot, and updated in place.

import { hourName, minuteOfDay, number, percent } from "./format.js";
import { box } from "./panel.js";
import { html, muted } from "./widgets.js";

const { useLayoutEffect, useRef, useState } = preactHooks;

export const figures = (...each) => box("figures", each);

export const figure = (label, value, detail, tone = "plain") => html`
  <div class="figure ${tone}"><span class="label">${label}</span>
    <strong>${value}</strong>${muted(detail)}</div>`;

export const swatch = (colour) => html`<span class="swatch" style=${{ background: `var(--${colour})` }} />`;

/** `share` is text to put beside the bar. */
export function bar(value, most, tone = "plain", share = "") {
  const width = `${most ? Math.min(100, (100 * value) / most) : 0}%`;
  return html`
    <span class="bar">
      <span class="track"><span class=${tone} style=${{ width }} /></span>
      ${share && html`<span class="share">${share}</span>`}
    </span>`;
}

/** Rows of [label, value], with bars in proportion. With a `whole`, each bar has its share of that. */
export function ranking(rows, whole = 0) {
  const most = Math.max(...rows.map(([, value]) => value));
  const item = ([label, value]) => html`
    <li>
      <span>${label}</span>
      ${bar(value, most, "plain", whole ? percent(value, whole) : "")}
      <span class="number">${number(value)}</span>
    </li>`;
  return html`<ol class="ranking">${rows.map(item)}</ol>`;
}

export const SERIES_COLOURS = 8;

const compact = new Intl.NumberFormat("en-US", { notation: "compact", maximumFractionDigits: 1 });
const WHOLE_STEPS = [...Array(10).keys()].flatMap((power) => [1, 2, 5].map((step) => step * 10 ** power));
const MINUTE_STEPS_S = [1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720].map((minutes) => minutes * 60);

// A function, which uPlot calls at each drawing, so colours follow the light or dark scheme.
const paint = (name) => () => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

/**
 * @param {object} options
 * @param {string} options.label
 * @param {number} options.height
 * @param {number[]} options.xs Epoch seconds.
 * @param {{label: any, colour: string, values: number[]}[]} options.series
 * @param {boolean} [options.bars] Draws one series as columns.
 * @param {boolean} [options.unfinished] Dots the line to the last value, so that it does not read as a fall.
 */
export const chart = (options) => html`<${Chart} ...${options} />`;

function Chart({ label, height, xs, series, bars = false, unfinished = false }) {
  const [frame, plot] = [useRef(/** @type {any} */ (null)), useRef(/** @type {any} */ (null))];
  const [cursor, setCursor] = useState(/** @type {any} */ (null));
  const colours = series.map(({ colour }) => colour);
  const last = xs.length - 1;
  const whole = series.map(({ values }) => (unfinished ? values.with(last, null) : values));
  const dotted = series.map(({ values }) => values.map((y, at) => (unfinished && at >= last - 1 ? y : null)));
  const data = /** @type {any} */ ([xs, ...whole, ...dotted]);

  useLayoutEffect(() => {
    const size = () => ({ width: frame.current.clientWidth || 300, height });
    const onCursor = ({ cursor: { idx, left = 0 }, over } = plot.current) =>
      setCursor(
        idx == null ? null : { idx, left: left + over.offsetLeft, flips: left > over.clientWidth / 2 },
      );
    const options = { ...size(), ...optionsOf(colours, bars), hooks: { setCursor: [onCursor] } };
    plot.current = new uPlot(options, data, frame.current);
    const observer = new ResizeObserver(() => plot.current.setSize(size()));
    observer.observe(frame.current);
    return () => {
      observer.disconnect();
      plot.current.destroy();
    };
  }, [String(colours)]);
  useLayoutEffect(() => plot.current.setData(data), [JSON.stringify(data)]);

  return html`
    <div class="chart" role="img" aria-label=${label} style=${{ height: `${height}px` }}>
      <div ref=${frame} />
      ${cursor?.idx <= last && tip(cursor, xs, series)}
    </div>`;
}

function tip({ idx, left, flips }, xs, series) {
  const line = ({ colour, label, values }) =>
    html`<div>${swatch(colour)}<bdi>${label}</bdi><b>${number(values[idx])}</b></div>`;
  return html`
    <div class=${flips ? "tip flipped" : "tip"} style=${{ left: `${left}px` }}>
      <strong>${hourName(xs[idx] * 1000)}</strong>
      ${series.toSorted((a, b) => b.values[idx] - a.values[idx]).map(line)}
    </div>`;
}

/** @returns {Omit<import("uplot").Options, "width" | "height">} */
function optionsOf(colours, bars) {
  const font = `12px ${getComputedStyle(document.body).fontFamily}`;
  const axis = { stroke: paint("muted"), font, ticks: { show: false }, grid: { show: false } };
  const grid = { stroke: paint("line"), width: 1 };
  const margin = bars ? 40 : 0;
  const columns = { paths: uPlot.paths.bars?.({ size: [0.75, 48, 2], radius: 0.08 }), width: 0 };
  const styles = colours.map(paint).map((stroke) => ({
    stroke,
    width: 1.75,
    points: { show: false },
    ...(bars && { ...columns, fill: stroke }),
  }));
  const ticks = (_, xs) => xs.map((seconds) => minuteOfDay(seconds * 1000));
  return {
    padding: [10, bars ? 4 : 18, 0, 0],
    legend: { show: false },
    focus: { alpha: 0.25 },
    cursor: {
      y: false,
      focus: { prox: bars ? -1 : 12 },
      drag: { x: false },
      points: { show: !bars && undefined },
    },
    scales: {
      x: { time: false, range: (_, first, last) => [first - margin, last + margin] },
      y: { range: (_plot, _least, most) => [0, Math.max(most, 1) * 1.08] },
    },
    axes: [
      { ...axis, incrs: MINUTE_STEPS_S, space: 64, size: 28, values: ticks },
      { ...axis, size: 44, incrs: WHOLE_STEPS, grid, values: (_, ys) => ys.map((y) => compact.format(y)) },
    ],
    series: [{}, ...styles, ...styles.map((style) => ({ ...style, dash: [2, 4], alpha: 0.6 }))],
  };
}
