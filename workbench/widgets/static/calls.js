// The endpoint's panel lists the latest calls, shows the selected one, and replays it.

import { button, copyButton, duration, h, heading, onChange, textPane } from "./dom.js";

/** @param {import("./link.js").Link} link */
export function callList(link) {
  const rows = h("div", { class: "wb-calls" });
  const none = h("div", { class: "wb-muted" }, "No client has called yet.");
  const list = h("div", {}, heading("Latest calls", "Click one to see it, and to send it again"), none, rows);

  const title = h("code", { class: "wb-muted" });
  const models = h("select", { class: "wb-picker", "aria-label": "Replay on" });
  const replay = button("Replay", () => link.send({ do: "replay", id: selectedId(), model: models.value }));
  const copy = copyButton("Copy id", selectedId);
  copy.classList.add("wb-quiet");
  const tools = h("span", { class: "wb-tools wb-end" }, models, replay);
  const request = h("div", { class: "wb-columns" });
  const answers = h("div", { class: "wb-columns" });
  const details = h(
    "div",
    { class: "wb-box" },
    h("div", { class: "wb-head" }, title, copy, tools),
    request,
    answers,
  );

  function selectedId() {
    return link.state?.selected?.id ?? "";
  }

  /** @type {Map<string, HTMLElement>} */
  let drawn = new Map();

  /** @param {any} call */
  function rowOf(call) {
    const row = h(
      "button",
      { type: "button", class: `wb-call${call.error ? " wb-failed" : ""}` },
      h("span", { class: "wb-muted" }, new Date(1000 * call.time).toLocaleTimeString("en-GB")),
      h("span", { class: `wb-badge wb-is-${call.error ? "failed" : "done"}` }, String(call.status)),
      h("code", {}, call.route),
      h("span", { title: call.error }, call.error || call.model || ""),
      h("span", { class: "wb-muted" }, duration(call.latency_s)),
    );
    row.addEventListener("click", () =>
      link.send({ do: "select", id: call.id === selectedId() ? null : call.id }),
    );
    return row;
  }

  // Rows are kept, so that a click or the focus is not lost when a new call comes.
  const drawRows = onChange((/** @type {any[]} */ calls) => {
    const kept = new Map(calls.map((call) => [call.id, drawn.get(call.id) ?? rowOf(call)]));
    for (const [id, row] of drawn) if (!kept.has(id)) row.remove();
    rows.prepend(...[...kept].filter(([id]) => !drawn.has(id)).map(([, row]) => row));
    drawn = kept;
    none.hidden = calls.length > 0;
    rows.hidden = !calls.length;
  });

  const drawModels = onChange((/** @type {[string[], string?, string?]} */ [names, own]) => {
    models.replaceChildren(...names.map((name) => new Option(name, name, false, name === own)));
  });

  const drawRequest = onChange((/** @type {any} */ call) => {
    title.textContent = call.id;
    tools.hidden = !call.canReplay;
    request.replaceChildren(textPane("Body", call.body, "Not recorded."));
    if (call.prompt) request.append(textPane("The prompt that the model read", call.prompt));
  });

  const drawAnswers = onChange((/** @type {any[]} */ [call, again]) => {
    /** @type {(label: string, outcome: any, empty: string) => HTMLElement} */
    const pane = (label, { answer, error }, empty) => {
      const element = textPane(label, answer, empty);
      if (error && !answer) element.lastElementChild?.remove();
      if (error) element.append(h("div", { class: "wb-error" }, error));
      return element;
    };
    answers.replaceChildren(
      pane(call.error ? "Error" : "Answer", call, call.body ? "Empty." : "Not recorded."),
    );
    if (again)
      answers.append(pane(`Replayed on ${again.model}`, again, again.isRunning ? "Waiting…" : "Empty."));
    replay.disabled = Boolean(again?.isRunning);
  });

  return {
    elements: [list, details],
    /** @param {import("./link.js").State} state */
    draw({ calls = [], selected, replayed, names }) {
      drawRows(calls);
      for (const [id, row] of drawn) row.setAttribute("aria-pressed", String(id === selected?.id));
      details.hidden = !selected;
      if (!selected) return;
      drawModels([names, selected.model, selected.id]);
      drawRequest(selected);
      drawAnswers([selected, replayed]);
    },
  };
}
