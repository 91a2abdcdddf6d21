/**
 * An element. Children that are strings become text, never markup.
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
 * Rewriting unchanged text would drop the reader's selection.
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
