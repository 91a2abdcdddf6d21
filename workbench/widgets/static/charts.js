// Draw the dashboard's small SVG charts.

import { count, h, setText } from "./dom.js";

const SVG = "http://www.w3.org/2000/svg";

/**
 * Return a round number at or above the highest value.
 * @param {number[]} values
 */
function ceiling(values) {
  const highest = Math.max(4, ...values);
  const unit = 10 ** Math.floor(Math.log10(highest));
  return Math.ceil(highest / unit) * unit;
}

/**
 * Create an SVG that stretches to its box, with a path for each class.
 * @param {string[]} classes
 */
function drawing(...classes) {
  const svg = document.createElementNS(SVG, "svg");
  svg.setAttribute("preserveAspectRatio", "none");
  svg.setAttribute("role", "img");
  const paths = classes.map((name) => {
    const path = svg.appendChild(document.createElementNS(SVG, "path"));
    path.setAttribute("class", name);
    return path;
  });
  return { svg, paths };
}

/**
 * Build a small chart with the newest value at the right.
 * @param {string} label
 * @param {"area" | "bars"} shape
 * @param {number} length how many values fill its width
 */
export function chart(label, shape, length) {
  const { svg, paths } = drawing("wb-band", "wb-fill", "wb-stroke");
  const [band, fill, line] = paths;
  svg.setAttribute("viewBox", `0 0 ${shape === "area" ? length - 1 : length} 100`);
  const top = h("span");
  const axis = h("div", { class: "wb-axis wb-label" }, top, h("span", {}, "0"));
  const element = h(
    "div",
    { class: `wb-chart wb-${shape} wb-${label.split(" ")[0].toLowerCase()}` },
    axis,
    svg,
  );

  /**
   * @param {number[]} values
   * @param {number[]} highlighted the indexes at which the selected request ran
   */
  function draw(values, highlighted) {
    const left = length - values.length - (shape === "area" ? 0.5 : 0.1);
    band.setAttribute("d", highlighted.map((index) => `M${left + index} 0h1V100h-1z`).join(""));
    const scale = ceiling(values);
    const points = values.map((value, index) => [
      length - values.length + index,
      100 - (100 * value) / scale,
    ]);
    if (shape === "bars") {
      fill.setAttribute("d", points.map(([x, y]) => (y < 100 ? `M${x} 100V${y}h0.8V100z` : "")).join(""));
    } else {
      line.setAttribute("d", `M${points.join("L")}`);
      fill.setAttribute("d", `M0,100L${points.join("L")}V100z`);
    }
    setText(top, count(scale));
    svg.setAttribute("aria-label", `${label}, at most ${Math.max(0, ...values)}`);
  }
  return { element, draw };
}
