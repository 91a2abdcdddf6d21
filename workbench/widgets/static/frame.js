// Every panel has this frame: a title, a model picker, a status and a notice.

import { h, setText } from "./dom.js";
import { Link } from "./link.js";

/**
 * @typedef {import("./link.js").State} State
 * @typedef {import("./link.js").WidgetModel} WidgetModel
 * @typedef {{ tools: Node[], body: Node[], draw: (state: State) => void }} Content
 */

/**
 * Define an anywidget module that puts the shared frame around one panel's content.
 * @param {string} title
 * @param {(link: Link) => Content} build
 */
export function definePanel(title, build) {
  return () => {
    /** @type {Link} */
    let link;
    return {
      /** @param {{ model: WidgetModel }} context */
      initialize({ model }) {
        link = new Link(model);
      },
      /** @param {{ model: WidgetModel, el: HTMLElement }} context */
      render: ({ model, el }) => mount(el, title, link, build(link), model.get("_static_class")),
    };
  };
}

/**
 * @param {HTMLElement} el
 * @param {string} title
 * @param {Link} link
 * @param {Content} content
 * @param {string} staticClass
 */
function mount(el, title, link, content, staticClass) {
  const picker = h("select", { "aria-label": "Model", class: "wb-picker" });
  picker.addEventListener("change", () => link.send({ do: "pick", model: picker.value }));
  const status = h("span");
  const notice = h("div", { class: "wb-notice", role: "status" });
  const root = h(
    "section",
    {
      class: `wb wb-panel wb-${title.toLowerCase()} tex2jax_ignore mathjax_ignore`,
      "aria-label": title,
      "data-lm-suppress-shortcuts": "true",
    },
    h("style", {}, `.${staticClass}, .jp-OutputArea-child:has(.${staticClass}) { display: none !important }`),
    h(
      "div",
      { class: "wb-head" },
      h("b", {}, title),
      picker,
      status,
      h("span", { class: "wb-end" }),
      ...content.tools,
    ),
    notice,
    ...content.body,
  );
  // The notebook's own shortcuts must not fire while someone types here.
  root.addEventListener("keydown", (event) => event.stopPropagation());

  let listed = "";
  return link.watch(() => {
    const state = /** @type {State} */ (link.state);
    // Until the kernel has answered, the static copy below stands in.
    if (!root.parentNode) el.append(root);
    const listing = JSON.stringify([state.models, state.model]);
    picker.hidden = !state.model;
    if (state.model && listing !== listed) {
      listed = listing;
      picker.replaceChildren(...state.models.map((/** @type {string} */ name) => new Option(name, name)));
      picker.value = state.model;
    }
    setText(status, state.status);
    status.hidden = !state.status;
    status.className = `wb-badge wb-is-${state.status}`;
    setText(notice, link.waiting || state.problem);
    content.draw(state);
  });
}
