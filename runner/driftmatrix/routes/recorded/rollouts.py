"""RL rollouts as the live route. One side's logprobs are judged, under the sampler's settings that they come after."""

import re
import zipfile
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch

from driftmatrix.checkpoint.folders import stamp
from driftmatrix.errors import InputError, RouteError
from driftmatrix.judge.fineness import level_of
from driftmatrix.judge.logprobs import Processing
from driftmatrix.judge.sampler_fit import Rows
from driftmatrix.judge.sides import Sides, read_sides
from driftmatrix.paths import local
from driftmatrix.plan.names import SIDES, Precision, Side
from driftmatrix.plan.recordings import sides_in
from driftmatrix.records.types import Provenance
from driftmatrix.reference.rollouts import scored_logits
from driftmatrix.routes.recorded.log import entries_in
from driftmatrix.routes.recorded.rollout_entries import rollout_of
from driftmatrix.routes.recorded.route import RecordedRoute
from driftmatrix.routes.recorded.slime import slime_entries
from driftmatrix.sampler import Sampler
from driftmatrix.statement import Statement, state
from driftmatrix.trace import Exchange, Exchanges
from driftmatrix.trace.rollout import Rollout
from driftmatrix.verdict import Basis

_SAMPLED, _EACH = 1024, 128
"""The settings are found from about so many scored tokens, with at most so many from one rollout."""
_MOST_SAMPLERS = 16
"""The most different sampler settings that the lines of one file may state."""
_PACKED = 8
"""The most sequences before a rollout that it is tried in one row with."""
_STEP = re.compile(r"step_?(\d+)")


@dataclass(frozen=True)
class _Census:
    rollouts: int
    unscored: int
    """How many more have no scored token."""
    samples: dict[Sampler | None, list[Rollout]]
    """For each sampler that is declared, the starts of some rollouts from all over the file."""


@dataclass(frozen=True)
class RolloutRoute(RecordedRoute):
    @property
    def side(self) -> Side:
        return self.cell.side or "rollout"

    @cached_property
    def sides(self) -> tuple[Side, ...]:
        return SIDES if self.cell.trainer_file else self.session.once(("sides", self.key), partial(sides_in, self.path))

    @cached_property
    def key(self) -> Hashable:
        """Cells that agree in this read the same rollouts, whichever side they judge."""
        cell = self.cell
        files = [local(name) for name in (cell.file, cell.trainer_file) if name]
        return cell.file, cell.trainer_file, stamp(files), cell.temperature, cell.top_k, cell.top_p, cell.earlier

    def check(self, here: bool) -> Hashable:
        """Reads it all, so that a bad line is refused now and not hours into the run."""
        if not self._census.rollouts:
            raise InputError(f"{self.path}: no rollout in it has a token that its mask leaves to be scored.")
        for side in self.sides:
            if not any(value for one in self.sample for value in one.logprobs[side]):
                raise InputError(f"{self.path}: the {side}'s logprobs are all 0, so the run did not compute them.")
        return None

    def own_precision(self, provenance: Provenance) -> tuple[Precision, Basis] | None:
        return level_of(max(one.shares[self.side] for one in self.settings.values())), "error"

    def notes(self) -> list[Statement]:
        return [state("note.unscored", count=self._census.unscored)] * bool(self._census.unscored)

    @property
    def count(self) -> int:
        return self._census.rollouts

    @property
    def sample(self) -> list[Rollout]:
        return [one for sample in self._census.samples.values() for one in sample]

    def rollouts(self) -> Iterator[Rollout]:
        return (one for one in self._all() if one.scored)

    def recorded(self) -> Exchanges:
        return map(self.exchange, self.rollouts())

    def exchange(self, rollout: Rollout) -> Exchange:
        return rollout.exchange(self.side, self.settings[rollout.declared].taken_after[self.side])

    @cached_property
    def settings(self) -> dict[Sampler | None, Sides]:
        """What each side's logprobs come after, for each sampler that the file declares."""
        samples = self._census.samples.items()
        return self.session.once(("settings", self.key), lambda: {own: self._fitted(own, one) for own, one in samples})

    def _fitted(self, declared: Sampler | None, sample: Sequence[Rollout]) -> Sides:
        reference = self.session.reference(self.cell.but(precision="bf16"))
        own, parts, errors = reference.weights, [], []
        for one, logits in scored_logits(reference, [reference.oracle_model(), reference.floor_model()], sample):
            parts.append(Rows.of(logits[0], one.chosen))
            errors.append(torch.sub(*(Processing.RAW.logprobs(each, one.chosen) for each in logits)).abs())

        def oracles() -> Iterator[Rows]:
            yield Rows.joined(parts)
            for weights in (*self.session.earlier(self.cell).values(), *[own.adapted(None)] * bool(own.adapter)):
                model = replace(reference, weights=weights.claimed_by(reference.cell)).oracle_model()
                yield Rows.joined(
                    [Rows.of(each, one.chosen) for one, (each,) in scored_logits(reference, [model], sample)]
                )

        values = {side: torch.cat([one.values(side) for one in sample]) for side in self.sides}
        return read_sides(values, float(torch.cat(errors).nanmean()), declared, oracles())

    @cached_property
    def _census(self) -> _Census:
        return self.session.once(("census", self.key), self._counted)

    def _counted(self) -> _Census:
        """Each sample takes every nth rollout, and n doubles whenever the sample has grown too large."""
        samples: defaultdict[Sampler | None, list[Rollout]] = defaultdict(list)
        seen: defaultdict[Sampler | None, int] = defaultdict(int)
        strides: defaultdict[Sampler | None, int] = defaultdict(lambda: 1)
        unscored = 0
        for one in self._all():
            if not one.scored:
                unscored += 1
                continue
            if seen[one.declared] % strides[one.declared] == 0:
                (sample := samples[one.declared]).append(replace(one.head(_EACH), packed_after=()))
                if sum(len(kept.scored) for kept in sample) > 1.5 * _SAMPLED:
                    sample[:], strides[one.declared] = sample[::2], 2 * strides[one.declared]
            seen[one.declared] += 1
            if len(seen) > _MOST_SAMPLERS:
                raise InputError(f"{self.path}: it states over {_MOST_SAMPLERS} different samplers. Split the file.")
        return _Census(sum(seen.values()), unscored, dict(samples))

    def _all(self) -> Iterator[Rollout]:
        before: deque[tuple[int, ...]] = deque(maxlen=_PACKED)
        row, steps = None, _STEP.findall("/".join(self.path.parts[-2:]))
        for place, entry in self._entries():
            try:
                one = rollout_of(entry, place, self.sides, self.session.weights.shape.vocab)
                stated = self.request(place, one.tokens[: one.scored[-1]], 1, entry).declared if one.scored else None
            except RouteError as error:
                raise InputError(f"{self.path}, {place}: {error}") from None
            if row != (row := (entry.get("step"), entry.get("rank"), entry.get("micro_step"))):
                before.clear()
            groups = {"step": steps[-1], **one.groups} if steps else one.groups
            yield replace(one, declared=stated, groups=groups, packed_after=tuple(before))
            before.append(one.tokens)

    def _entries(self) -> Iterator[tuple[str, Any]]:
        if zipfile.is_zipfile(self.path):
            return slime_entries(self.path, local(self.cell.trainer_file) if self.cell.trainer_file else None)
        return ((place, entry) for _, place, entry in entries_in(self.path))
