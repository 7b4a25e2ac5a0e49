"""What a worker keeps from cell to cell: one checkpoint's weights, and all that was computed or built from them."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from driftmatrix.checkpoint.locate import Checkpoint
from driftmatrix.cleared import Cleared
from driftmatrix.errors import InputError
from driftmatrix.models.support import placeholders
from driftmatrix.models.tokenizer import Tokenizer
from driftmatrix.models.weights import Weights
from driftmatrix.picture import Picture
from driftmatrix.plan.cell import Cell
from driftmatrix.plan.weights import earlier_of
from driftmatrix.reference.reference import ModelReference
from driftmatrix.reference.reuse import Reuse

Made = TypeVar("Made")


@dataclass(frozen=True)
class Session:
    weights: Weights
    tokenizer: Tokenizer
    reuse: Reuse
    out: Path
    tokens_count: bool = True
    """The gate demands equal tokens, so a near tie is worth the cost of decoding up to it."""
    cleared: Cleared = field(default_factory=Cleared)
    _built: dict[Hashable, Any] = field(default_factory=dict)
    _known: dict[Hashable, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, checkpoint: Checkpoint, out: Path = Path(), reuse_mb: int = 0) -> "Session":
        """A session for this checkpoint. It loads no weights yet."""
        return cls(Weights(checkpoint), Tokenizer(checkpoint), Reuse(reuse_mb * 2**20), out)

    def reference(self, cell: Cell) -> ModelReference:
        return ModelReference(
            cell, self.weights.claimed_by(cell), self.tokenizer, self.reuse, self.out, self.tokens_count
        )

    def earlier(self, cell: Cell) -> dict[str, Weights]:
        """The weights of each member of the cell's `earlier`. An adapter shares the model that is loaded."""
        own = self.weights

        def of(other: Checkpoint) -> Weights:
            return own.adapted(other.adapter) if other.path == own.checkpoint.path else Weights(other)

        found = earlier_of(cell, own.checkpoint).items()
        return {name: self.once(("earlier", name), partial(of, other)) for name, other in found}

    def check_prompt(self, name: str, ids: Sequence[int], pictures: Sequence[Picture] = ()) -> None:
        """Refuses placeholders without their medium. The reference would read them as text, and call live wrong."""
        media = self.once("placeholders", lambda: placeholders(self.weights.checkpoint))
        lacking = (token for token in ids if token in media and not (pictures and media[token] == "image"))
        if (token := next(lacking, None)) is not None:
            mend = "Add them as images." if media[token] == "image" else "Only text and pictures are audited."
            raise InputError(
                f"{name}: the prompt holds {media[token]} placeholders (token id {token}), but not the {media[token]} "
                f"that live saw there. {mend}"
            )

    def let_go(self) -> None:
        """Of all that may hold a device's memory. Facts about a model hold that model."""
        self.weights.forget_all()
        self.tokenizer.sights.of.cache_clear()
        self._known.clear()

    def built(self, key: Hashable, build: Callable[[], Made]) -> Made:
        """A loaded or compiled graph. Each holds a copy of the weights, so only the latest is kept."""
        if key not in self._built:
            self._built.clear()
            self._built[key] = build()
        result: Made = self._built[key]
        return result

    def once(self, key: Hashable, find: Callable[[], Made]) -> Made:
        """The result of `find`, computed once for each key. It suits a small fact that many cells share."""
        if key not in self._known:
            self._known[key] = find()
        result: Made = self._known[key]
        return result
