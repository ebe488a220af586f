// The gallery of objects, where several can be chosen to merge or hide.

import { buildViewUrl, getFilters, getViewState, isFiltered, navigate } from "../navigation.js";
import { get, server } from "../api.js";
import { renderObjectCard } from "../cards.js";
import { renderDownloadMenu, renderFilterNote, renderHeading, Toolbar } from "../controls.js";
import { mergeObjects, setHidden } from "../curation.js";
import { h } from "../dom.js";
import { Selection } from "../selection.js";
import { createRegion, renderEmptyState, renderNoResults, renderPagedGrid } from "../states.js";
import { getTitle } from "../format.js";

const PAGE_SIZE = 60;
const KINDS = [
  ["", "Objects and overlays"],
  ["object", "Objects"],
  ["overlay", "Channel overlays"],
  ["text", "Text"],
  ["scenery", "Scenery"],
  ["scene", "Clips and scenes"],
  ["all", "Everything"],
];
const SORT_OPTIONS = [
  ["", "Best"],
  ["name", "Name"],
  ["seconds", "Time on screen"],
  ["appearances", "Appearances"],
  ["instances", "Instances"],
  ["first", "First seen"],
  ["last", "Last seen"],
];
const HIDDEN_OPTIONS = [["", "Leave out"], ["true", "Show"], ["only", "Only"]];

export async function renderObjectsView(values) {
  const preselected = values.select && !getViewState().selectedRows && (await get(`objects/${Number(values.select)}`));
  const getQuery = () => {
    const { kind, name, sort, hidden } = values;
    return { ...getFilters(values), kind, name, sort, hidden: Boolean(hidden), only_hidden: hidden === "only" };
  };
  const gallery = createRegion(async () => {
    const fetchPage = (offset) => get("objects", { ...getQuery(), limit: PAGE_SIZE, offset });
    const renderCard = (row) => renderObjectCard(row, server.writable && selection.renderCheckbox(row));
    const grid = h("div.grid.gallery");
    const content = await renderPagedGrid(grid, fetchPage, renderCard, () => renderNoObjects(values, getQuery()));
    return [grid.hasChildNodes() && renderFilterNote(values), content];
  });
  const selection = new Selection(gallery, { getKey: (row) => row.object, getLabel: getTitle, actions: getActions });

  /** Merge has a confirmation dialog. Hide has none, so it applies only to the visible selected rows. */
  function getActions(all, inView) {
    const [hiding, onSuccess] = [!inView.length || inView.some((row) => !row.hidden), () => selection.clear()];
    const label = `${hiding ? "Hide" : "Restore"}${inView.length < all.length ? ` ${inView.length} in view` : ""}`;
    return [["Merge", all.length > 1 && (() => mergeObjects(all, onSuccess))], [label, inView.length > 0 && (() => setHidden(inView, hiding, onSuccess))]];
  }

  if (preselected) selection.set(preselected, true);
  const toolbar = new Toolbar(values, gallery.load);
  return [
    renderHeading("Objects", "What recurs in the archive.", renderDownloadMenu({
      "The list (CSV)": () => ["objects", { ...getQuery(), format: "csv" }],
      "Report (HTML)": () => ["objects", { ...getQuery(), format: "report" }],
      "Totals of all that is watched (CSV)": () => ["timeline", { ...getFilters(values), format: "csv" }],
    })),
    toolbar.render(toolbar.renderTextInput("name", "Find by name"), toolbar.renderSelect("kind", "Kind", KINDS), toolbar.renderSelect("sort", "Sort", SORT_OPTIONS), toolbar.renderSelect("hidden", "Hidden", HIDDEN_OPTIONS)),
    selection.element,
    gallery,
  ];
}

async function renderNoObjects(values, query) {
  if (!values.hidden && (await get("objects", { ...query, only_hidden: true, limit: 1 })).rows.length) {
    const state = renderEmptyState("All of these are hidden");
    state.append(h("button", { onclick: () => navigate(buildViewUrl("objects", { ...values, hidden: "only" })) }, "Show the hidden ones"));
    return state;
  }
  if (values.name) return renderNoResults(values, `No ${values.hidden === "only" ? "hidden " : ""}object is called “${values.name}”`, "Try part of the name, or another kind.");
  if (values.hidden === "only") return renderNoResults(values, "Nothing is hidden");
  if (values.kind || isFiltered(values)) return renderNoResults(values, "No object matches", "Try another kind.");
  return renderEmptyState("No objects yet", "Watch something from Search, or run ", h("code", null, "smallobjdb mine"), " on this store to discover what recurs in it.");
}
