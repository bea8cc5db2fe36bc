// The list of datasets, and links to a dataset from other views.

import { fetchJson } from "../api.js";
import {
  PAGE_SIZE,
  renderCard,
  renderCurlCommand,
  renderEmptyState,
  renderHeading,
  renderLink,
  renderMutedText,
  renderNote,
  renderPagination,
  renderTable,
} from "../components.js";
import { formatInteger, formatTimestamp } from "../format.js";
import { buildHref, encodePath } from "../router.js";

/** Build the `href` of the dataset version and split that a measurement or an experiment ran on. */
export const buildDatasetHref = ({ dataset, dataset_version: version, split }, extraQuery) =>
  buildHref(encodePath`/datasets/${dataset}`, { version, split, ...extraQuery });

/** Render a link to the dataset version and split of `run`, a measurement or an experiment. */
export const renderDatasetLink = (run) =>
  renderLink(buildDatasetHref(run), run.dataset, run.split && ` (${run.split})`);

const formatSplitSizes = ({ splits }) =>
  Object.entries(splits)
    .map(([split, size]) => `${formatInteger(size)} ${split}`)
    .join(" · ");

async function renderDatasetList({ query }) {
  const page = await fetchJson("/datasets", { cursor: query.cursor, limit: PAGE_SIZE });
  const heading = renderHeading("Datasets", {
    description: "Examples from the logs or from files, for measuring judges and replaying turns.",
  });
  if (!page.items.length) {
    const recipe = { name: "rated", feedback_type: "task_completion", input: "transcript" };
    const hint = "To make one of the threads that people have rated:";
    const command = renderCurlCommand("POST", "/datasets", recipe);
    return [heading, renderEmptyState("No datasets yet", hint, command)];
  }
  const columns = {
    Dataset: ({ name, version }) => [
      renderLink(buildHref(encodePath`/datasets/${name}`), name),
      renderNote(version),
    ],
    Feedback: (dataset) => dataset.feedback_type ?? renderMutedText("unrated"),
    Input: (dataset) => dataset.input.name ?? renderMutedText("a file's columns"),
    Made: (dataset) => formatTimestamp(dataset.created_at),
    "Examples #": (dataset) => [
      formatInteger(dataset.examples),
      renderNote(formatSplitSizes(dataset)),
    ],
  };
  return [heading, renderCard(null, {}, renderTable(page.items, columns), renderPagination(page))];
}

export default { path: "/datasets", render: renderDatasetList };
