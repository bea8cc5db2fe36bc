// Reads and builds routes. The URL's fragment, `#/path?name=value`, determines what a view shows.

/** Build a path from a template literal, URL-encoding each value as one path segment. */
export const encodePath = (strings, ...values) =>
  String.raw(strings, ...values.map(encodeURIComponent));

/**
 * Append `query` to `path` as a query string, repeating the parameter for each element of an array.
 * `null` and `undefined` are omitted. An empty string is sent: the API reads it as "has no value".
 */
export function appendQuery(path, query = {}) {
  const pairs = Object.entries(query).flatMap(([name, values]) =>
    [values ?? []].flat().map((value) => [name, value]),
  );
  return pairs.length ? `${path}?${new URLSearchParams(pairs)}` : path;
}

/** Build the `href` of the view at `path`, with the parameters in `query`. */
export const buildHref = (path, query) => `#${appendQuery(path, query)}`;

/** Return the `path` and `query` in the URL's fragment. A repeated parameter becomes an array. */
export function getCurrentRoute() {
  const [path, ...queryParts] = location.hash.slice(1).split("?");
  const parameters = new URLSearchParams(queryParts.join("?"));
  const getValue = (name) =>
    parameters.getAll(name).length > 1 ? parameters.getAll(name) : parameters.get(name);
  const query = Object.fromEntries([...parameters.keys()].map((name) => [name, getValue(name)]));
  return { path: path || "/", query };
}

/** Build the `href` of the current view's first page, with `changes` merged into its query. */
export function buildCurrentHref(changes) {
  const { path, query } = getCurrentRoute();
  return buildHref(path, { ...query, cursor: null, ...changes });
}

/** Navigate to the current view's first page, with `changes` merged into its query. */
export const updateQuery = (changes) => location.assign(buildCurrentHref(changes));

/** Match `path` against a pattern such as `/rules/:name`, and return its parameters or `null`. */
export function matchPath(pattern, path) {
  const match = path.match(`^${pattern.replace(/:(\w+)/g, "(?<$1>[^/]+)")}$`);
  if (!match) return null;
  const parameters = Object.entries(match.groups ?? {});
  return Object.fromEntries(parameters.map(([name, value]) => [name, decodeURIComponent(value)]));
}

/** Build the `href` of a thread's conversation. */
export const buildThreadHref = (workspaceId, threadId) =>
  buildHref(encodePath`/workspaces/${workspaceId}/threads/${threadId}`);

/** Build the `href` of an artifact's diff. `versions` is `{ to, from?, proposed? }`. */
export const buildDiffHref = (workspaceId, artifactId, versions) =>
  buildHref(encodePath`/workspaces/${workspaceId}/artifacts/${artifactId}`, versions);
