// The progress or the error of the background job of a run: a measurement or an experiment.

import { fetchJson } from "../api.js";
import { renderApiMessage, renderClientError, renderNote } from "../components.js";
import { h } from "../dom.js";
import { formatRatio } from "../format.js";
import { encodePath } from "../router.js";

/** Return whether a run is queued or running. */
export const isInProgress = ({ status }) => ["queued", "running"].includes(status);

/** Render a progress bar. Its `data-live` attribute makes the view refresh more often. */
export function renderProgressBar(doneCount, total) {
  return h(
    "div",
    { "data-live": true },
    h("progress", { value: total && doneCount, max: total, "aria-label": "Progress" }),
    renderNote(total ? formatRatio(doneCount, total) : "Starting"),
  );
}

/** Fetch and render a run's progress or error. Returns `null` if it succeeded or was cancelled. */
export async function renderJobStatus(run) {
  if (!isInProgress(run) && run.status !== "failed") return null;
  return fetchJson(encodePath`/jobs/${run.job_id}`).then(renderJob, renderClientError);
}

function renderJob({ error, progress }) {
  if (!error) return h("section.card", renderProgressBar(progress.done, progress.total));
  return h(
    "section.card.error-card",
    h("h2", "It stopped early"),
    h("p", renderApiMessage(error.detail)),
  );
}
