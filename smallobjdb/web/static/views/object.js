// One object: its totals, its timeline by channel, and its instances in their pictures, where they can be corrected.

import { buildSearchUrl, buildViewUrl, getFilters } from "../navigation.js";
import { get, server } from "../api.js";
import { moveInstance } from "../box-editor.js";
import { formatCount, isClip, renderChips, renderHitCard, renderPortrait, renderThumbnail } from "../cards.js";
import { buildExportRequests, renderDownloadMenu, renderFacts, renderFilterNote, renderHeading, renderSection, renderTable, SORT_OPTIONS, Toolbar } from "../controls.js";
import { applyDecision, describeOverlap, renameObject, separatePart, setHidden, splitInstances, undoDecision, unwatchObject } from "../curation.js";
import { h, toPercent } from "../dom.js";
import { Selection } from "../selection.js";
import { createRegion, renderActionButton, renderNoResults, renderPagedGrid } from "../states.js";
import { formatDate, formatDateTime, formatDuration, formatNumber, formatPercent, formatSource, formatStart, getTitle, joinWithDots } from "../format.js";

const PAGE_SIZE = 48;
const SIZES = { small: "Small", medium: "Medium", large: "Large" };
const REJECTED_OPTIONS = [["", "Those that count"], ["true", "Rejected ones"]];

export async function renderObjectView(values, id) {
  const unfiltered = await get(`objects/${id}`);
  const path = `objects/${unfiltered.object}`;
  const getQuery = () => ({ ...getFilters(values), each_picture: values.frames, sort: values.sort, rejected: values.rejected });
  const isEditable = () => !values.rejected && !isClip(unfiltered);
  const renderCard = (row) => renderHitCard(row, {
    boxQuery: isClip(unfiltered) ? false : undefined,
    extras: server.writable && [renderDecisionButtons(row, values, isEditable()), isEditable() && selection.renderCheckbox(row)],
  });
  const profile = createRegion(() => renderProfile(path, values, getQuery));
  const timeline = createRegion(() => renderTimeline(path, getFilters(values)));
  const instances = createRegion(() => renderPagedGrid(
    h("div.grid.hits"),
    (offset) => get(`${path}/instances`, { ...getQuery(), limit: PAGE_SIZE, offset }),
    renderCard,
    () => renderNoResults(values, values.rejected ? "Nothing is rejected" : "It is not seen here")));
  const selection = new Selection(instances, {
    getKey: (row) => `${row.picture} ${row.box}`,
    getLabel: (row) => joinWithDots(formatSource(row), formatStart(row)),
    actions: (all, inView) => [
      [`Split off${inView.length < all.length ? ` ${inView.length} in view` : ""}`, inView.length > 0 && (() => splitInstances(inView, () => selection.clear()))],
    ],
  });
  const toolbar = new Toolbar(values, () => [profile.refresh(), timeline.refresh(), instances.load()]);
  const hasVideo = unfiltered.seconds > 0;
  return [
    profile,
    toolbar.render(toolbar.renderSelect("sort", "Sort", SORT_OPTIONS), toolbar.renderSelect("rejected", "Show", REJECTED_OPTIONS), hasVideo && !isClip(unfiltered) && toolbar.renderCheckbox("frames", "Every frame")),
    timeline,
    renderSection(isClip(unfiltered) ? "Airings" : hasVideo ? "Appearances" : "Instances", selection.element, instances),
  ];
}

async function renderProfile(path, values, getQuery) {
  const filters = getFilters(values);
  const [unfiltered, filtered, { rows: [total] }] = await Promise.all([get(path), get(path, filters), get(`${path}/timeline`, { ...filters, by: "object" })]);
  const about = [joinWithDots(getTitle(filtered) !== `Object ${filtered.object}` && `Object ${filtered.object}`, `${SIZES[unfiltered.size]} size`), " ", renderChips(filtered)];
  const files = { ...buildExportRequests(`${path}/instances`, getQuery), "Totals by day and channel (CSV)": () => [`${path}/timeline`, { ...filters, format: "csv" }] };
  const renderDate = (time) => time && h("time", { title: formatDateTime(time) }, formatDate(time));
  return h("div.profile", null,
    renderPortrait(filtered.picture == null ? unfiltered : filtered, 480),
    h("div", null,
      renderHeading(getTitle(filtered), about, renderActions(unfiltered), renderDownloadMenu(files)),
      renderFilterNote(values),
      renderFacts("figures", {
        Instances: !isClip(filtered) && formatNumber(filtered.instances),
        [isClip(filtered) ? "Airings" : "Appearances"]: (unfiltered.seconds || isClip(filtered)) && formatNumber(filtered.appearances),
        "On screen": filtered.seconds && formatDuration(filtered.seconds),
        Exposures: total.seconds && formatNumber(total.exposures),
        "Share of screen": total.appearances && h("span", { title: `On average while it shows, and at most ${formatPercent(total.max_share)}` }, formatPercent(total.mean_share)),
        Channels: filtered.channels && formatNumber(filtered.channels),
        Days: filtered.days && formatNumber(filtered.days),
        "First seen": renderDate(filtered.first),
        "Last seen": renderDate(filtered.last),
      }),
      unfiltered.merged.length > 0 && (await renderParts(unfiltered))));
}

