// Draw the inspector's lens: a head's attention over the tokens, and each layer's predictions.

import { h, heading, onChange, setText } from "./dom.js";
import { formatProbability } from "./tokens.js";

/** @param {string} text */
function visibleToken(text) {
  return text.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "⇥");
}

/** @param {import("./link.js").Link} link */
export function lensView(link) {
  /** @param {object} choice */
  const choose = (choice) => link.send({ do: "lens", ...choice });
  const [layer, head] = ["Layer", "Head"].map((name) => {
    const picker = h("select", { class: "wb-picker", "aria-label": name });
    picker.addEventListener("change", () => choose({ [name.toLowerCase()]: Number(picker.value) }));
    return picker;
  });
  const pickers = h("span", { class: "wb-tools wb-end" }, layer, head);
  const strip = h("div", {
    class: "wb-strip",
    role: "listbox",
    tabindex: "0",
    "aria-label": "Tokens in the lens",
  });
  const grid = h("table", { class: "wb-grid", "aria-label": "Each layer's prediction" });
  const status = h("div", { class: "wb-label", role: "status" });
  const body = h(
    "div",
    { class: "wb-lens-body" },
    h(
      "div",
      { class: "wb-head" },
      heading("Attention", "Click a token to see what this head reads there"),
      pickers,
    ),
    strip,
    heading("Logit lens", "The next token, as each layer would predict it. Green is the one that follows"),
    grid,
  );
  const element = h("div", { class: "wb-lens" }, status, body);

  strip.addEventListener("click", ({ target }) => {
    if (target !== strip) choose({ position: [...strip.children].indexOf(/** @type {Element} */ (target)) });
  });
  strip.addEventListener("keydown", (event) => {
    const move = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
    if (!move) return;
    event.preventDefault();
    choose({ position: link.state?.lensPosition + move });
  });

  const drawTokens = onChange((/** @type {any} */ { texts, layers, numHeads }) => {
    strip.replaceChildren(
      ...texts.map((/** @type {string} */ text) =>
        h("span", { role: "option" }, text.replaceAll("\n", "↵\n")),
      ),
    );
    layer.replaceChildren(...layers.map((/** @type {number} */ at) => new Option(`Layer ${at}`, String(at))));
    head.replaceChildren(
      ...Array.from({ length: numHeads }, (_, at) => new Option(`Head ${at}`, String(at))),
    );
    pickers.hidden = !layers.length;
  });

  const drawAttention = onChange((/** @type {any[]} */ [attention, position]) => {
    /** @type {number[]} */
    const weights = attention?.weights ?? [];
    if (attention) [layer.value, head.value] = [attention.layer, attention.head];
    // Many heads park most weight on the first token, which would leave the others blank.
    const most = weights.slice(1).reduce((a, b) => Math.max(a, b), 0.01);
    for (const [at, span] of /** @type {HTMLElement[]} */ ([...strip.children]).entries()) {
      span.style.setProperty("--wb-weight", String(Math.min(1, (weights[at] ?? 0) / most)));
      span.title = at < weights.length ? formatProbability(weights[at]) : "";
      span.setAttribute("aria-selected", String(at === position));
      if (at === position && Math.abs(span.offsetTop - strip.scrollTop - 50) > 60)
        strip.scrollTop = span.offsetTop - 50;
    }
  });

  const drawGrid = onChange((/** @type {any[]} */ [{ first, rows }, position]) => {
    /** @type {string[]} */
    const texts = link.state?.lensTokens.texts;
    /** @type {(tag: "th" | "td", at: number, text: string) => HTMLElement} */
    const cell = (tag, at, text) => {
      const made = h(tag, { "aria-selected": String(at === position) }, visibleToken(text));
      made.addEventListener("click", () => choose({ position: at }));
      return made;
    };
    /** @type {(prediction: [[string, number][], number], column: number) => HTMLElement} */
    const predicted = ([likeliest, ofNext], column) => {
      const [[text, share]] = likeliest;
      const following = texts[first + column + 1];
      const made = cell("td", first + column, text);
      made.style.setProperty("--wb-weight", String(share));
      made.classList.toggle("wb-right", text === following);
      const lines = likeliest.map(([own, p]) => `${visibleToken(own)}  ${formatProbability(p)}`);
      if (following !== undefined)
        lines.push(`What follows, ${visibleToken(following)}: ${formatProbability(ofNext)}`);
      made.title = lines.join("\n");
      return made;
    };
    const header = texts.slice(first, first + rows[0].length).map((text, at) => cell("th", first + at, text));
    grid.replaceChildren(
      h("tr", {}, h("th", { class: "wb-label" }, "Layer"), ...header),
      ...rows
        .map((/** @type {any[]} */ row, /** @type {number} */ at) =>
          h("tr", {}, h("th", { class: "wb-label" }, String(at)), ...row.map(predicted)),
        )
        .reverse(),
    );
  });

  /** @param {import("./link.js").State} state */
  function draw(state) {
    element.hidden = !("lensBusy" in state) || state.shown === null;
    body.hidden = !state.lensGrid;
    body.classList.toggle("wb-stale", Boolean(state.lensBusy));
    setText(status, state.lensError || (state.lensGrid ? "" : "The lens follows once the reply has ended…"));
    status.hidden = !state.lensError && Boolean(state.lensGrid || !state.lensBusy);
    if (!state.lensGrid) return;
    drawTokens(state.lensTokens);
    drawAttention([state.lensAttention, state.lensPosition, state.shown]);
    drawGrid([state.lensGrid, state.lensPosition]);
  }
  return { element, draw };
}
