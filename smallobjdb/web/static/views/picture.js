// One picture: the objects in it, its prior, where it is from, and the frames around it.

import { buildObjectUrl, buildPictureUrl, buildSearchUrl, updateUrlValues } from "../navigation.js";
import { buildApiUrl, buildImageUrl, get, server } from "../api.js";
import { addInstance, moveInstance } from "../box-editor.js";
import { parseBox, renderStage } from "../box-input.js";
import { isClip, renderChips, renderPictureCard, renderThumbnail } from "../cards.js";
import { renderFacts, renderHeading, renderSection, renderSwitcher } from "../controls.js";
import { buildBoxStyle, h } from "../dom.js";
import { createRegion, renderActionButton } from "../states.js";
import { formatDateTime, formatDuration, formatPosition, getFileName, getTitle, joinWithDots } from "../format.js";

const IMAGE_SIDE = 1280;
const MIN_GAP_SECONDS = 5; // Recorders lose a second or two between one file and the next, which is no gap.
const MIN_REMAINDER_SECONDS = 0.01; // Anything less is the rounding of times.
const LAYERS = [["", "Objects"], ["prior", "Prior"], ["plain", "Plain"]];

export async function renderPictureView(values, id) {
  const picture = await get(`pictures/${id}`);
  const inspector = createRegion(() => renderInspector(picture, values, id));
  // After a change, the box in the address may no longer be an instance's.
  addEventListener("storechange", () => delete values.box, { once: true, capture: true });
  const neighbours = createRegion(() => renderFilmstrip(picture, values));
  neighbours.addEventListener("rendered", () => {
    const [strip, current] = [neighbours.firstChild, neighbours.querySelector("[aria-current]")];
    if (current) strip.scrollLeft = current.offsetLeft - (strip.clientWidth - current.offsetWidth) / 2;
  });
  return [
    renderHeading(joinWithDots(picture.channel, formatDateTime(picture.time)) || getFileName(picture.path), `Picture ${id}`,
      h("a.button", { href: buildSearchUrl({ picture: id, mode: "scene" }) }, "Find the same scene"),
      h("a.button.primary", { href: buildSearchUrl({ picture: id, box: parseBox(values.box) }) }, "Search in it")),
    inspector,
    renderSection(picture.recording == null ? "Photos beside it" : "Frames around it", neighbours),
  ];
}

async function renderInspector(picture, values, id) {
  const { rows } = await get(`pictures/${id}/objects`);
  const objects = await Promise.all(rows.map((row) => get(`objects/${row.object}`)));
  const box = parseBox(values.box);
  const outlines = rows.map((row, index) =>
    h("a.outline", { href: buildObjectUrl(row), tabindex: -1, style: buildBoxStyle(row.box, picture) }, h("span", null, getTitle(objects[index]))));
  const heat = h("img.heat", { alt: "The prior, as a heat map" });
  const viewer = renderStage(picture, null,
    h("img", { src: buildImageUrl(picture, IMAGE_SIDE), alt: getFileName(picture.path) }),
    heat,
    box && h("div.outline.asked", { style: buildBoxStyle(box, picture) }),
    outlines.toSorted((a, b) => parseFloat(b.style.width) - parseFloat(a.style.width)));
  const note = h("p.soft.small");

  function showLayer(layer = "") {
    viewer.dataset.layer = layer;
    note.textContent = layer === "prior" ? "Bright where features recur in other pictures. Mining probes there first." : "";
    if (layer === "prior") heat.src = buildApiUrl(`pictures/${id}/heat`, { side: IMAGE_SIDE });
  }

  function chooseLayer(layer) {
    updateUrlValues(values, { layer });
    showLayer(layer);
  }

  const isEditable = server.writable && !server.scenes_only;
  const renderInstance = (row, index) => h("div.instance", null,
    renderEntry(row, objects[index], outlines[index]),
    isEditable && !isClip(objects[index]) && h("button.link.move", { onclick: () => moveInstance(row), title: "Move the box" }, "Move"));
  showLayer(values.layer);
  return h("div.inspector", null,
    h("div.viewer", null, h("div.easel", null, viewer), h("div.actions", null, !server.scenes_only && renderSwitcher("What to show", LAYERS, values.layer ?? "", chooseLayer), note)),
    h("aside", null,
      h("div.panel", null,
        h("h2", null, "Objects in it"),
        rows.length ? h("div.list", null, rows.map(renderInstance)) : h("p.soft.small", null, "No known object shows here."),
        isEditable && renderActionButton("button.add-instance", "Add an instance…", () => addInstance(picture))),
      h("div.panel", null, h("h2", null, "Source"), renderSource(picture), renderFacts("facts", picture.meta))));
}

function renderEntry(row, object, outline) {
  const [highlight, unhighlight] = [true, false].map((isHighlighted) => () => outline.classList.toggle("lit", isHighlighted));
  return h("a", { href: buildObjectUrl(row), onpointerenter: highlight, onfocus: highlight, onpointerleave: unhighlight, onblur: unhighlight },
    renderThumbnail(row),
    h("span.cut", null, getTitle(object)),
    renderChips(object));
}

function renderSource(picture) {
  return renderFacts("facts", {
    File: picture.path,
    Page: picture.page,
    Recording: picture.recording,
    Position: picture.start != null && `${formatPosition(picture.start)}, for ${formatDuration(picture.end - picture.start)}`,
    Time: picture.time,
    Size: `${picture.width} × ${picture.height}`,
  });
}

/** `end` is set if the picture starts an appearance. The rest of that is skipped, to show what came after it. */
async function renderFilmstrip(picture, { layer, end }) {
  const remainingSeconds = picture.end != null && end ? end - picture.end : 0;
  const hasRemainder = remainingSeconds > MIN_REMAINDER_SECONDS;
  const { rows } = await get(`pictures/${picture.picture}/around`, { count: 3, end: hasRemainder && end });
  const isCurrent = (row) => row.picture === picture.picture;
  const extendSpan = (row) => (isCurrent(row) && hasRemainder ? { ...row, end: Number(end) } : row);
  return h("div.strip", null, rows.map((row, index) => [
    index > 0 && renderBreak(extendSpan(rows[index - 1]), row),
    renderPictureCard(row, buildPictureUrl(row, { layer }), isCurrent(row)),
    isCurrent(row) && hasRemainder && h("div.break.small", null, `On screen for ${formatDuration(end - picture.start)}`),
  ]));
}

/** Marks a gap between two neighbouring frames, or the start of another recording. */
function renderBreak(earlier, later) {
  if (later.start == null) return null;
  const isSame = earlier.recording === later.recording && (later.kind !== "video" || earlier.path === later.path);
  const startInterval = earlier.time && later.time ? (Date.parse(later.time) - Date.parse(earlier.time)) / 1000 : later.start - earlier.start;
  const gap = startInterval - (earlier.end - earlier.start);
  const labels = [gap > MIN_GAP_SECONDS && `Gap of ${formatDuration(gap)}`, !isSame && "Next recording"].filter(Boolean);
  return labels.length > 0 && h("div.break.small", null, labels.map((label) => h("p", null, label)));
}
