// This is the entry module of the token inspector.

import { fitBox, textBox } from "./composer.js";
import { button, h, onChange, setText } from "./dom.js";
import { definePanel } from "./frame.js";
import { lensView } from "./lens.js";
import { tokensView } from "./tokens.js";

export default definePanel("Inspector", (link) => {
  const actions = { onSubmit: start, onEscape: halt };
  const prompt = textBox("Prompt", actions);
  const score = textBox("Text to score", actions);
  prompt.placeholder = "A prompt";
  score.placeholder = "A text to score, in place of the model's reply (optional)";
  const go = button("Generate", start, "wb-primary");
  const stop = button("Stop", halt);
  const branches = h("div", { class: "wb-branches", role: "group", "aria-label": "Branches" });
  const tokens = tokensView(link);
  const lens = lensView(link);
  const error = h("div", { class: "wb-error", role: "alert" });
  const footer = h("span", { class: "wb-summary" });
  const scale = h("span", { class: "wb-scale" }, "certain", h("i"), "unlikely");

  /** Showing another branch must not overwrite what was typed and has not been sent. */
  let hasDraft = false;
  for (const box of [prompt, score]) {
    box.addEventListener("input", () => {
      hasDraft = Boolean(prompt.value || score.value);
    });
  }

  let isStarting = false;
  async function start() {
    if (isStarting || link.state?.busy || !(prompt.value.trim() || score.value)) return;
    [isStarting, hasDraft] = [true, false];
    await link.send({ do: "start", prompt: prompt.value, score: score.value });
    isStarting = false;
  }
  function halt() {
    if (link.state?.busy) link.send({ do: "stop" });
  }
  const nameButton = () => setText(go, score.value ? "Score" : "Generate");
  score.addEventListener("input", nameButton);

  const drawForm = onChange((/** @type {{ prompt: string, score: string } | null} */ form) => {
    if (form && !hasDraft) [prompt.value, score.value] = [form.prompt, form.score];
    nameButton();
    requestAnimationFrame(() => [prompt, score].filter((box) => box.offsetWidth).map(fitBox));
  });

  return {
    tools: [],
    body: [
      h("div", { class: "wb-form" }, prompt, go, stop, score),
      branches,
      error,
      tokens.element,
      h("div", { class: "wb-foot wb-label" }, footer, scale),
      lens.element,
    ],
    draw(state) {
      drawForm(state.form);
      if (document.activeElement === (state.busy ? go : stop)) prompt.focus();
      [go.hidden, stop.hidden] = [state.busy, !state.busy];
      for (let index = branches.children.length; index < state.branches.length; index++) {
        const chip = button("", () => link.send({ do: "show", branch: index }));
        branches.appendChild(chip).append(h("b", {}, String(index + 1)), " ", h("span"));
      }
      for (const [index, chip] of [...branches.children].entries()) {
        setText(chip.children[1], state.branches[index]);
        chip.setAttribute("aria-pressed", String(index === state.shown));
      }
      branches.hidden = state.branches.length < 2;
      tokens.draw(state);
      lens.draw(state);
      scale.hidden = state.shown === null;
      setText(error, state.error);
      setText(footer, state.footer);
    },
  };
});
