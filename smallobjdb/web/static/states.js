// Loading, empty and error states, async regions, paginated grids and toasts.

import { clearFilters, getViewState, isFiltered, saveViewState } from "./navigation.js";
import { h, setChildren } from "./dom.js";
import { formatFilters } from "./format.js";

const TOAST_MS = 15_000;
const FOCUSABLE = "a[href], button, input, select, summary";

export const renderEmptyState = (title, ...advice) => h("div.state", null, h("h2", null, title), h("p.soft", null, advice));

/** An empty state that names the filter, if there is one that may be the reason. */
export function renderNoResults(values, title, ...advice) {
  if (!isFiltered(values)) return renderEmptyState(title, advice);
  const state = renderEmptyState(title, `The filter keeps this to ${formatFilters(values)}.`);
  state.append(h("button", { onclick: clearFilters }, "Clear the filter"));
  return state;
}

export const renderLoading = (loadingText = "Loading…") => h("div.state.loading", { role: "status" }, h("i.spinner"), h("p.soft", null, loadingText));

export function renderError(error, retry) {
  return h("div.state.failed", { role: "alert" },
    h("h2", null, "That did not work"),
    h("p.soft", null, error.message),
    error.isRetryable && h("button", { onclick: retry }, "Try again"));
}

/**
 * Create an element that shows the result of the latest `render()` call and then dispatches "rendered".
 *
 * `load()` renders again behind a spinner. `refresh()` does so while preserving the old content and the focus.
 */
export function createRegion(render, loadingText) {
  const element = h("div.region");
  let latestCallId = 0;
  element.refresh = async () => {
    const callId = ++latestCallId;
    element.setAttribute("aria-busy", "true");
    const content = await render().catch((error) => renderError(error, element.load));
    if (callId !== latestCallId) return;
    const focused = [...element.querySelectorAll(FOCUSABLE)].indexOf(document.activeElement);
    const controls = [...setChildren(element, content).querySelectorAll(FOCUSABLE)].filter((control) => !control.hidden);
    if (focused >= 0) (controls[focused] ?? controls.at(-1) ?? element.closest("main"))?.focus({ preventScroll: true });
    element.removeAttribute("aria-busy");
    element.dispatchEvent(new Event("rendered", { bubbles: true }));
  };
  element.load = () => setChildren(element, renderLoading(loadingText)).refresh();
  element.load();
  return element;
}

/**
 * Fill `grid` with `renderCard(row)` for the pages of `fetchPage(offset)`, or return `renderEmpty()` if there are no rows.
 *
 * The length is restored from the history state, under the key `name`.
 */
export async function renderPagedGrid(grid, fetchPage, renderCard, renderEmpty, name = "length") {
  let [next, length] = [0, 0];
  const moreButton = h("button.more.quick", { onclick: () => runAction(moreButton, showMore) }, "Show more");

  async function appendPage() {
    const page = await fetchPage(next);
    const cards = page.rows.map((row) => renderCard(row));
    grid.append(...cards);
    [next, length] = [page.next, length + cards.length];
    moreButton.hidden = next == null;
    return cards;
  }

  async function showMore() {
    const [first] = await appendPage();
    if (!grid.isConnected) return;
    saveViewState({ [name]: length });
    first?.querySelector("a")?.focus({ preventScroll: true });
    grid.dispatchEvent(new Event("rendered", { bubbles: true }));
  }

  const savedLength = getViewState()[name] ?? 0;
  do await appendPage();
  while (next != null && length < savedLength);
  return length ? [grid, moreButton] : renderEmpty();
}

/** Run `action` unless `control` is busy, and show any error as a toast. */
export async function runAction(control, action) {
  if (control.ariaBusy) return;
  control.ariaBusy = "true";
  try {
    await action();
  } catch (error) {
    showToast(error.message);
  } finally {
    control.ariaBusy = null;
  }
}

/** Render a button for an async action that may fail. */
export const renderActionButton = (selector, label, action) => h(selector, { onclick: (event) => runAction(event.currentTarget, action) }, label);

let toastTimer;

export const dismissToast = () => setChildren(document.getElementById("toast"));

export function showToast(message, undo) {
  const container = document.getElementById("toast");
  const onclick = (event) => runAction(event.target, async () => {
    await undo();
    showToast("Undone.");
  });
  setChildren(container,
    h("span", null, message),
    undo && h("button.undo", { onclick, "aria-keyshortcuts": "Control+Z" }, "Undo"),
    h("button", { onclick: dismissToast, "aria-label": "Dismiss" }, "×"));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(dismissToast, TOAST_MS);
}
