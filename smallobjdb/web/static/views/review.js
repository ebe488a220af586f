// The review queue: one unreviewed appearance at a time, by ascending confidence, with keyboard shortcuts.

import { buildAppearanceUrl, buildObjectUrl, getFilters } from "../navigation.js";
import { buildCropUrl, buildImageUrl, get, getSessionKey, post, server } from "../api.js";
import { moveInstance } from "../box-editor.js";
import { renderStage } from "../box-input.js";
import { formatSpan, isClip, renderChips, renderImage, renderPortrait, renderVerdict } from "../cards.js";
import { renderDownloadMenu, renderHeading, Toolbar } from "../controls.js";
import { sendDecision } from "../curation.js";
import { h, setChildren } from "../dom.js";
import { showPlayer } from "../player.js";
import { createRegion, dismissToast, renderEmptyState, renderNoResults, runAction } from "../states.js";
import { formatNumber, formatQuantity, formatSource, getTitle } from "../format.js";

const MAX_COUNTED = 100;
const SHORTCUT_KEYS = ["y", "n", "s", "b", "u", "p", "m"];
const KEY_ALIASES = { arrowright: "s", arrowleft: "b", z: "u" };

export async function renderReviewView(values) {
  if (!server.writable) return [renderHeading("Review"), renderEmptyState("This server is read-only", "Nothing can be confirmed or rejected here.")];
  const selectedObject = values.object && (await get(`objects/${Number(values.object)}`));
  const getQuery = () => ({ ...getFilters(values), object: values.object });
  // A decided row leaves the queue, so the number of skipped rows is the position. Each filter has its own.
  const storageKey = `review ${getSessionKey()} ${values.object ?? ""}`;
  const { undoStack, skipCounts } = JSON.parse(sessionStorage.getItem(storageKey)) ?? { undoStack: [], skipCounts: {} };
  const getFilterKey = () => JSON.stringify(getFilters(values), (_, value) => value || undefined);
  const getSkipCount = () => skipCounts[getFilterKey()] ?? 0;
  const statusMessage = h("p.said.small", { role: "status" });

  const createStep = (change) => (...args) => runAction(container, async () => {
    try {
      await change(...args);
    } finally {
      sessionStorage.setItem(storageKey, JSON.stringify({ undoStack, skipCounts }));
      await queue.refresh();
    }
  });
  const submitDecision = createStep(async (verb, row) => {
    const { message, undoRequest } = await sendDecision(verb, row);
    dismissToast(); // Its undo is older than this one, which Ctrl-Z must reach first.
    undoStack.push({ undoRequest, filterKey: getFilterKey(), skipCount: getSkipCount() });
    setChildren(statusMessage, message);
  });
  const undoLastDecision = createStep(async () => {
    const entry = undoStack.pop(); // One that fails permanently was undone elsewhere, and must not block the others.
    await post(...entry.undoRequest).catch((error) => {
      if (error.isRetryable) undoStack.push(entry);
      throw error;
    });
    skipCounts[entry.filterKey] = entry.skipCount;
    setChildren(statusMessage, "Undone.");
  });
  const moveCursor = createStep((offset) => {
    skipCounts[getFilterKey()] = getSkipCount() + offset;
    setChildren(statusMessage);
  });

  const queue = createRegion(async () => {
    const skipped = getSkipCount();
    const { rows, next } = await get("review", { ...getQuery(), limit: MAX_COUNTED, offset: skipped });
    const [row] = rows;
    const object = row && (await get(`objects/${row.object}`));
    const keys = h("div.actions.keys", null,
      row && [
        renderShortcutButton("button.primary", "y", "It is", () => submitDecision("confirm", row)),
        renderShortcutButton("button", "n", "It is not", () => submitDecision("reject", row)),
        renderShortcutButton("button.quick", "s", "Skip", () => moveCursor(1)),
      ],
      renderShortcutButton("button.quick", "b", "Back", skipped > 0 && (() => moveCursor(-1))),
      renderShortcutButton("button", "u", "Undo", undoStack.length > 0 && (() => undoLastDecision())),
      row && !isClip(object) && renderShortcutButton("button", "m", "Move the box", () => moveInstance(row)),
      row?.start != null && renderShortcutButton("button", "p", "Play", () => showPlayer(row, isClip(object) ? false : undefined)),
      skipped > 0 && h("button.link", { onclick: () => moveCursor(-skipped) }, `Return to the ${formatNumber(skipped)} skipped`));
    if (!row) return [renderNoResults(values, "Nothing is left to review", skipped > 0 && `You have skipped ${formatQuantity(skipped, "row")}.`), keys];
    return renderCandidate(row, object, `${next ? "Over " : ""}${formatNumber(rows.length)} left`, keys);
  });
  const container = h("div.desk", null, queue, statusMessage);

  function onkeydown(event) {
    if (!container.isConnected) return removeEventListener("keydown", onkeydown);
    const key = event.key.toLowerCase();
    const hasModifier = event.ctrlKey || event.metaKey;
    const isForControl = event.target.matches("dialog *") || (key.startsWith("arrow") && event.target.matches("input, select"));
    if (isForControl || event.defaultPrevented || event.altKey || hasModifier !== (key === "z") || (hasModifier && event.shiftKey)) return;
    if (!SHORTCUT_KEYS.includes(KEY_ALIASES[key] ?? key)) return;
    event.preventDefault(); // Otherwise a focused <select> takes the letter, and changes the filter.
    if (event.repeat || queue.ariaBusy) return;
    const button = [...container.querySelectorAll("[data-key]")].find((candidate) => candidate.dataset.key === (KEY_ALIASES[key] ?? key));
    button?.click();
  }

  queue.addEventListener("rendered", () => addEventListener("keydown", onkeydown));
  const toolbar = new Toolbar(values, queue.load);
  return [
    renderHeading(selectedObject ? `Review ${getTitle(selectedObject)}` : "Review", "Near misses come first, then the least confident hits. A rejection also takes away the others that look like it.",
      renderDownloadMenu({ "The queue (CSV)": () => ["review", { ...getQuery(), format: "csv" }] })),
    toolbar.render(),
    container,
  ];
}

const renderShortcutButton = (selector, key, label, onclick) =>
  h(selector, { "data-key": key, "aria-keyshortcuts": key, disabled: !onclick, onclick: onclick || null }, label, h("kbd", null, key.toUpperCase()));

function renderCandidate(row, object, remainingText, keys) {
  return h("div.inspector", { "data-picture": row.picture },
    h("a.easel", { href: buildAppearanceUrl(row) }, renderStage(row, null, h("img", { src: buildImageUrl(row, 1280), alt: "The whole picture" }))),
    h("aside.panel", null,
      h("h2", null, "Is this ", h("a", { href: buildObjectUrl(object) }, getTitle(object)), "? ", renderChips(object)),
      h("div.pair.soft.small", null,
        h("figure", null, h("div.frame", null, renderImage(buildCropUrl(row, 400, true))), "Here"),
        h("figure", null, renderPortrait(object, 400), "At its best")),
      keys,
      h("p.small", null, renderVerdict(row), " ", formatSource(row), h("br"), h("span.soft", null, formatSpan(row))),
      h("p.left.soft.small", null, remainingText)));
}
