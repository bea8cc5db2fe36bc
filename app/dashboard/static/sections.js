// The route table. A section is a tab for API keys with its `scope`, and opens on its first view.
//
// A view is `{ path, render, refreshSeconds? }`. `render` receives the path's `:parameters` and the
// `query`, and returns elements. It is called again every `refreshSeconds` (never, if that is 0),
// and more often while one of its elements has the attribute `data-live`.

import artifactDiffView from "./views/artifact-diff.js";
import datasetView from "./views/dataset.js";
import datasetsView from "./views/datasets.js";
import experimentView from "./views/experiment.js";
import experimentsView from "./views/experiments.js";
import judgeView from "./views/judge.js";
import judgesView from "./views/judges.js";
import measurementView from "./views/measurement.js";
import measuresView from "./views/measures.js";
import reviewView from "./views/review.js";
import reviewsView from "./views/reviews.js";
import revisionsView from "./views/revisions.js";
import ruleView from "./views/rule.js";
import rulesView from "./views/rules.js";
import threadView from "./views/thread.js";
import threadsView from "./views/threads.js";

export const SECTIONS = [
  {
    name: "Measures",
    scope: "read",
    views: [measuresView, threadsView, revisionsView, threadView, artifactDiffView],
  },
  { name: "Rules", scope: "read", views: [rulesView, ruleView] },
  { name: "Judges", scope: "read", views: [judgesView, judgeView, measurementView] },
  { name: "Datasets", scope: "read", views: [datasetsView, datasetView] },
  { name: "Experiments", scope: "read", views: [experimentsView, experimentView] },
  { name: "Reviews", scope: "review", views: [reviewsView, reviewView] },
];
