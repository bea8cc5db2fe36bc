"""The request and response models of the `/keys` routes."""

from datetime import datetime

from pydantic import BaseModel, Field

from app.auth.scopes import Scope
from app.db.pagination import Page
from app.http.schemas import RequestBody


class KeyRequest(RequestBody):
    """The scopes and name of a new API key."""

    scopes: list[Scope] = Field(min_length=1, examples=[["read"]])
    name: str = Field("", max_length=200, description="The purpose of the key")


class Key(BaseModel):
    """An API key, without its secret."""

    id: str
    tenant: str
    name: str
    scopes: list[Scope]
    created_at: datetime
    revoked_at: datetime | None


class NewKey(Key):
    """A newly created API key, with its secret."""

    key: str = Field(description="The secret, which is returned only in this response")


class KeyPage(Page[Key]):
    """A page of API keys."""
