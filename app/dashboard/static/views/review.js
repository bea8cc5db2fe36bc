// The view in which a reviewer labels a review's items, one at a time.

import { fetchJson, sendRequest } from "../api.js";
import {
  renderBadge,
  renderEmptyState,
  renderError,
  renderHeading,
  renderNote,
} from "../components.js";
import { h } from "../dom.js";
import { formatCount } from "../format.js";
import { buildHref, encodePath } from "../router.js";
import { renderExhibit } from "./review-exhibit.js";
import { focusField, readFormValue, renderFieldsets, selectChoice } from "./review-form.js";
import { renderReviewProgress } from "./reviews.js";

const LEASE_RENEWAL_INTERVAL_MS = 30_000;

const renderButton = (label, shortcut, onclick) =>
  h("button", { type: "button", onclick }, label, shortcut && [" ", h("kbd", shortcut)]);

/**
 * The `<review-session>` element: leases items (a lease is a `hold` in the API) and submits their
 * labels. It has its own state, so its view is never refreshed. Set `review` before attaching it.
 */
class ReviewSession extends HTMLElement {
  review = null;
  #item = null;
  #answeredItems = [];
  #isShowingSkipped = false;
  #isBusy = false;
  #leaseRenewedAt = 0;
  #listenerController = null;

