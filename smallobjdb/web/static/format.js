// Formatting of numbers, times and names. Times stay in the store's time zone, as the API returns them.

export const formatNumber = (value) => value.toLocaleString("en");
export const formatQuantity = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
export const joinWithDots = (...parts) => parts.filter(Boolean).join(" · ");
export const getTitle = (object) => object.name ?? object.suggested_name ?? `Object ${object.object}`;
export const isSuggested = (object) => object.name == null && object.suggested_name != null;
export const formatPercent = (value, digits = value < 0.01 ? 2 : 1) => `${+(100 * value).toFixed(digits)}%`;
export const getFileName = (path) => path.split(/[\\/]/).pop();
export const formatTime = (iso) => iso.slice(11, 19);
export const formatDateTime = (iso) => iso && `${formatDate(iso)}, ${formatTime(iso)}`;

export function formatDate(iso, options = {}) {
  const style = { day: "numeric", month: "short", year: "numeric", timeZone: "UTC", ...options };
  return new Date(iso.slice(0, 10)).toLocaleDateString("en-GB", style);
}

export const addDays = (iso, days = 1) => new Date(Date.parse(iso) + days * 864e5).toISOString().slice(0, 10);

export const formatSource = (row) => row.channel ?? `${getFileName(row.path)}${row.page ? `, page ${row.page}` : ""}`;
export const formatStart = (row) => formatDateTime(row.time) ?? (row.start == null ? null : formatPosition(row.start));

/** The clock at the end of a span, in the zone of its start. */
export function formatEnd({ time, start, end }) {
  if (!time) return formatPosition(end);
  return formatTime(new Date(Date.parse(time.replace(/[+-][\d:]+$/, "Z")) + Math.round(1000 * (end - start))).toISOString());
}

/** Values near 1 get more digits, and none is rounded up to 100%. */
export function formatConfidence(confidence) {
  const scale = confidence < 0.99 ? 1 : confidence < 0.999 ? 10 : 100;
  return confidence > 0.9999 ? ">99.99%" : `${Math.floor(100 * scale * confidence + 1e-6) / scale}%`;
}

/** Such as "north, 2 Mar 2026". An address may also give a time or an age, which is shown as it is. */
export function formatFilters({ channel, since, until }) {
  const formatBound = (text, dayOffset) => text && (/^\d{4}-\d\d-\d\d$/.test(text) && Date.parse(text) ? formatDate(addDays(text, dayOffset)) : text);
  const [first, last] = [formatBound(since, 0), formatBound(until, -1)];
  const dates = first && last ? (first === last ? first : `${first} to ${last}`) : first ? `${first} and later` : last && `${last} and earlier`;
  return [channel, dates].filter(Boolean).join(", ");
}

export function formatDuration(seconds) {
  if (seconds < 10) return `${+seconds.toFixed(seconds < 0.1 ? 2 : 1)} s`;
  const roundedSeconds = Math.round(seconds);
  const [hours, minutes] = [Math.floor(roundedSeconds / 3600), Math.floor(roundedSeconds / 60) % 60];
  return hours ? `${formatNumber(hours)} h ${minutes} min` : minutes ? `${minutes} min ${roundedSeconds % 60} s` : `${roundedSeconds} s`;
}

/** Format an offset in a recording as H:MM:SS. */
export function formatPosition(seconds) {
  const padField = (value) => String(Math.floor(value) % 60).padStart(2, "0");
  return `${Math.floor(seconds / 3600)}:${padField(seconds / 60)}:${padField(seconds)}`;
}

export function formatBytes(count) {
  const power = Math.min(Math.floor(Math.log10(Math.max(count, 1)) / 3), 4);
  return `${+(count / 1000 ** power).toPrecision(3)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}
