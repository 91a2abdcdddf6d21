// Draw the slider that scales a chat's steering.

import { h, setText } from "./dom.js";

/** @param {import("./link.js").Link} link */
export function strengthView(link) {
  const slider = h("input", {
    type: "range",
    min: "-4",
    max: "4",
    step: "0.1",
    "aria-label": "Steering strength",
  });
  const shown = h("code");
  const element = h("label", { class: "wb-strength wb-label", hidden: "" }, "Steering", slider, shown);
  const showValue = () =>
    setText(shown, `${slider.valueAsNumber.toFixed(1)} × ${link.state?.steering.label}`);
  let isMoving = false;
  slider.addEventListener("input", () => {
    isMoving = true;
    showValue();
  });
  slider.addEventListener("change", async () => {
    await link.send({ do: "steer", strength: slider.valueAsNumber });
    isMoving = false;
  });

  /** @param {import("./link.js").State} state */
  function draw({ steering }) {
    element.hidden = !steering;
    if (!steering || isMoving) return;
    slider.value = steering.strength;
    showValue();
  }
  return { element, draw };
}
