// Draw the inspector's tokens and their alternatives.

import { h, onChange } from "./dom.js";

/**
 * @typedef {{
 *   text: string, label: string, p: number | null, others: [string, number | null, boolean][], control: boolean,
 * }} TokenView
 */

/** @param {number | null} p */
export function formatProbability(p) {
  if (p === null) return "not scored";
  if (p < 0.0001) return "<0.01%";
  return `${(100 * p).toFixed(p < 0.01 ? 2 : 1)}%`;
}

/**
 * Build the view of a branch's tokens, with a card of alternatives at the one that is pointed at.
 * @param {import("./link.js").Link} link
 */
export function tokensView(link) {
  const text = h("div", {
    class: "wb-tokens",
    role: "listbox",
    tabindex: "0",
    "aria-orientation": "horizontal",
  });
  text.setAttribute("aria-label", "Tokens. Left and right move, and Enter opens the alternatives");
  const card = h("div", { class: "wb-others", role: "group", "aria-label": "Alternatives", hidden: "" });
  const element = h("div", { class: "wb-stage" }, text, card);
  const prefix = `wb-${Math.random().toString(36).slice(2)}`;
  /** @type {TokenView[]} */
  let tokens = [];
  /** @type {number | null} */
  let at = null;

  /**
   * @param {string} label
   * @param {number | null} p
   */
  const row = (label, p) => [
    h("code", {}, label),
    h("span", { class: "wb-probability" }, h("i", { style: `width:${100 * (p ?? 0)}%` })),
    h("span", { class: "wb-label" }, formatProbability(p)),
  ];

  /** @param {number | null} position */
  function open(position) {
    if (at !== null) text.children[at]?.setAttribute("aria-selected", "false");
    at = position;
    card.hidden = position === null;
    text.setAttribute("aria-activedescendant", position === null ? "" : `${prefix}-${position}`);
    if (position === null) return;
    const token = tokens[position];
    const span = text.children[position];
    span.setAttribute("aria-selected", "true");
    card.replaceChildren(
      h(
        "div",
        { class: "wb-label" },
        `Token ${position + 1}${token.others.length ? ": click another to branch off" : ""}`,
      ),
    );
    for (const [rank, [label, p, isChosen]] of token.others.entries()) {
      const choice = h("button", { type: "button", "aria-current": String(isChosen) }, ...row(label, p));
      choice.addEventListener("click", () => {
        text.focus({ preventScroll: true });
        open(null);
        link.send({ do: "branch", from: link.state?.shown, position, rank });
      });
      card.append(choice);
    }
    if (!token.others.some(([, , isChosen]) => isChosen)) {
      card.append(h("div", { "aria-current": "true" }, ...row(token.label, token.p)));
    }
    const box = element.getBoundingClientRect();
    const [rect] = [...span.getClientRects()].sort((a, b) => b.width - a.width); // its space may hang on the line above
    card.style.left = `${Math.max(0, Math.min(rect.left - box.left - 12, box.width - card.offsetWidth))}px`;
    card.style.top = `${rect.bottom - box.top}px`;
    // A notebook clips what overflows an output.
    element.style.minHeight = `${Math.max(element.offsetHeight, card.offsetTop + card.offsetHeight)}px`;
  }

  text.addEventListener("pointerover", ({ target }) => {
    if (target !== text) open([...text.children].indexOf(/** @type {Element} */ (target)));
  });
  element.addEventListener("pointerleave", () => card.contains(document.activeElement) || open(null));
  element.addEventListener("focusout", ({ relatedTarget }) => {
    if (!element.contains(/** @type {Node} */ (relatedTarget)) && !card.matches(":hover")) open(null);
  });
  text.addEventListener("keydown", (event) => {
    const next = { ArrowRight: (at ?? -1) + 1, ArrowLeft: (at ?? 1) - 1, Home: 0, End: tokens.length - 1 }[
      event.key
    ];
    if (next !== undefined && tokens[next]) open(next);
    else if (event.key === "Escape") open(null);
    else if (["Enter", "ArrowDown"].includes(event.key) && at !== null) card.querySelector("button")?.focus();
    else return;
    event.preventDefault();
  });
  card.addEventListener("keydown", (event) => {
    const choices = [...card.querySelectorAll("button")];
    const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    const next = move && choices[choices.indexOf(/** @type {HTMLButtonElement} */ (event.target)) + move];
    if (move || event.key === "Escape") {
      event.preventDefault();
      (next || (move === 1 ? null : text))?.focus();
    }
  });

  const reset = onChange(() => {
    open(null);
    text.replaceChildren();
  });

  /**
   * Append the new tokens. A branch's earlier tokens never change.
   * @param {import("./link.js").State} state
   */
  function draw(state) {
    reset(state.shown);
    tokens = Array.from({ length: state.numPages }, (_, page) => state[`page:${page}`]).flat();
    for (let position = text.children.length; position < tokens.length; position++) {
      const { text: written, label, p, control } = tokens[position];
      const span = h("span", {
        role: "option",
        id: `${prefix}-${position}`,
        "aria-label": `${label}, ${formatProbability(p)}`,
      });
      span.append(written.replaceAll("\n", "↵\n"));
      span.style.setProperty("--wb-surprise", String(1 - (p ?? 1)));
      span.classList.toggle("wb-control", control || !written.trim());
      span.classList.toggle("wb-fork", state.forks.includes(position));
      text.append(span);
    }
    element.hidden = state.shown === null;
  }
  return { element, draw };
}
