// The overview's breakdown: the measures by workspace, agent, artifact kind or label value.

import { fetchJson } from "../api.js";
import {
  renderCard,
  renderLink,
  renderMutedText,
  renderNote,
  renderTable,
  renderTabs,
} from "../components.js";
import { renderInput } from "../controls.js";
import { h } from "../dom.js";
import { capitalizeText, formatIdentifier, formatRatio } from "../format.js";
import { buildRateColumns } from "../rates.js";
import { buildCurrentHref, encodePath, updateQuery } from "../router.js";

const DIMENSIONS = ["workspace", "agent", "artifact_kind"];
const LABEL_PREFIX = "label:";
const MAX_ROWS = 50;
const MAX_LABEL_TABS = 4;

/**
 * Fetch and render the breakdown by `query.by`, which defaults to the first recent label, or else
 * the workspace. Of more than `MAX_ROWS` groups, those with the most threads are shown.
 */
export async function renderBreakdown(query, filters, workspaces) {
  const labelDimensions = (await fetchRecentLabelNames(workspaces)).map(
    (name) => LABEL_PREFIX + name,
  );
  const dimension = query.by ?? labelDimensions[0] ?? "workspace";
  const { items: groups } = await fetchJson("/measures/breakdown", { ...filters, by: dimension });
  const labelName = dimension.startsWith(LABEL_PREFIX)
    ? dimension.slice(LABEL_PREFIX.length)
    : null;
  const getGroupFilter = ({ value }) =>
    labelName
      ? { label: [filters.label ?? [], `${labelName}:${value ?? ""}`].flat() }
      : { [dimension]: value ?? "" };
  const tabLabels = Object.fromEntries(
    [...labelDimensions, ...DIMENSIONS, dimension].map((name) => [name, formatDimension(name)]),
  );
  const labelInput = renderInput(
    "Another label",
    "by",
    "",
    { placeholder: "Another label…", size: 12 },
    (name) => name && updateQuery({ by: LABEL_PREFIX + name }),
  );
  const columns = {
    [formatDimension(dimension)]: (group) =>
      renderLink(buildCurrentHref(getGroupFilter(group)), group.value ?? renderMutedText("none")),
    ...buildRateColumns((group) => ({ ...filters, ...getGroupFilter(group) })),
  };
  const isTruncated = groups.length > MAX_ROWS;
  const rows = isTruncated
    ? groups.toSorted((a, b) => countThreads(b) - countThreads(a)).slice(0, MAX_ROWS)
    : groups;
  return renderCard(
    "Side by side",
    { aside: h("div.row.compact", renderTabs("by", tabLabels, dimension), labelInput) },
    renderTable(rows, columns, "Nothing happened in this period."),
    isTruncated &&
      renderNote(`These are the ${formatRatio(MAX_ROWS, groups.length)} with the most threads.`),
  );
}

const formatDimension = (name) =>
  capitalizeText(DIMENSIONS.includes(name) ? formatIdentifier(name) : name.replace(":", ": "));

const countThreads = ({ drop_off: dropOff }) =>
  dropOff.dropped + dropOff.continued + dropOff.pending;

/** Fetch the label names on the latest turns of the most recently active workspace. */
async function fetchRecentLabelNames(workspaces) {
  const [latestWorkspace] = workspaces.toSorted(
    (a, b) => new Date(b.newest_at) - new Date(a.newest_at),
  );
  const { items: turns } = await fetchJson(encodePath`/workspaces/${latestWorkspace.id}/turns`, {
    limit: 10,
  });
  const names = new Set(turns.flatMap((turn) => Object.keys(turn.labels)));
  return [...names].sort().slice(0, MAX_LABEL_TABS);
}
