"""The parts of artifactr that the service uses and that are outside its public API."""

from typing import cast

from artifactr.core import Envelope, Visibility
from artifactr.core.visibility import seen


def apply_visibility[E: Envelope](envelope: E, visibility: Visibility) -> E | None:
    """Return `envelope` without what `visibility` hides, or `None` if all of it is hidden."""
    return cast("E | None", seen(envelope, visibility))
