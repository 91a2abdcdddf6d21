// This is the entry module of the chat panel.

import { pendingAttachmentsView } from "./attachments.js";
import { fitBox, textBox } from "./composer.js";
import { button, confirmButton, count, h, setText } from "./dom.js";
import { exchangeView } from "./exchange.js";
import { fileButtons } from "./files.js";
import { definePanel } from "./frame.js";
import { settingsView } from "./settings.js";

export default definePanel("Chat", (link) => {
  const settings = settingsView(link);
  const toggle = button("Settings", () => {
    settings.element.hidden = !settings.element.hidden;
    toggle.setAttribute("aria-expanded", String(!settings.element.hidden));
  });
  toggle.setAttribute("aria-expanded", "false");

  const clear = confirmButton("Clear", "Clear it all?", () => link.send({ do: "clear" }));
  const files = fileButtons(link);

  const log = h("div", { class: "wb-log", role: "log", tabindex: "0", "aria-label": "Conversation" });
  const box = textBox("Message", { onSubmit: submit, onEscape: halt });
  box.placeholder = "Message the model";
  const send = button("Send", submit, "wb-primary");
  const stop = button("Stop", halt);
  const meter = h("meter", { min: "0", "aria-label": "Context used" });
  const used = h("span");
  const hint = h("span", { class: "wb-hint" }, "Enter sends, Shift+Enter starts a new line");
  const zone = h("div", { class: "wb-zone" });
  const pending = pendingAttachmentsView(link, zone);
  zone.append(
    log,
    ...pending.elements,
    h("div", { class: "wb-composer" }, ...pending.tools, box, send, stop),
  );

  async function submit() {
    if (box.readOnly || link.state?.busy) return;
    box.readOnly = true; // the text stays until Python has it
    const isWhole = !(await pending.waitForUploads()) && (box.value.trim() || link.state?.tray.length);
    if (isWhole) await link.send({ do: "send", text: box.value });
    box.readOnly = false;
    if (!isWhole) return;
    box.value = "";
    fitBox(box);
    log.scrollTop = log.scrollHeight;
  }
  function halt() {
    if (link.state?.busy) link.send({ do: "stop" });
  }

  /** @type {Map<string, ReturnType<typeof exchangeView>>} */
  const views = new Map();
  /** @param {import("./link.js").State} state */
  function drawLog(state) {
    const followsEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    for (const [id, view] of views) {
      if (state.exchanges.includes(id)) continue;
      if (view.element.contains(document.activeElement)) box.focus();
      view.element.remove();
      views.delete(id);
    }
    for (const id of state.exchanges) {
      const view =
        views.get(id) ??
        exchangeView((text, without) => link.send({ do: "resend", exchange: id, text, without }));
      if (!views.has(id)) log.append(view.element);
      views.set(id, view);
      view.draw(state[`exchange:${id}`], id === state.exchanges.at(-1));
    }
    if (followsEnd) log.scrollTop = log.scrollHeight;
  }

  return {
    tools: [...files.elements, clear, toggle],
    body: [
      files.problem,
      settings.element,
      zone,
      h("div", { class: "wb-status wb-label" }, hint, h("span", { class: "wb-end" }), used, meter),
    ],
    draw(state) {
      settings.draw(state);
      files.draw(state);
      pending.draw(state);
      drawLog(state);
      if (document.activeElement === (state.busy ? send : stop)) box.focus();
      [send.hidden, stop.hidden] = [state.busy, !state.busy];
      clear.disabled = !state.exchanges.length;
      const { size } = state.context; // not every server reports it
      meter.hidden = !size;
      if (size) Object.assign(meter, { max: size, high: 0.9 * size, optimum: 0, value: state.context.used });
      setText(used, `${count(state.context.used)}${size ? ` of ${count(size)}` : ""} tokens`);
    },
  };
});
