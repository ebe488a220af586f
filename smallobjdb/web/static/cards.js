// Cards for objects, hits and pictures.

import { buildAppearanceUrl, buildObjectUrl, buildSearchUrl } from "./navigation.js";
import { buildApiUrl, buildCropUrl, buildImageUrl } from "./api.js";
import { h } from "./dom.js";
import { showPlayer } from "./player.js";
import { formatConfidence, formatDuration, formatEnd, formatPercent, formatQuantity, formatSource, formatStart, getTitle, isSuggested, joinWithDots } from "./format.js";

const KIND_LABELS = { overlay: "Overlay", text: "Text", scenery: "Scenery", scene: "Scene" };
const ORIGIN_LABELS = { confirmed: "Confirmed", rejected: "Rejected", "ruled out": "Like a rejected one", candidate: "Near miss, not counted" };

/** A picture that fails to load leaves its frame empty. */
export const renderImage = (src, alt = "") => h("img", { src, alt, loading: "lazy", onerror: ({ target }) => target.remove() });

/** Render an object's best crop, or its artwork if it has no instance. */
export function renderPortrait(object, side) {
  if (object.picture != null) return h("div.frame", null, renderImage(buildCropUrl(object, side, true)));
  return h("div.frame", null, object.watched && !isClip(object) && renderImage(buildApiUrl(`objects/${object.object}/artwork`), "Its artwork"));
}

export const renderThumbnail = (row) => h("div.frame.thumb", null, row.picture != null && renderImage(buildCropUrl(row, 128)));
export const isClip = (object) => object.kind === "scene" && object.watched;

export function renderChips(object) {
  return [
    isSuggested(object) && h("span.chip.suggested", { title: "Read from its lettering by machine" }, "Suggested name"),
    object.kind in KIND_LABELS && h("span.chip", null, isClip(object) ? "Clip" : KIND_LABELS[object.kind]),
    object.watched && h("span.chip.on", null, "Watched"),
    object.hidden && h("span.chip.off", null, "Hidden"),
  ];
}

export const formatSpread = (object) =>
  joinWithDots(object.channels && formatQuantity(object.channels, "channel"), object.days && formatQuantity(object.days, "day"));

export function formatCount(object) {
  if (!object.seconds) return formatQuantity(object.instances, "instance");
  return joinWithDots(formatQuantity(object.appearances, isClip(object) ? "airing" : "appearance"), formatDuration(object.seconds).replaceAll(" ", "\u00a0"));
}

export function renderObjectCard(object, ...extras) {
  return h(object.hidden ? "article.card.object.dimmed" : "article.card.object", { "data-object": object.object },
    h("a", { href: buildObjectUrl(object) },
      renderPortrait(object, 400),
      h("div.tags", null, renderChips(object)),
      h("div.caption", null,
        h(isSuggested(object) ? "h3.cut.suggestion" : "h3.cut", { title: getTitle(object) }, getTitle(object)),
        h("p.soft.small", null, formatCount(object)),
        h("p.soft.small", null, formatSpread(object)))),
    extras);
}

export function renderVerdict(row) {
  if (row.origin in ORIGIN_LABELS) return h(row.origin === "confirmed" ? "span.chip.on" : "span.chip.off", null, ORIGIN_LABELS[row.origin]);
  return h(row.confidence < 0.5 ? "span.chip" : "span.chip.on", { title: "The chance that this is right" }, formatConfidence(row.confidence));
}

export function formatSpan(row) {
  if (row.start == null) return formatStart(row);
  return [formatStart(row), " ", h("span.whole", null, `to ${formatEnd(row)}`), " · ", h("span.whole", null, formatDuration(row.end - row.start))];
}

/** Render a hit, an instance or an airing, with Play and Search again controls. See `showPlayer` for `boxQuery`. */
export function renderHitCard(row, { boxQuery, extras } = {}) {
  const part = row.clip_start != null && `${formatPercent(row.share, 0)} of the clip, ${+row.clip_start.toFixed(1)} to ${formatDuration(row.clip_end)}`;
  return h("article.card.hit", { "data-picture": row.picture },
    h("a", { href: buildAppearanceUrl(row), title: row.path },
      h("div.frame", null, renderImage(buildImageUrl(row, 480))),
      h("div.caption", null,
        row.box && !part && renderThumbnail(row),
        h("div", null, h("h3.cut", null, formatSource(row)), h("p.when.soft.small", null, formatSpan(row)), part && h("p.soft.small", null, part)))),
    h("footer.small", null,
      renderVerdict(row),
      row.start != null && h("button.link.play", { onclick: () => showPlayer(row, boxQuery) }, "Play"),
      h("a.again", { href: buildSearchUrl({ picture: row.picture, box: row.box }) }, "Search again")),
    extras);
}

export function renderPictureCard(row, href, current = false) {
  return h("article.card.picture", { "aria-current": current && "true" },
    h("a", { href, title: row.path },
      h("div.frame", null, renderImage(buildImageUrl(row, 320))),
      h("div.caption.small", null, h("p.cut", null, formatSource(row)), h("p.soft", null, formatStart(row)))));
}
