"""Running servers as routes: one dialect a file, over one HTTP client. Nothing here imports torch."""

from driftmatrix.errors import RouteError, suggest
from driftmatrix.routes.servers.client import Endpoint
from driftmatrix.routes.servers.furiosa import Furiosa
from driftmatrix.routes.servers.llamacpp import LlamaCpp
from driftmatrix.routes.servers.openai import OpenAI
from driftmatrix.routes.servers.reply import Ask, Reply
from driftmatrix.routes.servers.server import Server
from driftmatrix.routes.servers.sglang import SGLang
from driftmatrix.routes.servers.vllm import Vllm

__all__ = ["DIALECTS", "Ask", "Endpoint", "Reply", "Server", "connect"]

DIALECTS: dict[str, type[Server]] = {
    "llamacpp": LlamaCpp,
    "vllm": Vllm,
    "sglang": SGLang,
    "furiosa": Furiosa,
    "openai": OpenAI,
}


def connect(name: str, endpoint: Endpoint) -> Server:
    """A server that speaks the named dialect. Sends nothing yet."""
    if name not in DIALECTS:
        raise RouteError(f"server={name} is not a known dialect. {suggest(name, DIALECTS)}")
    return DIALECTS[name](endpoint)
