// Repeats: footage that is shown more than once, and the airings of one of them.

import { buildViewUrl, getFilters } from "../navigation.js";
import { buildImageUrl, get } from "../api.js";
import { renderHitCard, renderImage } from "../cards.js";
import { buildExportRequests, renderDownloadMenu, renderFilterNote, renderHeading, Toolbar } from "../controls.js";
import { h } from "../dom.js";
import { createRegion, renderNoResults, renderPagedGrid } from "../states.js";
import { formatDuration, formatQuantity, formatStart, joinWithDots } from "../format.js";

const PAGE_SIZE = 48;
const MAX_ROWS = 1000;
const LENGTHS = [["", "3 s"], ["10", "10 s"], ["30", "30 s"], ["120", "2 min"]];

export function renderRepeatsView(values) {
  const getQuery = () => ({ ...getFilters(values), min_seconds: values.seconds });
  const list = createRegion(async () => [
    renderFilterNote(values),
    await renderPagedGrid(h("div.grid.hits"), (offset) => fetchRepeatPage(getQuery(), offset), renderRepeatCard,
      () => renderNoResults(values, "No footage is shown more than once", values.seconds ? "Try a shorter length." : "Repeats are found in recordings as they go in.")),
  ]);
  const toolbar = new Toolbar(values, list.load);
  return [
    renderHeading("Repeats", "Adverts, trailers and other footage that is shown more than once. The most aired come first.", renderDownloadMenu(buildExportRequests("repeats", getQuery, true))),
    toolbar.render(toolbar.renderSelect("seconds", "At least", LENGTHS)),
    list,
  ];
}

/** The API gives a row for each airing, so a page here ends where a repeat does. */
async function fetchRepeatPage(query, offset) {
  const rows = [];
  let [groups, next] = [[], offset];
  while (next != null && groups.length <= PAGE_SIZE) {
    const page = await get("repeats", { ...query, limit: MAX_ROWS, offset: next });
    rows.push(...page.rows);
    [groups, next] = [[...Map.groupBy(rows, (row) => row.repeat).values()], page.next];
  }
  const pageGroups = groups.slice(0, PAGE_SIZE);
  return { rows: pageGroups, next: groups.length > PAGE_SIZE ? offset + pageGroups.flat().length : null };
}

function renderRepeatCard(airings) {
  const [first] = airings;
  const longest = airings.reduce((max, row) => Math.max(max, row.end - row.start), 0);
  const channels = new Set(airings.map((row) => row.channel).filter(Boolean));
  return h("article.card", { "data-repeat": first.repeat },
    h("a", { href: buildViewUrl(`repeats/${first.repeat}`) },
      h("div.frame", null, renderImage(buildImageUrl(first, 480))),
      h("div.caption", null,
        h("h3.cut", null, joinWithDots(formatQuantity(airings.length, "airing"), formatDuration(longest))),
        h("p.soft.small.cut", null, [...channels].join(", ")),
        h("p.soft.small", null, first.time && `First on ${formatStart(first)}`))));
}

export function renderRepeatView(values, id) {
  const getQuery = () => ({ ...getFilters(values), repeat: id, min_seconds: 0 });
  const list = createRegion(() => renderPagedGrid(
    h("div.grid.hits"),
    (offset) => get("repeats", { ...getQuery(), limit: PAGE_SIZE, offset }),
    renderHitCard,
    () => renderNoResults(values, "It has no airing here", "Its recordings may have been removed.")));
  return [
    renderHeading(`Repeat ${id}`, "Every airing, in the order of time.", renderDownloadMenu(buildExportRequests("repeats", getQuery, true))),
    new Toolbar(values, list.load).render(),
    list,
  ];
}
