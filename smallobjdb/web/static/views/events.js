// Events: what spread across channels, under the day when it was first seen.

import { getFilters } from "../navigation.js";
import { get } from "../api.js";
import { renderObjectCard } from "../cards.js";
import { renderDownloadMenu, renderFilterNote, renderHeading, Toolbar } from "../controls.js";
import { h } from "../dom.js";
import { createRegion, renderNoResults, renderPagedGrid } from "../states.js";
import { formatDate, formatQuantity } from "../format.js";

const MAX_EVENTS = 1000;
const PAGE_SIZE = 10;
const SIZES = [["", "Any"], ["small", "Small"], ["medium", "Medium"], ["large", "Large"]];

export function renderEventsView(values) {
  const getQuery = () => ({ ...getFilters(values), size: values.size, name: values.name, min_channels: values.single ? 1 : 2, all_channels: true });
  const days = createRegion(async () => {
    const { rows } = await get("events", { ...getQuery(), limit: MAX_EVENTS });
    const explanation = `An event is an object that is seen more than once${values.single ? "" : ", on more than one channel"}, in pictures that have times.`;
    if (!rows.length) return renderNoResults(values, values.name ? `No event is called “${values.name}”` : "No events", explanation);
    const byDay = [...Map.groupBy(rows, (row) => row.first.slice(0, 10))].sort(([a], [b]) => b.localeCompare(a));
    const channelNote = values.channel && h("p.count.soft.small", null, `Seen on ${values.channel}, and counted over all channels.`);
    return [channelNote, renderFilterNote({ ...values, channel: null }), await Promise.all(byDay.map(renderDay))];
  });
  const toolbar = new Toolbar(values, days.load);
  return [
    renderHeading("Events", "What spread across channels, by the day it was first seen. The strongest come first.", renderDownloadMenu({
      "The list (CSV)": () => ["events", { ...getQuery(), format: "csv" }],
      "Report (HTML)": () => ["events", { ...getQuery(), format: "report" }],
    })),
    toolbar.render(toolbar.renderTextInput("name", "Find by name"), toolbar.renderSelect("size", "Size", SIZES), toolbar.renderCheckbox("single", "On one channel too")),
    days,
  ];
}

async function renderDay([name, rows]) {
  const getPage = (offset) => ({ rows: rows.slice(offset, offset + PAGE_SIZE), next: offset + PAGE_SIZE < rows.length ? offset + PAGE_SIZE : null });
  return h("section.day", null,
    h("header", null,
      h("h2", null, formatDate(name)),
      h("p.soft.small", null, `${formatDate(name, { weekday: "long" }).split(/[, ]/)[0]} · ${formatQuantity(rows.length, "event")}`)),
    h("div", null, await renderPagedGrid(h("div.grid.gallery"), getPage, renderObjectCard, () => null, name)));
}
