import { count, h, setText } from "./dom.js";

/**
 * @typedef {{
 *   cells: string, counts: Record<string, number>,
 *   shown: number, blocks: number, blockTokens: number, perCell: number,
 * }} KvMap
 */

const LEGEND = { owned: "in use", shared: "shared", idle: "kept for reuse", free: "free" };

/** @param {string} cell */
function cellClass(cell) {
  return { ".": "wb-free", i: "wb-idle", s: "wb-shared" }[cell] ?? `wb-owned wb-colour-${cell}`;
}

export function kvMapView() {
  const caption = h("span", { class: "wb-label" });
  const grid = h("div", { class: "wb-map", role: "img" });
  const legend = h("div", { class: "wb-legend wb-label" });
  const entries = Object.entries(LEGEND).map(([state, label]) => {
    const text = h("span");
    legend.append(h("span", {}, h("i", { class: `wb-${state}` }), text));
    return { state, label, text };
  });
  const element = h("div", {}, h("div", { class: "wb-title" }, "KV cache", caption), grid, legend);

  let drawn = "";
  /** @param {KvMap | null} map */
  function draw(map) {
    element.hidden = !map;
    if (!map) return;
    if (map.cells.length !== drawn.length) {
      grid.replaceChildren(...Array.from(map.cells, () => h("i")));
      grid.style.setProperty("--wb-columns", map.cells.length > 512 ? "128" : "64");
      drawn = "";
    }
    for (const [index, cell] of [...map.cells].entries()) {
      if (cell !== drawn[index]) grid.children[index].className = cellClass(cell);
    }
    drawn = map.cells;
    const part = map.shown < map.blocks ? `the first ${count(map.shown)} of ` : "";
    const merged = map.perCell > 1 ? `, ${map.perCell} to a square` : "";
    setText(caption, `${part}${count(map.blocks)} blocks of ${map.blockTokens} tokens${merged}`);
    for (const { state, label, text } of entries) setText(text, `${count(map.counts[state])} ${label}`);
    grid.setAttribute("aria-label", `KV blocks: ${entries.map(({ text }) => text.textContent).join(", ")}`);
  }
  return { element, draw };
}
