"""A record in a tenth of the memory, since an audit may hold tens of thousands."""

import marshal
import sys
import zlib
from typing import Any, cast

from driftmatrix.records.types import ProbeRecord, Record, RequestRecord

_PICTURES = ("kv_map", "step_error", "step_floor", "first_logprobs", "prompt_text")
"""The parts of a request that only a cell's own page shows. They are most of a record."""


class Packed:
    def __init__(self, record: Record) -> None:
        requests: list[dict[str, Any]] = [dict(request) for request in record["requests"]]
        pictures = [{key: request.pop(key) for key in _PICTURES} for request in requests]
        self.head = cast(Record, _interned({**record, "requests": [], "probes": []}))
        """The record without its requests and probes."""
        self.only_chosen = {len(step) for one in pictures for step in one["first_logprobs"]} - {0} == {1}
        """Live gave the logprob of each token that it chose, and of no rival."""
        self._requests = zlib.compress(marshal.dumps(requests), 1)
        self._probes = zlib.compress(marshal.dumps(record["probes"]), 1)
        self._pictures = zlib.compress(marshal.dumps(pictures, 2), 1)

    def requests(self) -> list[RequestRecord]:
        """The record's requests, without the parts in `_PICTURES`."""
        return cast(list[RequestRecord], marshal.loads(zlib.decompress(self._requests)))

    def probes(self) -> list[ProbeRecord]:
        return cast(list[ProbeRecord], marshal.loads(zlib.decompress(self._probes)))

    def whole(self) -> Record:
        pictures = marshal.loads(zlib.decompress(self._pictures))
        requests = [{**request, **more} for request, more in zip(self.requests(), pictures, strict=True)]
        return cast(Record, {**self.head, "requests": requests, "probes": self.probes()})


def _interned(node: Any) -> Any:
    """Cells have most of their keys and values in common."""
    if isinstance(node, dict):
        return {sys.intern(key): _interned(value) for key, value in node.items()}
    return sys.intern(node) if type(node) is str else node


class Unpacking:
    """A field that is given a record, keeps it packed, and gives it back whole."""

    def __get__(self, row: Any, _owner: Any = None) -> Record | None:
        return packed.whole() if row is not None and (packed := vars(row)["packed"]) else None

    def __set__(self, row: Any, record: "Record | Packed | Unpacking | None") -> None:
        packed = Packed(record) if isinstance(record, dict) else record if isinstance(record, Packed) else None
        vars(row)["packed"] = packed
