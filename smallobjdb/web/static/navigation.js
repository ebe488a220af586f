// URL building and history state. Every link includes the channel and date filters, so they persist across views.

export function appendQuery(path, values = {}) {
  const entries = Object.entries(values).filter(([, value]) => value != null && value !== "" && value !== false);
  return entries.length ? `${path}?${new URLSearchParams(entries)}` : path;
}

export const getUrlValues = () => Object.fromEntries(new URLSearchParams(location.hash.split("?")[1]));
export const getFilters = ({ channel, since, until }) => ({ channel, since, until });
export const isFiltered = (values) => Object.values(getFilters(values)).some(Boolean);

export const buildViewUrl = (path, values) => appendQuery(`#/${path}`, { ...getFilters(getUrlValues()), ...values });
export const buildObjectUrl = ({ object }) => buildViewUrl(`objects/${object}`);
export const buildPictureUrl = ({ picture, box }, values) => buildViewUrl(`pictures/${picture}`, { box, ...values });
export const buildAppearanceUrl = (row) => buildPictureUrl(row, { end: row.end });
export const buildSearchUrl = (values) => buildViewUrl("search", values);

const buildCurrentUrl = (values) => appendQuery(location.hash.split("?")[0] || "#/objects", values);

/** Navigate to `url`, and render it again if it is the current one. */
export function navigate(url) {
  if (url === location.hash) dispatchEvent(new Event("hashchange"));
  else location.hash = url;
}

/** Give the links under `element` the current filters. Each link has those that were set when it was rendered. */
export function updateLinkFilters(element) {
  for (const link of element.querySelectorAll('a[href^="#/"]')) {
    const [path, query] = link.hash.slice(2).split("?");
    link.href = buildViewUrl(path, { ...Object.fromEntries(new URLSearchParams(query)), ...getFilters(getUrlValues()) });
  }
}

export const clearFilters = () => navigate(buildCurrentUrl({ ...getUrlValues(), ...getFilters({}) }));

/** The history entry's state: scroll position, list lengths and selected rows. */
export const getViewState = () => history.state ?? {};
export const saveViewState = (changes) => history.replaceState({ ...getViewState(), ...changes }, "");

/** Apply `changes` to `values` and push them to the URL, so that a reload or back navigation restores them. */
export function updateUrlValues(values, changes) {
  const url = buildCurrentUrl(Object.assign(values, changes));
  if (url === location.hash) return;
  saveViewState({ scroll: scrollY });
  history.pushState({ selectedRows: getViewState().selectedRows }, "", url);
  dispatchEvent(new Event("urlchange"));
}
