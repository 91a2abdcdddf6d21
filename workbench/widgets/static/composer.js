// The chat and the inspector share this text box.

import { h } from "./dom.js";

/**
 * Create a text box that grows with its text. Enter submits, and Shift+Enter starts a new line.
 * @param {string} label
 * @param {{ onSubmit: () => void, onEscape: () => void }} actions
 */
export function textBox(label, { onSubmit, onEscape }) {
  const box = h("textarea", { rows: "1", "aria-label": label, class: "wb-input" });
  box.addEventListener("keydown", (event) => {
    // These keys also end an input method's word. Safari signals that only by the key code.
    if (event.isComposing || event.keyCode === 229) return;
    if (event.key === "Enter" && !event.shiftKey) {
      event.preventDefault();
      onSubmit();
    } else if (event.key === "Escape") {
      onEscape();
    }
  });
  box.addEventListener("input", () => fitBox(box));
  return box;
}

/** @param {HTMLTextAreaElement} box */
export function fitBox(box) {
  box.style.height = "";
  if (box.value) box.style.height = `${box.scrollHeight + 2}px`;
}