  connectedCallback() {
    this.#listenerController = new AbortController();
    const options = { signal: this.#listenerController.signal };
    addEventListener("keydown", (event) => this.#handleKeydown(event), options);
    addEventListener("pagehide", () => this.#releaseItem(), options);
    for (const eventType of ["keydown", "pointerdown", "scroll"]) {
      addEventListener(eventType, () => this.#renewLease(), options);
    }
    this.#runExclusively(() => this.#loadNextItem());
  }

  disconnectedCallback() {
    this.#listenerController.abort();
    this.#releaseItem();
  }

  async #sendReviewRequest(method, subpath, body, options) {
    const path = encodePath`/reviews/${this.review.id}` + subpath;
    const response = await sendRequest(
      path,
      {},
      { method, body: JSON.stringify(body), ...options },
    );
    return response.json();
  }

  /** Send `action` for an item: "label", "skip", "hold" or "release". */
  #sendItemAction(action, { position, hold }, body = {}, options = {}) {
    const method = action === "label" ? "PUT" : "POST";
    return this.#sendReviewRequest(
      method,
      `/items/${position}/${action}`,
      { hold, ...body },
      options,
    );
  }

  /**
   * Run `operation` and display its error, if any. It is dropped while another one runs, so that a
   * key pressed twice answers only one item.
   */
  async #runExclusively(operation) {
    if (this.#isBusy) return;
    this.#isBusy = true;
    try {
      await operation();
    } catch (error) {
      if (this.#item) this.querySelector(".error-message").textContent = error.message;
      else this.replaceChildren(renderError(error), this.#renderLoadButton("Try again"));
    } finally {
      this.#isBusy = false;
      if (!this.isConnected) this.#releaseItem();
    }
  }

  /** Render a button that loads the next item, from the skipped items if `showSkipped` is set. */
  #renderLoadButton(label, { showSkipped = false } = {}) {
    return renderButton(label, null, () => {
      this.#isShowingSkipped = showSkipped;
      this.#runExclusively(() => this.#loadNextItem());
    });
  }

  async #loadNextItem(errorMessage) {
    this.#item = null;
    const response = await this.#sendReviewRequest("POST", "/next", {
      skipped: this.#isShowingSkipped,
    });
    this.#displayItem(response, errorMessage);
  }

  /** Label or skip the current item, and load the next. A 409 means that its lease was lost. */
  #submitAnswer(action, body) {
    this.#runExclusively(async () => {
      try {
        await this.#sendItemAction(action, this.#item, body);
      } catch (error) {
        if (error.status !== 409) throw error;
        return this.#loadNextItem(
          "That item had gone to someone else, so your answer was not kept.",
        );
      }
      this.#answeredItems.push(this.#item);
      await this.#loadNextItem();
    });
  }

  /** Lease the most recently answered item again, and release the current one. */
  #loadPreviousItem() {
    if (!this.#answeredItems.length) return;
    this.#runExclusively(async () => {
      const response = await this.#sendItemAction("hold", this.#answeredItems.pop());
      await this.#releaseItem();
      this.#displayItem(response);
    });
  }

  /** Return the current item to the queue. Errors are ignored, since the lease expires anyway. */
  async #releaseItem() {
    if (!this.#item) return;
    await this.#sendItemAction("release", this.#item, {}, { keepalive: true }).catch(() => {});
  }

  /** Renew the lease on user activity. Errors are ignored: `#submitAnswer` reports a lost lease. */
  #renewLease() {
    const isDue = Date.now() - this.#leaseRenewedAt >= LEASE_RENEWAL_INTERVAL_MS;
    if (!this.#item || this.#isBusy || !isDue) return;
    this.#leaseRenewedAt = Date.now();
    this.#sendItemAction("hold", this.#item).catch(() => {});
  }

  /** Handle the shortcuts: B (back), S (skip), Enter (save), Escape, and those of the choices. */
  #handleKeydown(event) {
    const { key, target, shiftKey } = event;
    if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
    const form = this.querySelector("form");
    const isTyping = target.matches("textarea, [type=number]");
    const shortcut = isTyping ? null : key.toLowerCase();
    const runUnlessRepeated = (action) => {
      event.preventDefault();
      if (!event.repeat) action();
    };
    if (shortcut === "b") {
      runUnlessRepeated(() => this.#loadPreviousItem());
    } else if (!form) {
      return;
    } else if (key === "Escape") {
      focusField(form, null);
    } else if (shortcut === "s") {
      runUnlessRepeated(() => this.#submitAnswer("skip"));
    } else if (key === "Enter" && !shiftKey && !target.matches("a, summary, [type=button]")) {
      runUnlessRepeated(() => form.requestSubmit());
    } else if (shortcut && !this.#isBusy && !event.repeat && selectChoice(form, shortcut)) {
      event.preventDefault();
    }
  }

  /** Make `item` the current item and display it with its form, or else the end of the queue. */
  #displayItem({ item, counts }, errorMessage) {
    const { feedback_type: feedbackType, on: targetKind, simulated } = this.review;
    this.#item = item;
    this.#leaseRenewedAt = Date.now();
    const heading = renderHeading(`Rate this ${targetKind}`, {
      backLink: { text: "Reviews", href: buildHref("/reviews") },
      aside: [simulated && renderBadge("simulated"), renderReviewProgress(counts)],
    });
    const backButton =
      this.#answeredItems.length > 0 && renderButton("Back", "b", () => this.#loadPreviousItem());
    if (!item) return this.replaceChildren(heading, this.#renderEmptyQueue(counts, backButton));
    const onsubmit = (event) => {
      event.preventDefault();
      this.#submitAnswer("label", { value: readFormValue(form) });
    };
    const form = h(
      "form.card.label-form",
      { onsubmit, "aria-label": `Item ${item.position}` },
      h(
        "header",
        h("h2", `Item ${item.position}`),
        renderNote(feedbackType.schema.description ?? feedbackType.name),
      ),
      renderFieldsets(feedbackType.schema, item.value),
      h("p.error-message", { role: "alert" }, errorMessage),
      h(
        "div.row",
        h("button.primary", "Save ", h("kbd", "Enter")),
        renderButton("Skip", "s", () => this.#submitAnswer("skip")),
        backButton,
      ),
      renderNote("A skip widens the interval, so skip only what you cannot rate."),
    );
    this.replaceChildren(
      heading,
      h("div.with-aside", renderExhibit(item.exhibit, targetKind), form),
    );
    scrollTo(0, 0);
    focusField(form, form.querySelector("fieldset"));
  }

  #renderEmptyQueue(counts, backButton) {
    const openCount = counts.held + counts.waiting;
    const skippedLabel = `Look at the ${formatCount(counts.skipped, "skipped item")}`;
    return renderEmptyState(
      openCount + counts.skipped ? "Nothing is free now" : "All are labelled",
      openCount ? `${formatCount(openCount, "item")} may still come your way.` : "Thank you.",
      h(
        "div.row",
        openCount > 0 && this.#renderLoadButton("Look again"),
        counts.skipped > 0 && this.#renderLoadButton(skippedLabel, { showSkipped: true }),
        backButton,
      ),
    );
  }
}

customElements.define("review-session", ReviewSession);

async function renderReview({ id }) {
  const review = await fetchJson(encodePath`/reviews/${id}`);
  return Object.assign(h("review-session"), { review });
}

export default { path: "/reviews/:id", render: renderReview, refreshSeconds: 0 };
