// This is the entry module of the chat panel.

import { pendingAttachmentsView } from "./attachments.js";
import { fitBox, textBox } from "./composer.js";
import { button, confirmButton, count, h, onChange, setText } from "./dom.js";
import { fileButtons } from "./files.js";
import { definePanel } from "./frame.js";
import { logView } from "./log.js";
import { settingsView } from "./settings.js";
import { strengthView } from "./strength.js";

export default definePanel("Chat", (link) => {
  const settings = settingsView(link);
  const toggle = button("Settings", () => showSettings(Boolean(settings.element.hidden)), "wb-local");
  /** @param {boolean} isShown */
  function showSettings(isShown) {
    settings.element.hidden = !isShown;
    toggle.setAttribute("aria-expanded", String(isShown));
  }
  showSettings(false);

  const clear = confirmButton("Clear", "Clear it all?", () => link.send({ do: "clear" }));
  const undo = button("Undo", () => link.send({ do: "undo" }));
  const redo = button("Redo", () => link.send({ do: "redo" }));
  const files = fileButtons(link);
  const strength = strengthView(link);

  const log = logView(link, request, () => box.focus());
  const refusal = h("div", { class: "wb-error", role: "alert" });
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
    log.element,
    refusal,
    ...pending.elements,
    h("div", { class: "wb-composer" }, ...pending.tools, box, send, stop),
  );

  /**
   * Send a message or an edit, and return whether Python has taken it.
   * @param {object} command
   */
  async function request(command) {
    const { error = "" } = await link.ask(command);
    setText(refusal, error);
    if (link.state?.refusedSettings.length) showSettings(true);
    return !error;
  }
  const onSettingsChange = onChange(() => setText(refusal, ""));

  async function submit() {
    if (box.readOnly || link.state?.busy) return;
    box.readOnly = true; // the text stays until Python has it
    const isWhole = !(await pending.waitForUploads()) && (box.value.trim() || link.state?.tray.length);
    const isTaken = isWhole && (await request({ do: "send", text: box.value }));
    box.readOnly = link.isGone;
    if (!isTaken) return;
    box.value = "";
    fitBox(box);
    log.showEnd();
  }
  function halt() {
    if (link.state?.busy) link.send({ do: "stop" });
  }

  return {
    tools: [undo, redo, ...files.tools, clear, toggle],
    body: [
      ...files.elements,
      settings.element,
      strength.element,
      zone,
      h("div", { class: "wb-status wb-label" }, hint, h("span", { class: "wb-end" }), used, meter),
    ],
    draw(state) {
      settings.draw(state);
      strength.draw(state);
      files.draw(state);
      pending.draw(state);
      log.draw(state);
      onSettingsChange(state.refusedSettings);
      for (const [control, label, action] of [
        [undo, "Undo", state.undo],
        [redo, "Redo", state.redo],
      ]) {
        control.hidden = !action;
        control.title = `${label} the ${action}`;
      }
      if (document.activeElement === (state.busy ? send : stop)) box.focus();
      [send.hidden, stop.hidden] = [state.busy, !state.busy];
      clear.disabled = !state.exchanges.length;
      const { size, used: numUsed } = state.context; // not every server reports them
      meter.hidden = !size || numUsed === null;
      if (size) Object.assign(meter, { max: size, high: 0.9 * size, optimum: 0, value: numUsed ?? 0 });
      setText(used, numUsed === null ? "" : `${count(numUsed)}${size ? ` of ${count(size)}` : ""} tokens`);
    },
  };
});
