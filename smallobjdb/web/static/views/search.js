// Search by picture region, scene, object or clip.

import { buildObjectUrl, buildPictureUrl, buildSearchUrl, getFilters, navigate, updateUrlValues } from "../navigation.js";
import { buildApiUrl, buildImageUrl, get, server, uploadFile } from "../api.js";
import { parseBox, renderBoxInput, renderStage } from "../box-input.js";
import { renderHitCard, renderPictureCard, renderPortrait } from "../cards.js";
import { buildExportRequests, renderDownloadMenu, renderHeading, renderSection, renderSwitcher, SORT_OPTIONS, Toolbar } from "../controls.js";
import { watchSubject } from "../curation.js";
import { h } from "../dom.js";
import { createRegion, renderNoResults, renderPagedGrid, runAction } from "../states.js";
import { formatFilters, formatQuantity, getTitle, joinWithDots } from "../format.js";

const PAGE_SIZE = 48;
const LOW_CONFIDENCE_THRESHOLD = 0.05; // `min_confidence` when low-confidence hits are included.
const ADVICE = {
  query: "A box that holds lettering or a pattern works best. Try a larger one, or the doubtful hits.",
  similar: "No stored picture shows this scene.",
  airings: "No recording in the store shows this clip.",
};

export function searchByFile(file) {
  if (!file) return;
  runAction(document.body, async () => {
    const uploaded = await uploadFile(file);
    navigate(buildSearchUrl({ upload: uploaded.upload, name: uploaded.kind === "clip" && file.name }));
  });
}

export async function renderSearchView(values) {
  if (!(values.picture || values.upload || values.object)) return renderStartPage(values);
  if (server.scenes_only) values.mode = "scene";
  const { object, upload, picture } = values;
  const path = object ? `objects/${Number(object)}` : upload ? `uploads/${encodeURIComponent(upload)}` : `pictures/${Number(picture)}`;
  const subject = await get(path);
  const isClip = subject.kind === "clip";
  const getRoute = () => (isClip ? "airings" : values.mode === "scene" ? "similar" : "query");
  const results = createRegion(() => renderHits(getRoute(), values), "Searching…");
  const toolbar = new Toolbar(values, results.load);
  const panel = object ? renderObjectPanel(subject) : isClip ? renderClipPanel(subject, path, values) : renderPicturePanel(subject, path, values, results.load);
  const options = !isClip && [toolbar.renderSelect("sort", "Sort", SORT_OPTIONS), toolbar.renderCheckbox("frames", "Every frame")];
  return [
    renderHeading("Search", null, h("a.button", { href: buildSearchUrl() }, "New search"), renderDownloadMenu(buildExportRequests(getRoute, () => buildQuery(getRoute(), values), isClip))),
    h("div.workbench", null, panel, h("div", null, toolbar.render(options, toolbar.renderCheckbox("doubtful", "Doubtful hits too")), results)),
  ];
}

function renderStartPage(values) {
  const onchange = ({ target }) => {
    searchByFile(target.files[0]);
    target.value = "";
  };
  const stored = createRegion(() => renderPagedGrid(
    h("div.grid.pictures"),
    (offset) => get("pictures", { ...getFilters(values), limit: PAGE_SIZE, offset }),
    (row) => renderPictureCard(row, buildSearchUrl({ picture: row.picture })),
    () => renderNoResults(values, "No pictures here", "Add some with ", h("code", null, "smallobjdb ingest"), ".")));
  return [
    renderHeading("Search", "Find a logo, a poster or any part of a picture, the whole scene, or every airing of a clip.",
      renderDownloadMenu({ "The stored pictures (CSV)": () => ["pictures", { ...getFilters(values), format: "csv" }] })),
    h("label.dropzone", null,
      h("input", { type: "file", accept: "image/*,video/*,.svg,.svgz,.heic,.tif,.tiff,.ts,.mkv,.mxf", onchange }),
      h("h2", null, "Drop or paste a picture or a clip"),
      h("p.soft", null, "It is used for searching only, and does not enter the store."),
      h("span.button.primary", null, "Choose a file")),
    renderSection("Or pick a stored picture", new Toolbar(values, stored.load).render(), stored),
  ];
}

const renderObjectPanel = (object) => h("aside.panel.subject", null, renderPortrait(object, 480), h("a", { href: buildObjectUrl(object) }, getTitle(object)));

function renderClipPanel(size, path, { upload, name }) {
  return h("aside.panel.subject", null,
    renderStage(size, null, h("img", { src: buildApiUrl(`${path}/image`), alt: "A frame of the clip" })),
    h("h3.cut", null, name ?? "The clip"),
    server.writable && h("div.actions", null, h("button.watch", { onclick: () => watchSubject({ upload }, name?.replace(/\.\w+$/, "")) }, "Watch it…")));
}

function renderPicturePanel(size, path, values, onChange) {
  const { picture, upload } = values;
  const setMode = (mode) => {
    updateUrlValues(values, { mode });
    panel.classList.toggle("whole", mode === "scene");
    onChange();
  };
  const setBox = (box) => {
    updateUrlValues(values, { box });
    onChange();
  };
  const watchBox = () => watchSubject({ picture, upload, box: values.mode === "scene" ? null : parseBox(values.box) });
  const panel = h("aside.panel.subject", null,
    !server.scenes_only && renderSwitcher("What to find", [["", "This region"], ["scene", "The same scene"]], values.mode ?? "", setMode),
    renderBoxInput(upload ? buildApiUrl(`${path}/image`) : buildImageUrl(size, 1280), size, parseBox(values.box), setBox, (box) => (values.box = box)),
    h("p.hint.soft.small", null, "Drag a box round the thing to find, or leave it out for the whole picture."),
    h("div.actions", null,
      server.writable && !server.scenes_only && h("button.watch", { onclick: watchBox }, "Watch it…"),
      !upload && h("a.button", { href: buildPictureUrl(size) }, "Open the picture")));
  panel.classList.toggle("whole", values.mode === "scene");
  return panel;
}

function buildQuery(route, values) {
  const { picture, upload, object, box, sort, frames, name } = values;
  const routeValues = { query: { picture, object, box }, similar: { picture }, airings: { name } }[route];
  return { upload, ...routeValues, sort, each_picture: frames, min_confidence: values.doubtful && LOW_CONFIDENCE_THRESHOLD, ...getFilters(values) };
}

async function renderHits(route, values) {
  const [query, count] = [buildQuery(route, values), h("p.count.soft.small", { role: "status" })];
  async function fetchPage(offset) {
    const result = await get(route, { ...query, limit: PAGE_SIZE, offset });
    const [ordering, noun] = route === "airings" ? ["first", "airing"] : [values.sort ? "first" : "best", "hit"];
    count.textContent = joinWithDots(`${result.next ? `The ${ordering} ` : ""}${formatQuantity(offset + result.rows.length, noun)}`, formatFilters(values));
    return result;
  }
  const grid = h("div.grid.hits");
  const content = await renderPagedGrid(grid, fetchPage, (row) => renderHitCard(row, { boxQuery: route === "query" && [route, query] }), () => renderNoResults(values, "Nothing was found", ADVICE[route]));
  return [grid.hasChildNodes() && count, content];
}
