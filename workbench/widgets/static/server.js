import { drawing } from "./charts.js";
import { count, h, setText } from "./dom.js";

const MIN_LANES = 8;

/** A bar for each request, from when it was sent to its first token, and from there to its end. */
export function timelineView() {
  const { svg, paths } = drawing("wb-fill wb-prefill", "wb-fill wb-decode");
  const element = h("div", { class: "wb-chart wb-timeline" }, svg);

  /** @param {{ lanes: number, bars: number[][] }} timeline */
  function draw({ lanes, bars }) {
    svg.setAttribute("viewBox", `0 0 1 ${Math.max(lanes, MIN_LANES)}`);
    svg.setAttribute("aria-label", `${bars.length} requests in the last minute of work`);
    for (const [part, path] of paths.entries()) {
      const spans = bars.map(
        ([lane, ...at]) => `M${at[part]} ${lane + 0.15}H${at[part + 1]}v0.7H${at[part]}z`,
      );
      path.setAttribute("d", spans.join(""));
    }
  }
  return { element, draw };
}

/** In place of the map of blocks, which a server does not show. */
export function kvUsageView() {
  const caption = h("span", { class: "wb-label" });
  const fill = h("i", { class: "wb-decode" });
  const title = h("div", { class: "wb-title" }, "KV cache", caption);
  const element = h("div", {}, title, h("div", { class: "wb-usage wb-free" }, fill));

  /** @param {{ share: number, preemptions: number | null } | null} usage */
  function draw(usage) {
    element.hidden = !usage;
    if (!usage) return;
    fill.style.width = `${100 * usage.share}%`;
    const preempted = usage.preemptions ? `, ${count(usage.preemptions)} preemptions since its start` : "";
    setText(caption, `${(100 * usage.share).toFixed(1)}% in use${preempted}`);
  }
  return { element, draw };
}
