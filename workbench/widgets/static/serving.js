// This is the entry module of the endpoint's panel.

import { callList } from "./calls.js";
import { button, copyButton, count, h, setText } from "./dom.js";
import { definePanel } from "./frame.js";

export default definePanel("Endpoint", (link) => {
  const url = h("code", { class: "wb-url" });
  const copyKey = copyButton("Copy key", () => link.state?.key);
  /** @type {Record<string, HTMLElement>} */
  const facts = {};
  const row = h("div", { class: "wb-facts" });
  for (const label of ["Models", "Requests", "Key", "Log"]) {
    facts[label] = h("div", { "data-fact": label });
    row.append(h("div", {}, h("div", { class: "wb-label" }, label), facts[label]));
  }
  const calls = callList(link);
  const note = h("div", { class: "wb-note" });
  const snippet = h("div", { class: "wb-snippet" });
  let shown = "openai";
  const tabs = ["openai", "curl"].map((name) =>
    button(
      name,
      () => {
        shown = name;
        if (link.state) draw(link.state);
      },
      "wb-quiet wb-local",
    ),
  );
  const copySnippet = copyButton("Copy", () => snippet.textContent ?? "");
  copySnippet.classList.add("wb-quiet", "wb-end");
  const example = h("div", {}, h("div", { class: "wb-tabs" }, ...tabs, copySnippet), snippet);

  /** @param {import("./link.js").State} state */
  function draw(state) {
    const { open, answered, refused } = state.requests;
    setText(url, state.url);
    setText(facts.Models, link.isGone ? "none" : state.served);
    setText(
      facts.Requests,
      `${count(link.isGone ? 0 : open)} open, ${count(answered)} answered, ${count(refused)} failed`,
    );
    setText(facts.Key, state.keyPlace);
    setText(facts.Log, state.log);
    /** @type {HTMLElement} */ (facts.Log.parentElement).hidden = !state.log;
    calls.draw(state);
    setText(note, state.notes.join(" "));
    setText(snippet, state.snippets[shown]);
    note.hidden = !state.notes.length || link.isGone;
    copyKey.hidden = !state.key || link.isGone;
    example.hidden = state.status !== "serving";
    for (const tab of tabs) tab.setAttribute("aria-pressed", String(tab.textContent === shown));
  }
  return {
    tools: [copyButton("Copy URL", () => link.state?.url), copyKey],
    body: [url, row, note, ...calls.elements, example],
    draw,
  };
});
