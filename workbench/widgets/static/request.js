// Draw the request that is selected in the dashboard.

import { button, count, duration, h, heading, onChange, setText, swatch } from "./dom.js";

/**
 * @typedef {[string, string][]} Parts
 * @typedef {{ parts: Parts, note: string, excerpts?: [string, Parts][] }} PromptView
 */

const PART_LABELS = { cached: "from the cache", same: "the same, but computed", differs: "first to differ" };

/** @param {Parts} parts */
function marked(parts) {
  return parts.map(([kind, text]) =>
    h("span", { class: `wb-part-${kind}` }, kind === "differs" ? text.replaceAll("\n", "↵\n") : text),
  );
}

/** @param {string} label */
function scrollingPane(label) {
  return h("div", { class: "wb-pane", role: "group", tabindex: "0", "aria-label": label });
}

/**
 * Build the view of the selected request: its phases, its prompt and its output.
 * @param {import("./link.js").Link} link
 */
export function requestView(link) {
  const dot = h("i");
  const title = h("b");
  const phase = h("span");
  const sizes = h("span", { class: "wb-label" });
  const cancel = button("Cancel request", () => link.send({ do: "cancel", request: link.state?.request.id }));
  const close = button("Close", () => link.send({ do: "select", request: null }), "wb-quiet");
  const bar = h("div", { class: "wb-phases" });
  const times = h("div", { class: "wb-legend wb-label wb-times" });
  const keys = Object.entries(PART_LABELS).map(([kind, label]) => ({
    kind,
    key: swatch(`part-${kind}`, label),
  }));
  const prompt = scrollingPane("Prompt");
  const note = h("div", { class: "wb-why" });
  const excerpts = h("div", { class: "wb-excerpts" });
  const raw = scrollingPane("Raw output");
  const parsed = scrollingPane("Parsed output");
  const rawColumn = h("div", {}, heading("Raw output"), raw);
  const parsedColumn = h("div", {}, heading("Parsed"), parsed);
  const element = h(
    "section",
    { class: "wb-request", "aria-label": "Selected request" },
    h("div", { class: "wb-head" }, dot, title, phase, sizes, h("span", { class: "wb-end" }), cancel, close),
    h("div", {}, bar, times),
    h("div", {}, heading("Prompt", ...keys.map(({ key }) => key)), prompt, note, excerpts),
    h("div", { class: "wb-outputs" }, rawColumn, parsedColumn),
  );

  const drawPrompt = onChange((/** @type {PromptView} */ view) => {
    prompt.replaceChildren(...marked(view.parts));
    prompt.hidden = !view.parts.length;
    setText(note, view.note);
    for (const { kind, key } of keys) key.hidden = !view.parts.some(([other]) => other === kind);
    excerpts.replaceChildren(
      ...(view.excerpts ?? []).flatMap(([label, parts]) => [
        h("span", { class: "wb-label" }, label),
        h("code", {}, ...marked(parts)),
      ]),
    );
    const miss = /** @type {HTMLElement | null} */ (prompt.querySelector(".wb-part-differs"));
    prompt.scrollTop = miss ? miss.offsetTop - prompt.clientHeight / 2 : 0;
  });
  const drawParsed = onChange((/** @type {Parts} */ parts) =>
    parsed.replaceChildren(
      ...parts.flatMap(([label, text]) => [h("div", { class: "wb-label" }, label), text]),
    ),
  );
  const drawTimes = onChange((/** @type {[string, number][]} */ seconds) => {
    bar.replaceChildren(
      ...seconds.map(([name, s]) => h("i", { class: `wb-${name}`, style: `flex:${1e4 * s}` })),
    );
    times.replaceChildren(...seconds.map(([name, s]) => swatch(name, `${name} ${duration(s)}`)));
  });

  /** @param {import("./link.js").State} state */
  function draw({ request, prompt: view, scrub }) {
    element.hidden = !request;
    if (!request) return;
    dot.className = request.open ? `wb-color-${request.color}` : "wb-over";
    setText(title, `Request #${request.number} from ${request.origin}`);
    setText(phase, request.phase);
    phase.className = `wb-phase wb-in-${request.phase}`;
    const known = [
      [request.prompt, "prompt tokens"],
      [request.cached, "cached"],
      [request.output, "written"],
    ].filter(([amount]) => amount !== null);
    setText(sizes, known.map(([amount, unit]) => `${count(amount)} ${unit}`).join(" · "));
    cancel.hidden = !request.open || scrub.index !== null;
    drawTimes(request.seconds);
    drawPrompt(view);
    rawColumn.hidden = request.raw === null;
    parsedColumn.hidden = !request.parsed.length;
    setText(raw, request.raw ?? "");
    drawParsed(request.parsed);
  }
  return { element, draw };
}
