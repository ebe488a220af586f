// The HTTP API client and image URLs.

import { appendQuery } from "./navigation.js";
import { h } from "./dom.js";

// The login redirect delivers the session key, which the API requires in addition to the cookie: see access.py.
const deliveredKey = new URLSearchParams(location.search).get("session");
if (deliveredKey) {
  localStorage.setItem("session", deliveredKey);
  history.replaceState(history.state, "", location.pathname + location.hash);
}

export const getSessionKey = () => localStorage.getItem("session");

/** Build the authenticated URL of an API route. `path` may already have a query string. */
export function buildApiUrl(path, values = {}) {
  const url = appendQuery(`api/${path}`, values);
  return `${url}${url.includes("?") ? "&" : "?"}session=${getSessionKey()}`;
}

const STALE_STATUS = 412; // An object on this page has been merged since the page was loaded.
const RETRYABLE_STATUSES = new Set([408, 409, 429, 502, 503, 504]);

/** A failed request. `status` is null if the server did not respond. */
class ApiError extends Error {
  constructor(message, status = null) {
    super(message);
    this.isRetryable = status == null || RETRYABLE_STATUSES.has(status);
  }
}

async function sendRequest(path, values, options) {
  const response = await fetch(buildApiUrl(path, values), options).catch(() => {
    throw new ApiError("The server does not answer. Is it still running?");
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  if (response.status === STALE_STATUS) dispatchEvent(new Event("storechange"));
  throw new ApiError(error ?? `The server failed, with status ${response.status}.`, response.status);
}

async function sendGetRequest(path, values = {}) {
  if (Date.parse(values.since) >= Date.parse(values.until)) throw new Error("“From” is later than “To”, so no day lies between them.");
  return sendRequest(path, values);
}

const parseJson = (response) => response.json();

export const get = (path, values) => sendGetRequest(path, values).then(parseJson);
export const uploadFile = (file) => sendRequest("uploads", {}, { method: "POST", body: file }).then(parseJson);

export function post(path, content) {
  return sendRequest(path, {}, { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(content) }).then(parseJson);
}

/** Download a file. It is fetched first, so that an error can be shown in the page. */
export async function downloadFile(path, values) {
  const response = await sendGetRequest(path, values);
  const name = decodeURIComponent(response.headers.get("content-disposition").split("''")[1]);
  const href = URL.createObjectURL(await response.blob());
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** The response of GET /api/server, refreshed for each view. */
export const server = {};

export const buildImageUrl = ({ picture, box }, side) => buildApiUrl(`pictures/${picture}/image`, { box, side });

export function buildCropUrl({ picture, box }, side, seek = false) {
  return buildApiUrl(`pictures/${picture}/crop`, { box, side, shape: 1.5, seek: String(seek) });
}
