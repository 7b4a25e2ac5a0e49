"""Ways to serve a request. Routes know nothing of verdicts, and nothing outside asks which one it has."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from driftmatrix.plan.cell import Cell
    from driftmatrix.routes.route import Route
    from driftmatrix.session import Session

_MAKERS = {
    "paged": "paged.route:PagedRoute",
    "server": "http.route:ServerRoute",
    "engine": "engine.route:EngineRoute",
    "held": "engine.held:HeldRoute",
    "traces": "recorded.traces:open_traces",
    "kv": "recorded.kv_file:KvFileRoute",
}


def make_route(cell: "Cell", session: "Session") -> "Route":
    """The route that the cell names. Nothing is started or loaded yet."""
    route: Route = resolve_name(f"{__name__}.{_MAKERS['held' if cell.engine.is_held else cell.route]}")(cell, session)
    return route
