// Draw the dashboard's table of replicas.

import { count, h, percent, setText } from "./dom.js";

const REPLICA_COLUMNS = ["Replica", "", "", "Tokens/s", "Running", "Waiting", "Prefix hits"];

/** Build a table of each replica's share of the totals above it. */
export function replicasView() {
  const body = h("tbody");
  const head = h("tr", { class: "wb-label" }, ...REPLICA_COLUMNS.map((title) => h("th", {}, title)));
  const element = h("table", { class: "wb-replicas" }, h("thead", {}, head), body);

  /** @param {import("./link.js").State} state */
  function draw({ replicas }) {
    element.hidden = !replicas.length;
    while (body.children.length > replicas.length) body.lastChild?.remove();
    for (const [index, { state, about, speed, running, waiting, cached }] of replicas.entries()) {
      const row =
        body.children[index] ??
        body.appendChild(h("tr", {}, ...REPLICA_COLUMNS.map(() => h("td", {}, h("span")))));
      const figures = [speed, running, waiting].map((value) => (value === null ? "–" : count(value)));
      const texts = [`${index + 1}`, state, about, ...figures, cached === null ? "–" : percent(cached)];
      const cells = row.querySelectorAll("span");
      for (const [column, text] of texts.entries()) setText(cells[column], text);
      cells[1].className = `wb-badge wb-is-${state}`;
    }
  }
  return { element, draw };
}
