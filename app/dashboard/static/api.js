// Stores the API key and sends requests with it. URLs are relative, so a proxy may add a prefix.

import { h } from "./dom.js";
import { appendQuery } from "./router.js";

const STORAGE_KEY = `evalr-key ${location.pathname}`;
const OBJECT_URL_LIFETIME_MS = 60_000;

/** Return the API key in `localStorage`, or `null` if the user is signed out. */
export const getApiKey = () => localStorage.getItem(STORAGE_KEY);

/** Store `apiKey` in `localStorage`, without surrounding whitespace. */
export const storeApiKey = (apiKey) => localStorage.setItem(STORAGE_KEY, apiKey.trim());

/** Remove the API key from `localStorage`. */
export const removeApiKey = () => localStorage.removeItem(STORAGE_KEY);

/** A failed request. `message` is the API's `detail`, and `status` is 0 if no response arrived. */
export class ApiError extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

/**
 * Send an authenticated request and return its `Response`. `options` are passed to `fetch`.
 * Throws an `ApiError` on a network error or an error status.
 */
export async function sendRequest(path, query, options = {}) {
  // `fetch` throws on a header outside Latin-1. Replace such characters, so that the API rejects
  // the key like any other invalid key.
  const headers = { Authorization: `Bearer ${getApiKey()?.replace(/[^ -~]/g, "?")}` };
  const response = await fetch(`.${appendQuery(path, query)}`, {
    headers,
    cache: "no-store",
    ...options,
  }).catch(() => {
    throw new ApiError(0, "The service does not answer.");
  });
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  throw new ApiError(response.status, problem.detail ?? `The answer was ${response.status}.`);
}

/** Send a GET request and return the parsed JSON body. */
export const fetchJson = async (path, query) => (await sendRequest(path, query)).json();

/** Fetch every page of a list and return all items. Use it only for lists known to be short. */
export async function fetchAllItems(path, query) {
  const items = [];
  let cursor = null;
  do {
    const page = await fetchJson(path, { ...query, cursor });
    items.push(...page.items);
    cursor = page.next_cursor;
  } while (cursor);
  return items;
}

/**
 * Download the response of a GET request as `filename`. The body passes through a `Blob`, because
 * a link cannot send the `Authorization` header.
 */
export async function downloadFile(filename, path, query) {
  const response = await sendRequest(path, query);
  const url = URL.createObjectURL(await response.blob());
  h("a", { href: url, download: filename }).click();
  setTimeout(() => URL.revokeObjectURL(url), OBJECT_URL_LIFETIME_MS);
}
