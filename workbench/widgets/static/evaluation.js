// This is the entry module of an evaluation's panel.

import { button, count, h, heading, onChange, setText, textPane } from "./dom.js";
import { definePanel } from "./frame.js";
import { tokensView } from "./tokens.js";

export default definePanel("Evaluation", (link) => {
  /** @param {object} change */
  const list = (change) =>
    link.send({ do: "list", variant: link.state?.variant, other: link.state?.other, cell: null, ...change });
  const scores = h("div", { class: "wb-scroll" });
  scores.addEventListener("click", ({ target }) => {
    const row = /** @type {Element} */ (target).closest("[data-variant]");
    if (row) list({ variant: Number(row.getAttribute("data-variant")) });
  });
  const conclusion = h("div", { class: "wb-conclusion" });
  const [variant, other] = ["Variant", "Rows"].map((name) =>
    h("select", { class: "wb-picker", "aria-label": name }),
  );
  variant.addEventListener("change", () => list({ variant: Number(variant.value) }));
  other.addEventListener("change", () => list({ other: other.value ? Number(other.value) : null }));
  const range = h("span", { class: "wb-label" });
  const [back, next] = [
    button("Back", () => link.send({ do: "page", by: -1 }), "wb-quiet"),
    button("Next", () => link.send({ do: "page", by: 1 }), "wb-quiet"),
  ];
  const matrix = h("table", { class: "wb-matrix", "aria-label": "Confusion matrix" });
  const rows = h("table", { class: "wb-rows", "aria-label": "Rows" });
  const prompt = h("div");
  const error = h("div", { class: "wb-error", role: "alert" });
  const tokens = tokensView(link);
  const footer = h("div", { class: "wb-label" });
  const inspector = h(
    "div",
    {},
    heading("Tokens", "The row, asked again. Point at a token for its alternatives"),
    tokens.element,
    footer,
  );
  const details = h("div", { class: "wb-box wb-inspector" }, prompt, error, inspector);

  const drawHead = onChange((/** @type {any[]} */ [html, text, notes]) => {
    scores.innerHTML = html; // Python has escaped it
    conclusion.replaceChildren(
      text,
      ...notes.map((/** @type {string} */ note) => h("div", { class: "wb-note" }, note)),
    );
  });

  const drawChoice = onChange((/** @type {any[]} */ [labels, own, chosen, cell, isByReference]) => {
    /** @type {string[]} */
    const names = labels;
    for (const [at, row] of [...scores.querySelectorAll("[data-variant]")].entries())
      row.setAttribute("aria-selected", String(at === own));
    variant.replaceChildren(...names.map((name, at) => new Option(name, String(at), false, at === own)));
    other.replaceChildren(
      ...(cell ? [new Option("Rows of that cell", "-1", false, true)] : []),
      new Option(isByReference ? "Rows that part earliest" : "Its mistakes", ""),
      ...names.flatMap((name, at) =>
        at === own
          ? []
          : [new Option(`Where it differs from ${name}`, String(at), false, !cell && at === chosen)],
      ),
    );
  });

  const drawMatrix = onChange((/** @type {any[]} */ [data, chosen]) => {
    matrix.hidden = !data;
    if (!data) return;
    /** @type {{ classes: string[], columns: number[], counts: number[][] }} */
    const { classes, columns, counts } = data;
    const most = Math.max(1, ...counts.flat());
    /** @type {(amount: number, cell: number[]) => HTMLElement} */
    const cellOf = (amount, cell) => {
      const made = button(count(amount), () => list({ cell }), cell[0] === cell[1] ? "wb-right" : "");
      made.style.setProperty("--wb-weight", String(amount ? 0.15 + (0.85 * amount) / most : 0));
      made.setAttribute("aria-current", String(String(cell) === String(chosen)));
      made.disabled = !amount;
      return h("td", {}, made);
    };
    matrix.replaceChildren(
      h(
        "tr",
        {},
        h("th", {}, "Gold ↓ answer →"),
        ...columns.map((at) => h("th", { title: classes[at] }, classes[at])),
      ),
      ...counts.map((row, gold) =>
        h(
          "tr",
          {},
          h("th", {}, classes[gold]),
          ...row.map((amount, at) => cellOf(amount, [gold, columns[at]])),
        ),
      ),
    );
  });

  const drawRows = onChange((/** @type {any[]} */ [page, openRow, openVariant]) => {
    const names = link.state?.variants;
    /** @type {(row: any) => HTMLElement} */
    const rowOf = ({ row, input, gold, answers }) => {
      const made = h(
        "tr",
        { tabindex: "0", "aria-selected": String(row === openRow) },
        h("td", { title: input }, input),
        h("td", { title: gold }, gold),
      );
      for (const [at, text, isRight] of answers) {
        const isOpen = String(row === openRow && at === openVariant);
        made.append(
          h(
            "td",
            { class: isRight ? "" : "wb-wrong", title: text, "data-of": at, "aria-current": isOpen },
            text,
          ),
        );
      }
      /** @param {Event} event */
      const open = ({ target }) =>
        link.send({
          do: "open",
          row,
          variant: Number(/** @type {Element} */ (target).getAttribute("data-of") ?? answers[0][0]),
        });
      made.addEventListener("click", open);
      made.addEventListener("keydown", (event) => event.key === "Enter" && open(event));
      return made;
    };
    const titles = [
      "Input",
      "Gold",
      ...(page[0]?.answers ?? []).map((/** @type {number[]} */ [at]) => names[at]),
    ];
    rows.hidden = !page.length;
    rows.replaceChildren(
      h("tr", {}, ...titles.map((title) => h("th", { title }, title))),
      ...page.map(rowOf),
    );
  });

  const drawPrompt = onChange((/** @type {any} */ opened) => {
    const what = opened.isExact ? "The prompt that the model read" : "The messages that were sent";
    prompt.replaceChildren(textPane(`${what}, for ${link.state?.variants[opened.variant]}`, opened.prompt));
    prompt.hidden = !opened.prompt;
    const pane = prompt.querySelector(".wb-text");
    if (pane) pane.scrollTop = pane.scrollHeight; // the row's own text comes last
  });

  return {
    tools: [],
    body: [
      scores,
      conclusion,
      h(
        "div",
        { class: "wb-head" },
        variant,
        other,
        h("span", { class: "wb-tools wb-end" }, range, back, next),
      ),
      h("div", { class: "wb-beside" }, matrix, rows),
      details,
    ],
    draw(state) {
      const { first, numRows, opened } = state;
      drawHead([state.scores, state.conclusion, state.notes]);
      drawChoice([state.variants, state.variant, state.other, state.cell, state.isByReference]);
      drawMatrix([state.matrix, state.cell]);
      drawRows([state.rows, opened?.row, opened?.variant]);
      setText(
        range,
        numRows
          ? `${count(first + 1)} to ${count(first + state.rows.length)} of ${count(numRows)}`
          : "There is no such row",
      );
      [back.disabled, next.disabled] = [!first, first + state.rows.length >= numRows];
      details.hidden = !opened;
      if (!opened) return;
      drawPrompt(opened);
      setText(error, opened.error || state.error);
      inspector.hidden = state.shown === null || Boolean(state.error);
      tokens.draw(state);
      setText(footer, state.footer);
    },
  };
});