function renderActions(object) {
  return [
    server.writable && [
      h("button.rename", { onclick: () => renameObject(object) }, object.name == null ? "Name" : "Rename"),
      h("a.button", { href: buildViewUrl("review", { object: object.object }) }, "Review"),
      h("a.button", { href: buildViewUrl("objects", { select: object.object }) }, "Merge with…"),
      renderActionButton("button.hide", object.hidden ? "Restore" : "Hide", () => setHidden([object], !object.hidden)),
      object.watched && renderActionButton("button", "Stop watching", () => unwatchObject(object)),
    ],
    object.picture != null && object.kind !== "scene" && h("a.button.primary", { href: buildSearchUrl({ object: object.object }) }, "Search for it"),
  ];
}

function renderDecisionButtons(row, values, isEditable) {
  const moveButton = isEditable && h("button.move", { onclick: () => moveInstance(row), title: "Move the box" }, "Move");
  const renderButton = (label, verb) => renderActionButton(`button.${verb}`, label, () => applyDecision(verb, row, Boolean(values.frames)));
  if (row.origin === "found") return h("div.decisions", null, renderButton("Confirm", "confirm"), renderButton("Reject", "reject"), moveButton);
  return h("div.decisions", null, row.origin === "ruled out" ? renderButton("It is right", "confirm") : renderActionButton("button", "Take that back", () => undoDecision(row)), moveButton);
}

async function renderParts(unfiltered) {
  const { rows } = await get(`objects/${unfiltered.object}/parts`);
  const renderPart = (part) => h("div.part", null,
    renderThumbnail(part),
    h("span", null, h("strong", null, getTitle(part)), h("br"), h("span.soft.small", null, formatCount(part))),
    server.writable && part.object !== unfiltered.object && renderActionButton("button.link", "Separate", () => separatePart(unfiltered, part)));
  return h("div.merged", null, h("h3", null, "Merged from"), h("div.parts", null, rows.map(renderPart)), h("p.soft.small", null, describeOverlap(rows, unfiltered)));
}

async function renderTimeline(path, filters) {
  const [{ lanes, days }, totals] = await Promise.all([
    get(`${path}/lanes`, filters),
    get(`${path}/timeline`, { ...filters, limit: 1000 }),
  ]);
  if (!lanes.length) return null;
  const renderMarks = (spans, kind) =>
    spans.map(([first, last]) => h(`i.${kind}`, { style: { left: toPercent(first), width: toPercent(last - first) } }));
  const renderDateTick = ([fraction, name]) => h(fraction >= 0.4 && fraction <= 0.6 ? "span.middle" : "span", { style: { left: toPercent(fraction) } }, formatDate(name));
  const rows = totals.rows.map((row) => [
    row.day ? formatDate(row.day) : "Unknown",
    row.channel ?? "None",
    formatNumber(row.appearances),
    row.seconds ? formatDuration(row.seconds) : "–",
    formatPercent(row.mean_share),
    formatPercent(row.max_share),
  ]);
  return renderSection("Timeline", h("div.panel.timeline", null,
    h("div.lanes", { role: "img", "aria-label": "When it shows on each channel. The table below has the figures." },
      lanes.map((lane) => [
        h("span.cut", null, lane.channel ?? "No channel"),
        h("div.track", null, renderMarks(lane.held, "held"), renderMarks(lane.seen, "seen")),
      ]),
      h("div.dates", null, days.map(renderDateTick))),
    h("p.legend.soft.small", null, h("i.seen"), "Seen", h("i"), "In the store, with gaps closed up"),
    h("details", null,
      h("summary.small", null, totals.next ? "Totals for the first days" : "Totals by day"),
      renderTable(["Day", "Channel", "Appearances", "On screen", "Mean share of screen", "Largest share"], rows))));
}
