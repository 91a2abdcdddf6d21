import { chart } from "./charts.js";
import { count, h, setText } from "./dom.js";
import { definePanel } from "./frame.js";
import { kvMapView } from "./kvmap.js";

/**
 * @typedef {{
 *   number: number, colour: number, origin: string, phase: string, open: boolean,
 *   prompt: number, cached: number, output: number, text: string,
 * }} Row
 */

/** @type {[string, string, (value: number) => string][]} */
const TILES = [
  ["speed", "Tokens/s", (value) => (value < 10 && value > 0 ? value.toFixed(1) : count(Math.round(value)))],
  ["running", "Running", count],
  ["waiting", "Waiting", count],
  ["firstToken", "Time to first token", (s) => (s < 1 ? `${Math.round(1000 * s)} ms` : `${s.toFixed(1)} s`)],
  ["cached", "Prompt from cache", (share) => `${Math.round(100 * share)}%`],
];

/**
 * @param {string} title
 * @param {(Node | string)[]} note
 */
function heading(title, ...note) {
  return h("div", { class: "wb-title" }, title, h("span", { class: "wb-label wb-legend" }, ...note));
}

/** @param {Row} row */
function requestRow(row) {
  const detail = `${count(row.prompt)} prompt tokens, ${count(row.cached)} of them cached`;
  return h(
    "div",
    { class: `wb-request ${row.open ? `wb-colour-${row.colour}` : "wb-over"}`, role: "listitem" },
    h("i"),
    h("span", { class: "wb-muted" }, `#${row.number}`),
    h("span", { class: "wb-origin" }, row.origin),
    h("span", { class: `wb-phase wb-in-${row.phase}` }, row.phase),
    h("span", { class: "wb-muted wb-sizes", title: detail }, `${count(row.prompt)} → ${count(row.output)}`),
    h("span", { class: "wb-tail" }, h("bdi", {}, row.text)),
  );
}

export default definePanel("Dashboard", () => {
  const engine = h("span", { class: "wb-label" });
  const values = TILES.map(([key]) => h("div", { class: "wb-value", "data-tile": key }));
  const tiles = TILES.map(([, label], index) =>
    h("div", {}, values[index], h("div", { class: "wb-label" }, label)),
  );
  const speeds = chart("Generated tokens per second", "area", 60);
  const prefill = chart("Prefill tokens per step", "bars", 120);
  const decode = chart("Decode tokens per step", "bars", 120);
  const keys = ["prefill", "decode"].map((name) => h("span", {}, h("i", { class: `wb-${name}` }), name));
  const map = kvMapView();
  const requests = h("div", { class: "wb-requests", role: "list" });
  const unlisted = h("div", { class: "wb-label" });

  let listed = "";
  return {
    tools: [engine],
    body: [
      h("div", { class: "wb-tiles" }, ...tiles),
      h(
        "div",
        { class: "wb-charts" },
        h("div", {}, heading("Tokens per second", "last minute of work"), speeds.element),
        h("div", {}, heading("Tokens per step", ...keys), prefill.element, decode.element),
      ),
      map.element,
      h("div", {}, heading("Requests", "prompt → reply tokens"), requests, unlisted),
    ],
    draw(state) {
      setText(engine, state.engine);
      for (const [index, [key, , format]] of TILES.entries()) {
        setText(values[index], state.tiles[key] === null ? "–" : format(state.tiles[key]));
      }
      speeds.draw(state.speeds);
      prefill.draw(state.steps.prefill);
      decode.draw(state.steps.decode);
      map.draw(state.map);
      const listing = JSON.stringify(state.requests);
      if (listing !== listed) requests.replaceChildren(...state.requests.map(requestRow));
      listed = listing;
      setText(unlisted, state.unlisted ? `and ${count(state.unlisted)} more` : "");
    },
  };
});
