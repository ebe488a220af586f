// The router and the global event listeners.

import { buildViewUrl, getUrlValues, getViewState, saveViewState, updateLinkFilters } from "./navigation.js";
import { get, server } from "./api.js";
import { setChildren } from "./dom.js";
import { createRegion, renderEmptyState } from "./states.js";
import { renderEventsView } from "./views/events.js";
import { renderObjectView } from "./views/object.js";
import { renderObjectsView } from "./views/objects.js";
import { renderPictureView } from "./views/picture.js";
import { renderRepeatsView, renderRepeatView } from "./views/repeats.js";
import { renderReviewView } from "./views/review.js";
import { renderSearchView, searchByFile } from "./views/search.js";
import { renderStoreView } from "./views/store.js";

const VIEWS = new Map(Object.entries({
  objects: renderObjectsView, "objects/id": renderObjectView, search: renderSearchView, events: renderEventsView, repeats: renderRepeatsView, "repeats/id": renderRepeatView, review: renderReviewView, "pictures/id": renderPictureView, store: renderStoreView,
}));
const main = document.querySelector("main");
let scrollTarget = null; // The scroll position to restore once the view has loaded.

const getCurrentPath = () => location.hash.slice(2).split("?")[0] || "objects";

function updateNavigation() {
  for (const link of document.querySelectorAll("nav a")) {
    link.href = buildViewUrl(link.dataset.view);
    link.ariaCurrent = link.dataset.view === getCurrentPath().split("/")[0] ? "page" : null;
  }
}

function renderCurrentView() {
  const path = getCurrentPath();
  const [name, id] = path.split("/");
  const [view, values] = [VIEWS.get(/^\d+$/.test(id) ? `${name}/id` : path), getUrlValues()];
  document.querySelector("dialog")?.close();
  scrollTarget = getViewState().scroll ?? 0;
  updateNavigation();
  setChildren(main, createRegion(async () => {
    Object.assign(server, await get("server"));
    setChildren(document.getElementById("store"), server.store, !server.writable && " (read-only)");
    document.getElementById("partial").hidden = !server.partial;
    return view ? view(values, id) : renderEmptyState("There is no such page", "Choose one from the bar above.");
  }));
  main.focus({ preventScroll: true });
}

history.scrollRestoration = "manual";
main.addEventListener("rendered", () => {
  if (scrollTarget == null || main.querySelector("[aria-busy]")) return;
  if (scrollTarget) scrollTo(0, scrollTarget);
  scrollTarget = null;
});
const saveScroll = () => scrollTarget == null && saveViewState({ scroll: scrollY });
addEventListener("scrollend", saveScroll);

addEventListener("hashchange", renderCurrentView);
addEventListener("urlchange", () => updateLinkFilters(document.body));
addEventListener("storechange", () => main.querySelectorAll(".region .region").forEach((region) => region.refresh()));

addEventListener("click", (event) => {
  // The first click of a double click changes the page, so the second would hit an unintended element.
  if (event.detail > 1 && event.target.closest("a, button:not(.quick)")) {
    event.preventDefault();
    event.stopPropagation();
  } else if (event.target.closest("a")) saveScroll();
  for (const menu of document.querySelectorAll(".menu[open]")) menu.open = menu.contains(event.target);
}, true);

addEventListener("keydown", (event) => {
  const isUndoShortcut = event.key === "z" && (event.ctrlKey || event.metaKey) && !event.target.matches("dialog *, [type=search]");
  const button = isUndoShortcut && !event.repeat && document.querySelector("#toast .undo");
  if (!button) return;
  event.preventDefault(); // The review queue has its own undo, and ignores an event that is already handled.
  button.click();
});

addEventListener("paste", ({ clipboardData }) => searchByFile(clipboardData.files[0]));
addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.add("dropping");
});
addEventListener("dragleave", (event) => event.relatedTarget || document.body.classList.remove("dropping"));
addEventListener("drop", (event) => {
  document.body.classList.remove("dropping");
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  searchByFile(event.dataTransfer.files[0]);
});

renderCurrentView();
