// These are the chat panel's Save and Load buttons.

import { button, h, setText } from "./dom.js";

const MAX_FILE_BYTES = 4_000_000; // a Jupyter server drops the connection at a message of 10 MiB

/**
 * Build buttons that save the conversation to the browser's machine, or load one from there.
 * @param {import("./link.js").Link} link
 */
export function fileButtons(link) {
  const problem = h("div", { class: "wb-error", role: "alert" });
  const save = button("Save", async () => {
    await link.send({ do: "download" });
    if (!link.state?.download) return;
    const url = URL.createObjectURL(new Blob([link.state.download], { type: "application/json" }));
    h("a", { href: url, download: "conversation.json" }).click();
    setTimeout(() => URL.revokeObjectURL(url), 1000);
  });

  const picker = h("input", { type: "file", accept: ".json,application/json", hidden: "" });
  picker.addEventListener("change", async () => {
    const [file] = picker.files ?? [];
    if (!file) return;
    const isLarge = file.size > MAX_FILE_BYTES;
    setText(problem, isLarge ? `${file.name} is too large to upload here. Use: %llm chat --load FILE` : "");
    if (!isLarge) link.send({ do: "load", name: file.name, text: await file.text() });
    picker.value = "";
  });
  // Only into an empty panel, so that no conversation is lost.
  const load = button("Load", () => picker.click());

  /** @param {import("./link.js").State} state */
  function draw(state) {
    save.hidden = !state.exchanges.length;
    load.hidden = !save.hidden;
    if (load.hidden) setText(problem, "");
  }
  return { elements: [picker, load, save], problem, draw };
}
