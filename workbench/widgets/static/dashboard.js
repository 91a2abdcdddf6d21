import { chart } from "./charts.js";
import { count, h, setText } from "./dom.js";
import { definePanel } from "./frame.js";
import { kvMapView } from "./kvmap.js";
import { kvUsageView, timelineView } from "./server.js";

/**
 * @typedef {{
 *   number: number, colour: number, origin: string, phase: string, open: boolean,
 *   prompt: number | null, cached: number | null, output: number | null, text: string,
 * }} Row
 */

/** @param {number} share */
const percent = (share) => `${Math.round(100 * share)}%`;

/** @type {[string, string, (value: number) => string][]} */
const TILES = [
  ["speed", "Tokens/s", (value) => (value < 10 && value > 0 ? value.toFixed(1) : count(Math.round(value)))],
  ["running", "Running", count],
  ["waiting", "Waiting", count],
  ["firstToken", "Time to first token", (s) => (s < 1 ? `${Math.round(1000 * s)} ms` : `${s.toFixed(1)} s`)],
  ["cached", "Prompt from cache", percent],
  ["accepted", "Guesses accepted", percent],
];

/**
 * @param {string} title
 * @param {(Node | string)[]} note
 */
function heading(title, ...note) {
  return h("div", { class: "wb-title" }, title, h("span", { class: "wb-label wb-legend" }, ...note));
}

/**
 * @param {string} colour
 * @param {string} label
 */
function key(colour, label = colour) {
  return h("span", {}, h("i", { class: `wb-${colour}` }), label);
}

/** @param {Row} row */
function requestRow(row) {
  const [prompt, cached, output] = [row.prompt, row.cached, row.output].map((n) =>
    n === null ? "–" : count(n),
  );
  const detail = `${prompt} prompt tokens, ${cached} of them cached`;
  return h(
    "div",
    { class: `wb-request ${row.open ? `wb-colour-${row.colour}` : "wb-over"}`, role: "listitem" },
    h("i"),
    h("span", { class: "wb-muted" }, `#${row.number}`),
    h("span", { class: "wb-origin" }, row.origin),
    h("span", { class: `wb-phase wb-in-${row.phase}` }, row.phase),
    h("span", { class: "wb-muted wb-sizes", title: detail }, `${prompt} → ${output}`),
    h("span", { class: "wb-tail" }, h("bdi", {}, row.text)),
  );
}

export default definePanel("Dashboard", () => {
  const engine = h("span", { class: "wb-label" });
  const values = TILES.map(([name]) => h("div", { class: "wb-value", "data-tile": name }));
  const tiles = TILES.map(([, label], index) =>
    h("div", {}, values[index], h("div", { class: "wb-label" }, label)),
  );
  const speeds = chart("Generated tokens per second", "area", 60);
  const prefill = chart("Prefill tokens per step", "bars", 120);
  const decode = chart("Decode tokens per step", "bars", 120);
  const timeline = timelineView();
  const phases = [key("prefill", "until the first token"), key("decode", "writing")];
  const charts = {
    speeds: h("div", {}, heading("Tokens per second", "last minute of work"), speeds.element),
    steps: h(
      "div",
      {},
      heading("Tokens per step", key("prefill"), key("decode")),
      prefill.element,
      decode.element,
    ),
    timeline: h("div", {}, heading("Timeline", ...phases), timeline.element),
  };
  const map = kvMapView();
  const usage = kvUsageView();
  const requests = h("div", { class: "wb-requests", role: "list" });
  const unlisted = h("div", { class: "wb-label" });

  let listed = "";
  return {
    tools: [engine],
    body: [
      h("div", { class: "wb-tiles" }, ...tiles),
      h("div", { class: "wb-charts" }, ...Object.values(charts)),
      usage.element,
      map.element,
      h("div", {}, heading("Requests", "prompt → reply tokens"), requests, unlisted),
    ],
    draw(state) {
      setText(engine, state.engine);
      for (const [index, [name, , format]] of TILES.entries()) {
        setText(values[index], state.tiles[name] === null ? "–" : format(state.tiles[name]));
        tiles[index].hidden = name === "accepted" && state.tiles[name] === null;
      }
      for (const [name, element] of Object.entries(charts)) element.hidden = !state[name];
      if (state.speeds) speeds.draw(state.speeds);
      if (state.steps) prefill.draw(state.steps.prefill);
      if (state.steps) decode.draw(state.steps.decode);
      if (state.timeline) timeline.draw(state.timeline);
      usage.draw(state.usage);
      map.draw(state.map);
      const listing = JSON.stringify(state.requests);
      if (listing !== listed) requests.replaceChildren(...state.requests.map(requestRow));
      listed = listing;
      setText(unlisted, state.unlisted ? `and ${count(state.unlisted)} more` : "");
    },
  };
});
