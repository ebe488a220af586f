// Object changes and their undo actions. `onSuccess` runs after the change and before the lists are refreshed.

import { buildObjectUrl, getUrlValues, isFiltered, navigate } from "./navigation.js";
import { get, post } from "./api.js";
import { formatCount, renderThumbnail } from "./cards.js";
import { showFormDialog, showNameDialog } from "./dialogs.js";
import { h } from "./dom.js";
import { showToast } from "./states.js";
import { formatNumber, formatQuantity, getTitle } from "./format.js";

const getIds = (objects) => objects.map((item) => item.object);
const describeObjects = (objects) => (objects.length === 1 ? getTitle(objects[0]) : formatQuantity(objects.length, "object"));

export function announceChange(message, undo, onSuccess) {
  const refresh = () => dispatchEvent(new Event("storechange"));
  onSuccess?.();
  showToast(message, undo && (() => undo().then(refresh)));
  refresh();
}

export function renameObject({ object, name, suggested_name: suggestion }) {
  const sendChange = (text) => post("name", { object, text, undo: !text, exact: true });
  const about = "It keeps the name through later mining. Leave it empty for none.";
  showNameDialog({ title: `Name object ${object}`, about, value: name ?? suggestion, verb: "Save" }, async (text) => {
    await sendChange(text);
    announceChange(text ? `Named “${text}”.` : "The name is removed.", () => sendChange(name));
  });
}

export async function setHidden(objects, hidden, onSuccess) {
  const changing = objects.filter((item) => item.hidden !== hidden);
  const sendChange = (undo) => post("hide", { objects: getIds(changing), undo, exact: true });
  await sendChange(!hidden);
  announceChange(`${hidden ? "Hid" : "Restored"} ${describeObjects(changing)}.`, () => sendChange(hidden), onSuccess);
}

/** Preview the merge in a dialog that selects the parent object. */
export async function mergeObjects(objects, onSuccess) {
  const preview = await get(`merge?${new URLSearchParams(getIds(objects).map((id) => ["objects", id]))}`);
  const named = preview.parts.filter((item) => item.name != null);
  let [parent] = named.length ? named : preview.parts;
  const renderPart = (part) => h("label.part", null,
    h("input", { type: "radio", name: "whole", checked: part === parent, disabled: named.length > 0 && part.name == null, onchange: () => (parent = part) }),
    renderThumbnail(part),
    h("span", null, h("strong", null, getTitle(part)), h("br"), h("span.soft.small", null, formatQuantity(part.instances, "instance"))));
  const labels = { title: `Merge ${describeObjects(preview.parts)}`, about: "Choose the one whose name stays. They can be separated again.", verb: "Merge" };
  showFormDialog(labels, [h("div.parts", null, preview.parts.map(renderPart)), h("p.small", null, describeOverlap(preview.parts, preview.merged))], async () => {
    const parts = preview.parts.filter((item) => item !== parent);
    await post("merge", { objects: getIds([parent, ...parts]), exact: true });
    announceChange(`Merged ${describeObjects(parts)} into ${getTitle(parent)}.`, () => post("merge", { objects: getIds(parts), undo: true }), onSuccess);
  });
}

export function describeOverlap(parts, parent) {
  const shared = parts.reduce((sum, part) => sum + part.instances, 0) - parent.instances;
  const explanation = shared > 0 ? ` That is ${formatNumber(shared)} fewer than the sum, as a place that two parts share counts once.` : "";
  const scope = isFiltered(getUrlValues()) ? " These counts cover the whole archive, and ignore the filter." : "";
  return `Together: ${formatQuantity(parent.instances, "instance")}${parent.seconds ? `, in ${formatCount(parent)}` : ""}.${explanation}${scope}`;
}

export async function separatePart(parent, part) {
  await post("merge", { objects: [part.object], undo: true, alone: true });
  announceChange(`${getTitle(part)} is on its own again.`, () => post("merge", { objects: [parent.object, part.object], exact: true }));
}

export async function unwatchObject(object) {
  await post("unwatch", { object: object.object, exact: true });
  announceChange(`“${getTitle(object)}” is no longer watched.`);
}

/** `subject` is a picture with a box, or an upload. */
export function watchSubject(subject, name) {
  const about = "It becomes an object, which is found in all that the store holds and in every later ingest. Under a name that is watched already, it adds a design.";
  showNameDialog({ title: "Name the thing to watch", about, value: name, verb: "Watch", required: true }, async (text, dialog) => {
    const watched = await post("watch", { name: text, ...subject });
    showToast(`Watching “${text}”${watched.designs > 1 ? `, with ${watched.designs} designs` : ""}.`);
    if (dialog.open) navigate(buildObjectUrl(watched));
  });
}

/** Confirm or reject a row. Resolves to a status message and the `post` arguments that undo the decision. */
export async function sendDecision(verb, { object, picture, box }, eachPicture = false) {
  const request = { object, picture, box, each_picture: eachPicture };
  const before = await get(`objects/${object}`);
  const after = await post(verb, request);
  const otherCount = Math.abs(after.appearances - before.appearances) - 1;
  const suffix = otherCount > 0 && !eachPicture ? (verb === "reject" ? `, with ${formatNumber(otherCount)} more like it` : `, and ${formatNumber(otherCount)} more are found`) : "";
  return { message: `${verb === "reject" ? "Rejected" : "Confirmed"}${suffix}.`, undoRequest: [verb, { ...request, undo: true }] };
}

export async function applyDecision(verb, row, eachPicture) {
  const { message, undoRequest } = await sendDecision(verb, row, eachPicture);
  announceChange(message, () => post(...undoRequest));
}

export async function undoDecision({ object, picture, box, origin }) {
  await post(origin === "confirmed" ? "confirm" : "reject", { object, picture, box, undo: true });
  announceChange("The decision is taken back.");
}

export async function splitInstances(rows, onSuccess) {
  const [{ object, box }] = rows;
  const pictures = [...new Set(rows.map((row) => row.picture))];
  const { rows: [created] } = await post("split", { object, pictures, box: rows.length === 1 ? box : null });
  const message = [`${formatQuantity(created.instances, "instance")} became `, h("a", { href: buildObjectUrl(created) }, getTitle(created)), "."];
  announceChange(message, () => post("split", { object: created.object, undo: true }), onSuccess);
}
