// Plays an appearance from the frames that the store keeps, so it works after the recordings have been deleted.

import { buildPictureUrl } from "./navigation.js";
import { buildApiUrl, get } from "./api.js";
import { renderStage } from "./box-input.js";
import { showModal } from "./dialogs.js";
import { buildBoxStyle, h, setChildren } from "./dom.js";
import { createRegion } from "./states.js";
import { formatDuration, formatQuantity, formatSource, formatStart, joinWithDots } from "./format.js";

const MAX_FRAMES = 1000;
const MAX_HOLD_SECONDS = 2; // One stored frame can cover a minute of static video.

/** `boxQuery` is the route and the values of the search that found a hit. An instance needs none. */
export function showPlayer(row, boxQuery = row.object != null && buildInstanceQuery(row)) {
  const close = h("button", { onclick: () => dialog.close() }, "Close");
  const dialog = showModal("dialog.player", "Playback",
    h("header.heading", null, h("h2", null, joinWithDots(formatSource(row), formatStart(row), formatDuration(row.end - row.start))), close),
    createRegion(async () => {
      const range = { start: row.start, end: row.end, limit: MAX_FRAMES };
      const [frames, boxes] = await Promise.all([get(`pictures/${row.picture}/frames`, range), boxQuery ? fetchBoxRows(boxQuery, { ...range, frames_of: row.picture }) : []]);
      return renderPlayer(row, frames, Map.groupBy(boxes, (boxRow) => boxRow.picture));
    }));
}

function buildInstanceQuery({ object, origin, channel, time, start, end }) {
  // The channel and the dates only limit how many instances the server reads.
  const shiftTime = (seconds) => time && new Date(Date.parse(time) + 1000 * seconds).toISOString();
  const rejected = origin === "rejected" || origin === "ruled out";
  return [`objects/${object}/instances`, { rejected, channel, since: shiftTime(-1), until: shiftTime(end - start + 1) }];
}

async function fetchBoxRows([route, values], range) {
  const rows = [];
  for (let offset = 0; offset != null; ) {
    const page = await get(route, { ...values, ...range, each_picture: true, offset });
    rows.push(...page.rows);
    offset = page.next;
  }
  return rows;
}

function renderPlayer(row, { rows: frames, next }, rowsByPicture) {
  if (!frames.length) throw new Error("The store has no frame of this any more.");
  // An appearance can bridge frames that have no detection. Those show the previous frame's boxes.
  let boxRows = row.box ? [row] : [];
  const boxesByFrame = frames.map((frame) => (boxRows = rowsByPicture.get(frame.picture) ?? boxRows).map(({ box }) => box));
  const [screen, clock, link] = [renderStage(frames[0]), h("span.clock.small"), h("a.small", null, "Open this frame")];
  const slider = h("input", { type: "range", max: frames.length - 1, value: 0, "aria-label": "Frame", oninput: () => seekTo(false) });
  const toggle = h("button.primary.quick", { onclick: () => seekTo(!playing, !playing && slider.value === slider.max ? 0 : undefined) });
  let [playing, latestCallId] = [false, 0];

  /** Seek to frame `index`, and play from it if `shouldPlay`. A later call cancels an earlier one. */
  async function seekTo(shouldPlay, index = slider.valueAsNumber) {
    const callId = ++latestCallId;
    playing = shouldPlay;
    toggle.textContent = shouldPlay ? "Pause" : "Play";
    let loading = loadLayers(frames[index], boxesByFrame[index]);
    for (; ; index++) {
      const [frame, layers] = [frames[index], await loading];
      if (callId !== latestCallId || !screen.isConnected) return;
      setChildren(screen, layers);
      slider.value = index;
      clock.textContent = `${formatStart(frame)} · frame ${index + 1} of ${frames.length}`;
      link.href = buildPictureUrl(frame);
      if (!shouldPlay || index === frames.length - 1) break;
      loading = loadLayers(frames[index + 1], boxesByFrame[index + 1]);
      const seconds = Math.min(frame.end - Math.max(frame.start, row.start), MAX_HOLD_SECONDS);
      await new Promise((resolve) => setTimeout(resolve, 1000 * seconds));
    }
    playing = false;
    toggle.textContent = "Play";
  }

  seekTo(true);
  setTimeout(() => toggle.focus());
  const note = `${next ? "The first " : ""}${formatQuantity(frames.length, "stored frame")}, with no sound. Still stretches are shortened.`;
  return [screen, h("div.transport", null, toggle, slider), h("div.actions", null, clock, link), h("p.soft.small", null, note)];
}

async function loadLayers(frame, boxes) {
  const image = h("img", { src: buildApiUrl(`pictures/${frame.picture}/image`, { seek: "false" }), alt: "" });
  await image.decode().catch(() => null);
  return [image, boxes.map((box) => h("div.outline", { style: buildBoxStyle(box, frame) }))];
}
