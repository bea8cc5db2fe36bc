// Runs the whole workflow with the generated TypeScript types, and prints a JSON summary.

import createClient from "openapi-fetch";
import type { components, paths } from "./evalr.js";

type Schemas = components["schemas"];
type Payload = { schema: Record<string, unknown>; envelopes: Record<string, unknown>[] };

declare const process: { env: Record<string, string>; stdin: AsyncIterable<Uint8Array<ArrayBuffer>> };

const api = createClient<paths>({
  baseUrl: process.env.EVALR_URL,
  headers: { Authorization: `Bearer ${process.env.EVALR_API_KEY}` },
});
const chunks = [];
for await (const chunk of process.stdin) chunks.push(chunk);
const payload: Payload = JSON.parse(await new Blob(chunks).text());

/** Return the data of a response, or throw its error. */
async function unwrapResponse<T>(request: Promise<{ data?: T; error?: Schemas["ProblemDetails"] }>): Promise<T> {
  const { data, error } = await request;
  if (data === undefined) throw new Error(error?.detail);
  return data;
}

/** Wait until a job succeeds, and return it. */
async function waitForJob({ id }: Schemas["Job"]) {
  const job = await unwrapResponse(api.GET("/jobs/{job_id}", { params: { path: { job_id: id }, query: { wait: 120 } } }));
  if (job.status !== "succeeded") throw new Error(job.error?.detail);
  return job;
}

const buildNameParams = (name: string) => ({ path: { name } });

await unwrapResponse(api.PUT("/feedback-types/{name}", {
  params: buildNameParams("helpfulness"),
  body: { targets: ["turn"], schema: payload.schema },
}));
const receipt = await unwrapResponse(api.POST("/workspaces/{workspace_id}/events", {
  params: { path: { workspace_id: "trips" } },
  body: payload.envelopes,
}));
const measures = await unwrapResponse(api.GET("/measures", {
  params: { query: { workspace: ["trips"], window: "1h", wait: 120 } },
}));

const turnFeedback = { feedback_type: "helpfulness", input: "turn" };
const buildJob = await waitForJob(await unwrapResponse(api.POST("/datasets", { body: { name: "rated", ...turnFeedback } })));
const exportedText = await unwrapResponse(api.GET("/datasets/{name}/export", { params: buildNameParams("rated"), parseAs: "text" }));
const importJob = await waitForJob(await unwrapResponse(api.POST("/datasets/{name}/import", {
  params: { ...buildNameParams("copy"), query: { feedback_type: "helpfulness" } },
  body: exportedText,
  bodySerializer: (text) => text,
})));

await unwrapResponse(api.PUT("/judges/{name}", {
  params: buildNameParams("constant"),
  body: { kind: "expression", fields: { rating: "4" }, ...turnFeedback },
}));
await unwrapResponse(api.PUT("/rules/{name}", { params: buildNameParams("all"), body: { judges: ["constant"], since: "2000-01-01" } }));
const verdicts = await unwrapResponse(api.GET("/verdicts", { params: { query: { limit: 1, wait: 120 } } }));

const job = await waitForJob(await unwrapResponse(api.POST("/experiments", {
  params: { header: { "Idempotency-Key": "once" } },
  body: {
    name: "new",
    dataset: "rated",
    candidate: { kind: "remote", endpoint: "chat-app", name: "new-prompt" },
    judges: ["constant"],
  },
})));
const experiment = await unwrapResponse(api.GET("/experiments/{experiment_id}", {
  params: { path: { experiment_id: job.resource!.split("/").at(-1)! } },
}));

// @ts-expect-error The types are not `any`: `judges` is required.
const _ruleWithoutJudges: Schemas["RuleRequest"] = {};

console.log(JSON.stringify({
  accepted_count: receipt.accepted,
  completion_rate: measures.completion.people.rate,
  example_count: buildJob.result?.examples,
  is_same_version: importJob.result?.version === buildJob.result?.version,
  rating: verdicts.items[0].value.rating,
  completed_count: experiment.counts.completed,
  mean_score: experiment.scores[0].mean,
  error_code: (await api.GET("/rules/{name}", { params: buildNameParams("missing") })).error?.code,
}));
