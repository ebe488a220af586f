// The store: its size, what each channel has for each day, and the files that failed.

import { buildSearchUrl, buildViewUrl, getFilters } from "../navigation.js";
import { get, server } from "../api.js";
import { renderDownloadMenu, renderFacts, renderHeading, renderSection, renderTable, Toolbar } from "../controls.js";
import { h, toPercent } from "../dom.js";
import { createRegion, renderNoResults } from "../states.js";
import { addDays, formatBytes, formatDate, formatDateTime, formatDuration, formatNumber, formatQuantity, formatTime, getFileName, joinWithDots } from "../format.js";

const MAX_ROWS = 1000;
const MAX_EXPANDED_PROBLEMS = 5; // A longer list of outages and failures starts collapsed.
const DAY_SECONDS = 86_400;
const OUTAGE_CAUSES = { unread: "unreadable", lost: "missing from the recording", black: "black picture", frozen: "frozen picture" };

export async function renderStoreView(values) {
  const info = await get("info");
  const [days, failed] = [createRegion(() => renderCalendar(values)), createRegion(() => renderFailures(values))];
  return [
    renderHeading("Store", `What has been ingested. Times are in ${info.settings.timezone}.`, h("a.button", { href: "openapi.json" }, "API description"), renderDownloadMenu({
      "By day and channel (CSV)": () => ["holdings", { ...getFilters(values), format: "csv" }],
      "Every file (CSV)": () => ["list", { ...getFilters(values), format: "csv" }],
      "Files that failed (CSV)": () => ["failures", { ...buildFailureQuery(values), format: "csv" }],
    })),
    h("div.panel", null, renderFacts("figures", {
      Pictures: formatNumber(info.pictures),
      Files: formatNumber(info.sources),
      Channels: formatNumber(server.channels.length),
      Features: formatNumber(info.features),
      "On disk": formatBytes(info.bytes),
      Shards: info.shards > 1 && formatNumber(info.shards),
    })),
    renderSection("By day and channel", new Toolbar(values, () => [days, failed].forEach((region) => region.load())).render(), days),
    renderSection("Files that failed", failed),
  ];
}

async function renderCalendar(values) {
  const { rows, next } = await get("holdings", { ...getFilters(values), limit: MAX_ROWS });
  const byDay = Map.groupBy(rows, (row) => row.day);
  // The first and the last day that were asked for show even if no channel has anything on them.
  for (const [date, dayOffset] of [[values.since, 0], [values.until, -1]]) {
    const name = next == null && /^\d{4}-\d\d-\d\d$/.test(date) && addDays(date, dayOffset);
    if (name && !byDay.has(name)) byDay.set(name, []);
  }
  const datedChannels = rows.filter((row) => row.day).map((row) => row.channel);
  const channels = values.channel ? [values.channel] : [...new Set([...server.channels, ...datedChannels])].sort();
  if (!byDay.size || !(channels.length || rows.length)) return renderNoResults(values, "Nothing here", "Add pictures with ", h("code", null, "smallobjdb ingest"), ".");
  const days = [...byDay].sort(([a], [b]) => (b ?? "").localeCompare(a ?? ""));
  const partialDay = next != null && days.length > 1 && days.pop()[0]; // The page may end in the middle of a day.
  const hours = [0, 6, 12, 18].map((hour) => h("span", { style: { left: toPercent(hour / 24) } }, `${hour}:00`.padStart(5, "0")));
  return [
    h("div.panel.calendar", null,
      channels.length > 0 && h("div.line.scale.soft", null, h("div.dates", null, hours)),
      days.map(([name, dayRows], index) => [renderMissingDays(name, days[index - 1]?.[0]), renderDay(name, dayRows, channels)])),
    partialDay && h("a.button.more", { href: buildViewUrl("store", { until: addDays(partialDay) }) }, "Earlier days"),
  ];
}

function renderMissingDays(earlier, later) {
  const count = earlier && later ? Math.round((Date.parse(later) - Date.parse(earlier)) / 864e5) - 1 : 0;
  return count > 0 && h("p.missing.small", null, `${formatQuantity(count, "day")} with nothing`);
}

function renderDay(name, dayRows, channels) {
  const lines = name ? channels.map((channel) => dayRows.find((row) => row.channel === channel) ?? { channel }) : dayRows;
  return h("div.date", null, h("h3", null, name ? formatDate(name) : "No date"), h("div", null, lines.map((row) => renderChannelRow(name, row))));
}

function renderChannelRow(name, { channel, pictures, seconds, stretches: timeRanges = [], outages = [], failures = [] }) {
  const toDayFraction = (iso) => iso.startsWith(name) ? Date.parse(`1970-01-01T${formatTime(iso)}Z`) / 1000 / DAY_SECONDS : 1;
  const renderMark = (kind, start, end, title) =>
    h(`i.${kind}`, { title, style: { left: toPercent(toDayFraction(start)), width: toPercent(Math.max(toDayFraction(end) - toDayFraction(start), 0)) } });
  const formatSpan = (start, end) => `${formatTime(start)} to ${formatTime(end)}`;
  const problems = [
    ...outages.map(({ start, end, cause }) => ({
      kind: cause === "not recorded" ? "unrecorded" : "outage", start, end, text: `${formatSpan(start, end)}: ${OUTAGE_CAUSES[cause] ?? cause}`,
    })),
    ...failures.map(({ time, path, cause }) => ({
      kind: "failure", start: time, end: time, text: `${time ? `${formatTime(time)}: ` : ""}${getFileName(path)} failed: ${cause}`,
    })),
  ].sort((a, b) => Date.parse(a.start) - Date.parse(b.start));
  const problemList = h("ul", null, problems.map(({ kind, text }) => h(kind === "unrecorded" ? "li.soft" : "li.problem", null, text)));
  const summary = joinWithDots(outages.length && formatQuantity(outages.length, "outage"), failures.length && formatQuantity(failures.length, "failed file"));
  const href = buildSearchUrl({ channel, since: name, until: name && addDays(name) });
  return h("div.line.small", null,
    h("span.cut", null, channel ?? "No channel"),
    h("div.track", null,
      timeRanges.map(([start, end]) => renderMark("seen", start, end, formatSpan(start, end))),
      problems.map(({ kind, start, end, text }) => start && renderMark(kind, start, end, text))),
    pictures || seconds
      ? h("span.soft", null, h("a", { href }, formatQuantity(pictures, "picture")), joinWithDots(" ", seconds && formatDuration(seconds)))
      : h("span.problem", null, "Nothing"),
    problems.length > 0 && h("details.problems", { open: problems.length <= MAX_EXPANDED_PROBLEMS }, h("summary", null, summary), problemList));
}

const buildFailureQuery = (values) => ({ ...getFilters(values), undated: true, partial: true });

async function renderFailures(values) {
  const { rows, next } = await get("failures", { ...buildFailureQuery(values), limit: MAX_ROWS });
  if (!rows.length) return h("p.panel.soft", null, "None.");
  const hasUndated = (values.since || values.until) && rows.some((row) => !row.time);
  return [
    renderTable(["File", "Cause", "Channel", "Time", "Tried"], rows.map((row) => [row.path, row.cause, row.channel, formatDateTime(row.time) ?? "Unknown", formatDateTime(row.tried)])),
    hasUndated && h("p.soft.small", null, "A file whose time is unknown is listed for all dates."),
    next != null && h("p.soft.small", null, "There are more, and the download has them all."),
  ];
}
