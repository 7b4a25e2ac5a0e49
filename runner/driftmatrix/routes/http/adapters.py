"""The LoRA adapters that a server has loaded, and which of them a cell means."""

from dataclasses import dataclass, field
from pathlib import PurePosixPath

from driftmatrix.errors import RouteError
from driftmatrix.routes.http.client import Body


@dataclass(frozen=True)
class ServedAdapter:
    name: str | None
    """None for the model without any adapter."""
    fields: Body = field(default_factory=dict, compare=False)
    """What a request holds to be served with it."""
    path: str = ""
    is_on: bool = False
    """The server applies it to requests that do not ask for it."""

    def is_called(self, name: str) -> bool:
        path = PurePosixPath(self.path)
        return PurePosixPath(name).name in (self.name, path.name, path.stem) or name == self.name


@dataclass(frozen=True)
class Adapters:
    base: ServedAdapter = ServedAdapter(None)
    loaded: tuple[ServedAdapter, ...] = ()
    by_request: bool = True
    """A request must ask for its adapter. If not, a server with only one is tested as it was started."""

    def meant(self, adapter: str | None, model: str | None) -> ServedAdapter | None:
        """The one to ask for, given the keys `adapter` and `server.model`. None leaves it to the server."""
        if named := [one for one in self.loaded if model and one.is_called(model)]:
            return named[0]
        if not self.loaded or (model if self.by_request else not self.loaded[1:]):
            return None
        if not adapter:
            return self.base
        alike = [one for one in self.loaded if one.is_called(adapter) or not self.loaded[1:]]
        alike = alike or [
            one for one in self.loaded if PurePosixPath(one.path).parent.name == PurePosixPath(adapter).name
        ]
        if len(alike) != 1:
            names = ", ".join(str(one.name) for one in self.loaded)
            raise RouteError(f"The server has the adapters {names}. Say which is adapter={adapter} with server.model.")
        return alike[0]

    def other_than(self, meant: ServedAdapter | None) -> ServedAdapter | None:
        """Another adapter, or failing that the model without one."""
        own = meant or next((one for one in self.loaded if one.is_on), self.base)
        return next((one for one in (*self.loaded, self.base) if one != own), None)
