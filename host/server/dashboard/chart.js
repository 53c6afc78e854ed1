// Stacked areas over time, with a legend that shows the values now or under the pointer.

import { html, setText, svg } from "./dom.js";
import { ago } from "./format.js";

/** The chart widens to the first of these that holds all the points. */
export const SPANS_SECONDS = [60, 120, 360, 900];
const MARGIN = { left: 58, right: 1, top: 18, bottom: 20 };

export class Chart {
  #points = [];
  #limit;
  /** In pixels from the left, while the pointer is over the chart. */
  #pointer;

  /** Each of `series` is `{label, color}`, from the bottom up. */
  constructor(section, series, format) {
    Object.assign(this, { series, format });
    this.picture = svg("svg", { role: "img" });
    this.values = series.map(() => html("b", {}));
    const entries = series.map(({ label, color }, at) => html("li", { class: color }, `${label} `, this.values[at]));
    const frame = html("div", { class: "chart" }, this.picture);
    section.append(html("ul", { class: "legend" }, ...entries), frame);

    new ResizeObserver(() => this.#draw()).observe(frame);
    frame.addEventListener("pointermove", ({ clientX }) => this.#point(clientX - frame.getBoundingClientRect().left));
    frame.addEventListener("pointerleave", () => this.#point(undefined));
  }

  /** Points are `{age, values}`, oldest first, with the age in seconds. A `limit` is the top of the chart. */
  show(points, limit) {
    this.#points = points;
    this.#limit = limit;
    this.#draw();
  }

  #point(pixels) {
    this.#pointer = pixels >= MARGIN.left ? pixels : undefined;
    this.#draw();
  }

  #draw() {
    const { width, height } = this.picture.getBoundingClientRect();
    const points = this.#points;
    if (!width || !points.length) return;
    const [left, right, bottom] = [MARGIN.left, width - MARGIN.right, height - MARGIN.bottom];
    const span = SPANS_SECONDS.find((span) => span >= points[0].age) ?? SPANS_SECONDS.at(-1);
    const top = this.#limit ?? roundUp(Math.max(...points.map(({ values }) => sum(values))));
    const x = (age) => right - (right - left) * Math.min(age / span, 1);
    const y = (value) => bottom - ((bottom - MARGIN.top) * value) / top;
    const rule = (value, kind) => svg("line", { class: kind, x1: left, x2: right, y1: y(value), y2: y(value) });
    const label = (text, x, y, anchor, kind = "") => svg("text", { x, y, "text-anchor": anchor, class: kind }, text);
    const edge = (layers) => points.map(({ age, values }) => `${x(age)},${y(sum(values.slice(0, layers)))}`);

    const parts = [
      ...(this.#limit ? [0, 0.25, 0.5, 0.75, 1] : [0, 0.5, 1]).flatMap((part) => [
        rule(top * part, "grid"),
        label(part ? this.format(top * part) : "0", left - 8, y(top * part) + 4, "end"),
      ]),
      ...this.series.map(({ color }, index) =>
        svg("polygon", { class: color, points: [...edge(index + 1), ...edge(index).reverse()].join(" ") }),
      ),
      label(ago(span), left, height - 3, "start"),
      label("now", right, height - 3, "end"),
    ];
    if (this.#limit) parts.push(rule(top, "limit"), label("budget", right, y(top) - 6, "end", "limit"));

    let shown = points.at(-1);
    if (this.#pointer) {
      const age = Math.max(0, (span * (right - this.#pointer)) / (right - left));
      shown = points.findLast((point) => point.age >= age) ?? points[0];
      parts.push(
        svg("line", { class: "cursor", x1: x(age), x2: x(age), y1: y(top), y2: bottom }),
        label(ago(age), Math.min(x(age), right - 80), y(top) - 6, "middle"),
      );
    }
    this.picture.replaceChildren(...parts);
    this.values.forEach((node, index) => setText(node, this.format(shown.values[index])));
    this.picture.setAttribute("aria-label", `${this.series.map(({ label }) => label).join(", ")} since ${ago(span)}`);
  }
}

const sum = (values) => values.reduce((total, value) => total + value, 0);

/** To a round number whose half is whole. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return [2, 4, 6, 8, 10].map((step) => step * power).find((top) => top >= value);
}
