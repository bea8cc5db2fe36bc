// The page that replaces the overview until the first log arrives.

import { renderCodeBlock, renderHeading, renderLink } from "../components.js";
import { h } from "../dom.js";

const renderSetupOption = (title, description, code) =>
  h("li", h("h2", title), h("p.muted", description), renderCodeBlock(code));

/** Render instructions for sending a first log, with this service's URL in the examples. */
export function renderWelcomePage() {
  const url = new URL(".", location.href).href.replace(/\/$/, "");
  const connectorLines = [
    "from evalr_connector import Connector",
    "",
    `connector = Connector(workspaces, url="${url}", api_key=key)`,
    "runner = Runner(agent, app=deps, evaluators=[connector])",
    "async with connector:  # in the application's lifespan",
    "    ...",
  ];
  const uploadLines = [
    `curl ${url}/workspaces/WORKSPACE/events \\`,
    '  -H "Authorization: Bearer $EVALR_API_KEY" --data-binary @events.json',
  ];
  return [
    renderHeading("No logs have arrived yet", {
      description: [
        "The measures appear here as soon as one does. ",
        renderLink("docs", "The API's reference"),
      ],
    }),
    h(
      "ul.card.setup-options",
      { "data-live": true },
      renderSetupOption(
        "Connect your application",
        "With a key that has the scope ingest, it sends its history and then each turn as it ends.",
        connectorLines.join("\n"),
      ),
      renderSetupOption(
        "Or send a log that you have",
        "The file is what artifactr's GET /workspaces/{id}/events gives.",
        uploadLines.join("\n"),
      ),
      renderSetupOption(
        "Or look around first",
        "The demo runs apart from this service, with simulated people and a scripted agent.",
        "evalr-server demo",
      ),
    ),
  ];
}
