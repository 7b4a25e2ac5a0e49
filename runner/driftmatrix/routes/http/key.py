"""The API key: read from the environment when it is needed, and struck from whatever leaves this package."""

import os

from driftmatrix.errors import RouteError
from driftmatrix.secret import struck


def authorization(variable: str | None) -> dict[str, str]:
    """The header that carries the key, or no header where no variable is named."""
    if variable is None:
        return {}
    key = os.environ.get(variable, "").strip()
    if not key:
        raise RouteError(f"server.api_key_env names {variable}, which is unset or empty. Export the key in it.")
    if not (key.isascii() and key.isprintable()):
        raise RouteError(f"{variable} holds characters that an HTTP header cannot carry. Export the bare key in it.")
    return {"Authorization": f"Bearer {key}"}


def redact(text: str, variable: str | None) -> str:
    """`text` without the key, as it is or as a server would escape it. Call this before shortening a text."""
    return struck(text, [os.environ.get(variable, "").strip()] if variable else [])
