// Dialogs that move an instance's box, or draw the box of a new instance.

import { buildImageUrl, get, post } from "./api.js";
import { renderBoxInput } from "./box-input.js";
import { isClip } from "./cards.js";
import { announceChange } from "./curation.js";
import { showFormDialog } from "./dialogs.js";
import { h, setChildren } from "./dom.js";
import { getTitle } from "./format.js";

const IMAGE_SIDE = 1280;
const MAX_SUGGESTIONS = 50;

/** `picture` has the picture's id and size. `save(box)` sends the change. */
function showBoxDialog(labels, picture, initialBox, fields, save) {
  let box = initialBox;
  const setBox = (newBox) => (box = newBox);
  const editor = renderBoxInput(buildImageUrl({ picture: picture.picture }, IMAGE_SIDE), picture, box, setBox, setBox);
  showFormDialog(labels, h("div.box-editor", null, fields, editor), async () => {
    if (!box) throw new Error("Draw a box first.");
    await save(box);
  });
}

async function sendConfirmation(request, message) {
  await post("confirm", request);
  announceChange(message, () => post("confirm", { ...request, undo: true }));
}

export function moveInstance(row) {
  const allInstances = h("input", { type: "checkbox", name: "all_instances" });
  const fields = row.origin !== "candidate" && h("label.small", null, allInstances, " Redraw the box in all instances, not only in this picture");
  const labels = { title: "Move the box", about: "Drag the box or a corner, or draw a new one. Saving confirms the instance.", verb: "Save" };
  showBoxDialog(labels, row, row.box, fields, async (box) => {
    if (String(box) === String(row.box)) return;
    await sendConfirmation({ object: row.object, picture: row.picture, box, from_box: row.origin === "candidate" ? null : row.box, all_instances: allInstances.checked }, allInstances.checked ? "Redrew every box." : "Moved the box.");
  });
}

export async function addInstance(picture) {
  const select = h("select", { name: "object", required: true, "aria-label": "Object" });
  const search = h("input", { type: "text", name: "find", placeholder: "Find by name", "aria-label": "Find by name", autocomplete: "off", oninput: loadOptions });

  async function loadOptions() {
    const name = search.value;
    const { rows } = await get("objects", { name, limit: MAX_SUGGESTIONS });
    if (name === search.value) setChildren(select, rows.filter((object) => !isClip(object)).map((object) => h("option", { value: object.object }, getTitle(object))));
  }

  await loadOptions();
  const labels = { title: "Add an instance", about: "Choose the object, and drag a box round it.", verb: "Add" };
  showBoxDialog(labels, picture, null, h("div.object-picker", null, search, h("label.field", null, h("span", null, "Object"), select)), (box) =>
    sendConfirmation({ object: Number(select.value), picture: picture.picture, box, each_picture: true }, `Confirmed ${select.selectedOptions[0].text} at that box.`));
}
