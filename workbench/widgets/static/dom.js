// All panels share these helpers for elements and number formats.

/**
 * Create an element. Children that are strings become text, never markup.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, string>} attributes
 * @param {(Node | string)[]} children
 */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/**
 * @param {string} label
 * @param {() => void} onClick
 */
export function button(label, onClick, classes = "") {
  const element = h("button", { type: "button", class: `wb-button ${classes}` }, label);
  element.addEventListener("click", onClick);
  return element;
}

/**
 * Set a node's text only if it differs, since rewriting it would drop the user's selection.
 * @param {Node} node
 * @param {string} text
 */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** @param {number} value */
export function count(value) {
  return value.toLocaleString("en-US");
}

/** @param {number} share */
export function percent(share) {
  return `${Math.round(100 * share)}%`;
}

/** @param {number} seconds */
export function duration(seconds) {
  return seconds < 0.9995
    ? `${Math.round(1000 * seconds)} ms`
    : `${seconds.toFixed(seconds < 100 ? 1 : 0)} s`;
}

/**
 * @param {string} title
 * @param {(Node | string)[]} note
 */
export function heading(title, ...note) {
  return h("div", { class: "wb-title" }, title, h("span", { class: "wb-label wb-legend" }, ...note));
}

/**
 * Create an entry of a legend.
 * @param {string} tone
 * @param {string} label
 */
export function swatch(tone, label = tone) {
  return h("span", {}, h("i", { class: `wb-${tone}` }), label);
}

/**
 * Wrap `draw`, so that it is called only with a value that differs from the last one.
 * @template Value
 * @param {(value: Value) => void} draw
 * @returns {(value: Value) => void}
 */
export function onChange(draw) {
  let drawn = "";
  return (value) => {
    const spelling = JSON.stringify([value]);
    if (spelling !== drawn) draw(value);
    drawn = spelling;
  };
}

/**
 * Create a button that shows `question` on the first click, and acts on the second.
 * @param {string} label
 * @param {string} question
 * @param {() => void} onClick
 */
export function confirmButton(label, question, onClick) {
  const element = button(label, () => {
    const isSure = element.textContent === question;
    setText(element, isSure ? label : question);
    if (isSure) onClick();
  });
  element.addEventListener("blur", () => setText(element, label));
  return element;
}

/**
 * @param {string} label
 * @param {() => string} read
 */
export function copyButton(label, read) {
  const element = button(label, async () => {
    if (navigator.clipboard) await navigator.clipboard.writeText(read());
    else {
      // A page on plain HTTP has only the old way.
      const box = element.parentElement?.appendChild(h("textarea", {}, read()));
      box?.select();
      document.execCommand("copy");
      box?.remove();
    }
    setText(element, "Copied");
    setTimeout(() => setText(element, label), 1500);
  });
  element.classList.add("wb-local");
  return element;
}

/**
 * Create a labeled box of text, which shows `empty` if there is none.
 * @param {string} label
 * @param {string} text
 */
export function textPane(label, text, empty = "") {
  const pane = h("div", { class: `wb-text${text ? "" : " wb-muted"}`, tabindex: "0" }, text || empty);
  return h("div", {}, h("div", { class: "wb-label" }, label), pane);
}
