"""Standard Webhooks signatures for the service's requests to an evaluation endpoint."""

import secrets
from datetime import UTC, datetime

from standardwebhooks.webhooks import EmptyWebhookSecretError, Webhook


def create_signer(secret: str) -> Webhook:
    """Return an object that signs and verifies requests with `secret`.

    Raises:
        ValueError: `secret` is empty or is not base64.
    """
    try:
        return Webhook(secret)
    except EmptyWebhookSecretError, ValueError:
        raise ValueError(
            "the secret must be base64, with an optional `whsec_` prefix: "
            "generate one with `echo whsec_$(openssl rand -base64 32)`"
        ) from None


def build_signature_headers(secret: str, body: bytes = b"") -> dict[str, str]:
    """Return the headers that authenticate a request with exactly `body`, for five minutes."""
    message_id = f"msg_{secrets.token_hex(16)}"
    now = datetime.now(UTC)
    return {
        "webhook-id": message_id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": create_signer(secret).sign(message_id, now, body),
    }
