// An input for drawing, moving and resizing a box on a picture, by pointer, arrow keys or numeric fields.

import { buildBoxStyle, h, toPercent } from "./dom.js";

const MIN_DRAG_PIXELS = 6; // Anything less is a click.
const KEY_STEP = 0.01; // The fraction of the picture's side that an arrow key moves the box.
const KEY_DEBOUNCE_MS = 700; // The box is committed after this long without a key press.
const CORNERS = [[0, 0], [1, 0], [0, 1], [1, 1]]; // As fractions of the box's width and height.
const MAX_DRAGGABLE_AREA = 0.8; // A fraction of the picture. A drag inside a larger box draws a new one.
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const clamp = (value, min, max) => Math.round(Math.min(Math.max(value, min), max));

export function parseBox(text) {
  const box = String(text).split(",").map(Number);
  return box.length === 4 && box.every(Number.isFinite) ? box : null;
}

/** Render stacked `layers` in a container with the aspect ratio of `size`. */
export function renderStage(size, attributes, ...layers) {
  const element = h("div.stage", attributes, layers);
  element.style.setProperty("--shape", size.width / size.height);
  return element;
}

/** `onCommit(box)` receives each final box, or null for the whole picture. `onMove(box)` runs after each arrow key. */
export function renderBoxInput(source, size, box, onCommit, onMove) {
  let keyTimer;
  const { width, height } = size;
  const mark = h("div.mark", null, CORNERS.map((corner) => h("i", { "data-corner": corner, style: { left: toPercent(corner[0]), top: toPercent(corner[1]) } })));
  const inputs = ["X", "Y", "Width", "Height"].map((name) => h("input", { type: "number", min: 0, name, onchange: onInputChange }));
  const clearButton = h("button", { type: "button", onclick: () => commitBox(null) }, "Clear");
  const label = "The picture. Arrow keys move a box, Shift and arrows resize it, and Enter applies it.";
  const surface = renderStage(size, { tabindex: 0, role: "application", "aria-label": label, onpointerdown: onPointerDown, onkeydown: onKeyDown },
    h("img", { src: source, alt: "", draggable: "false" }), mark);
  surface.classList.add("drawable");

  function showBox(next) {
    box = next;
    mark.hidden = clearButton.disabled = !box;
    if (box) Object.assign(mark.style, buildBoxStyle(box, size));
    inputs.forEach((input, index) => (input.value = Math.round((box ?? [0, 0, width, height])[index])));
  }

  function commitBox(next) {
    clearTimeout(keyTimer);
    showBox(next);
    onCommit(box);
  }

  function clampBox([left, top, boxWidth, boxHeight]) {
    const [x, y] = [clamp(left, 0, width - 1), clamp(top, 0, height - 1)];
    return [x, y, clamp(boxWidth, 1, width - x), clamp(boxHeight, 1, height - y)];
  }

  function onInputChange() {
    commitBox(clampBox(inputs.map((input) => Number(input.value))));
  }

  function onKeyDown(event) {
    if (event.key === "Enter") return commitBox(box);
    if (event.key === "Escape") return commitBox(null);
    if (!(event.key in ARROWS)) return;
    event.preventDefault();
    const [stepX, stepY] = ARROWS[event.key].map((direction, axis) => direction * Math.ceil(KEY_STEP * [width, height][axis]));
    const [x, y, boxWidth, boxHeight] = box ?? [0.4 * width, 0.4 * height, 0.2 * width, 0.2 * height];
    const shifted = [Math.min(x + stepX, width - boxWidth), Math.min(y + stepY, height - boxHeight), boxWidth, boxHeight];
    showBox(clampBox(event.shiftKey ? [x, y, boxWidth + stepX, boxHeight + stepY] : shifted));
    onMove(box);
    clearTimeout(keyTimer);
    keyTimer = setTimeout(() => surface.isConnected && commitBox(box), KEY_DEBOUNCE_MS);
  }

  function onPointerDown(start) {
    if (start.button) return;
    const [frame, initialBox] = [surface.getBoundingClientRect(), box];
    const toPicturePoint = ({ clientX, clientY }) => [
      clamp(((clientX - frame.left) / frame.width) * width, 0, width),
      clamp(((clientY - frame.top) / frame.height) * height, 0, height),
    ];
    // Dragging a corner draws a new box from the opposite corner.
    const corner = start.target.dataset.corner?.split(",").map(Number);
    const anchor = corner ? corner.map((fraction, axis) => initialBox[axis] + (1 - fraction) * initialBox[axis + 2]) : toPicturePoint(start);
    const isTranslation = start.target === mark && initialBox[2] * initialBox[3] < MAX_DRAGGABLE_AREA * width * height;
    const computeDraggedBox = (event) => {
      const [[anchorX, anchorY], [pointerX, pointerY]] = [anchor, toPicturePoint(event)];
      if (isTranslation) {
        const [x, y, boxWidth, boxHeight] = initialBox;
        return clampBox([Math.min(x + pointerX - anchorX, width - boxWidth), Math.min(y + pointerY - anchorY, height - boxHeight), boxWidth, boxHeight]);
      }
      return clampBox([Math.min(anchorX, pointerX), Math.min(anchorY, pointerY), Math.abs(anchorX - pointerX), Math.abs(anchorY - pointerY)]);
    };
    const exceedsDragThreshold = (event) => Math.hypot(event.clientX - start.clientX, event.clientY - start.clientY) >= MIN_DRAG_PIXELS;
    surface.setPointerCapture(start.pointerId);
    surface.onpointermove = (event) => exceedsDragThreshold(event) && showBox(computeDraggedBox(event));
    surface.onpointerup = surface.onpointercancel = (event) => {
      surface.onpointermove = surface.onpointerup = surface.onpointercancel = null;
      if (event.type === "pointerup" && exceedsDragThreshold(event)) commitBox(computeDraggedBox(event));
      else showBox(initialBox);
    };
  }

  showBox(box);
  return [surface, h("div.numbers", null, inputs.map((input) => h("label", null, h("span", null, input.name), input)), clearButton)];
}
