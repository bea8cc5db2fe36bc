// The view of one dataset version or, with the parameter `example`, of one of its examples.

import { fetchJson } from "../api.js";
import {
  PAGE_SIZE,
  renderCard,
  renderDetails,
  renderDownloadButton,
  renderFields,
  renderHeading,
  renderLink,
  renderPagination,
  renderProperties,
  renderTable,
  renderTabs,
  renderUserText,
} from "../components.js";
import { renderSelect } from "../controls.js";
import { h } from "../dom.js";
import { capitalizeText, formatInteger, formatJson, formatTimestamp } from "../format.js";
import { buildCurrentHref, buildHref, buildThreadHref, encodePath } from "../router.js";

const MAX_EXCERPT_LENGTH = 140;

async function renderDataset({ name, query }) {
  const datasetPath = encodePath`/datasets/${name}`;
  const dataset = await fetchJson(datasetPath, { version: query.version });
  if (query.example) {
    const examplePath = datasetPath + encodePath`/examples/${query.example}`;
    return renderExample(name, await fetchJson(examplePath, { version: dataset.version }));
  }
  const selection = { version: dataset.version, split: query.split };
  const [versions, page] = await Promise.all([
    fetchJson(`${datasetPath}/versions`, { limit: PAGE_SIZE }),
    fetchJson(`${datasetPath}/examples`, { ...selection, cursor: query.cursor, limit: PAGE_SIZE }),
  ]);
  const versionOptions = versions.items.map(({ version, created_at: createdAt }) => [
    version,
    `${formatTimestamp(createdAt)} · ${version}`,
  ]);
  const renderExportButton = (label, format) =>
    renderDownloadButton(label, `${name}.${format}`, `${datasetPath}/export`, {
      ...selection,
      format,
    });
  const splitLabels = Object.entries(dataset.splits).map(([split, size]) => [
    split,
    `${capitalizeText(split)} ${formatInteger(size)}`,
  ]);
  const columns = {
    Input: (example) =>
      renderLink(
        buildCurrentHref({ example: example.id, cursor: query.cursor }),
        formatExcerpt(example),
      ),
    "People's verdict": (example) => renderFields(example.verdict),
    Split: (example) => example.split,
  };
  const source = dataset.recipe ? "from the logs" : "from a file";
  return [
    renderHeading(name, {
      backLink: { text: "Datasets", href: buildHref("/datasets") },
      aside: h(
        "div.row.compact",
        renderSelect("Version", "version", versionOptions, dataset.version),
        renderExportButton("Download CSV", "csv"),
        renderExportButton("Download JSON Lines", "jsonl"),
      ),
    }),
    renderCard(
      null,
      {},
      renderProperties({
        Examples: formatInteger(dataset.examples),
        Feedback: dataset.feedback_type ?? "Unrated",
        Input: dataset.input.name ?? "A file's columns",
        Made: `${formatTimestamp(dataset.created_at)}, ${source}`,
      }),
      dataset.recipe &&
        renderDetails(
          "The request that builds it again",
          renderUserText(formatJson(dataset.recipe)),
        ),
    ),
    renderCard(
      "Examples",
      { aside: renderTabs("split", { "": "All", ...Object.fromEntries(splitLabels) }) },
      renderTable(page.items, columns),
      renderPagination(page),
    ),
  ];
}

/** Return the first non-empty string in an example's input, or else its id, truncated. */
function formatExcerpt({ id, input }) {
  const text = Object.values(input).find((value) => value && typeof value === "string") ?? id;
  return text.length > MAX_EXCERPT_LENGTH ? `${text.slice(0, MAX_EXCERPT_LENGTH)}…` : text;
}

function renderExample(datasetName, example) {
  const { workspace_id: workspaceId, thread_id: threadId } = example.metadata;
  return [
    renderHeading(`Example ${example.id}`, {
      backLink: { text: datasetName, href: buildCurrentHref({ example: null }) },
      description: `In the ${example.split} split`,
      aside:
        workspaceId &&
        threadId &&
        renderLink(buildThreadHref(workspaceId, threadId), "Open its thread"),
    }),
    h(
      "div.with-aside",
      renderCard("Input", {}, h("div.stacked", renderFields(example.input))),
      renderCard("People's verdict", {}, renderFields(example.verdict)),
    ),
  ];
}

export default { path: "/datasets/:name", render: renderDataset, refreshSeconds: 0 };
