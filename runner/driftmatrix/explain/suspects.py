"""Points at the sub-layer that live's logprobs are wrong in, from backward passes of the oracle.

Think of a gain of 1 on each module's output, and on each head of it. A backward pass gives the product of live's error
with the effect of every such gain at once. A fault that weakens, strengthens or spoils a sub-layer has an error like
that of one of its gains. That points, and does not convict: a later module may answer a fault just as strongly.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from driftmatrix.explain.evidence.output import Projection
from driftmatrix.explain.evidence.tail import Tail
from driftmatrix.explain.places import is_inside, sublayers
from driftmatrix.models.change import Change
from driftmatrix.models.model import Differentiable
from driftmatrix.models.sites import Site, first_input, outputs_of
from driftmatrix.models.size import fits
from driftmatrix.models.traits import kind_of

_RANDOM = 3
"""Backward passes of random errors, which measure how large each gain's effect is."""
_PARTS = 8
"""A wide output that has no heads gets a gain for each of so many parts."""
_PATTERN = 0.3
"""The weight in a score of the correlation, over the steps, of the error's size with the sub-layer's influence."""
_LONGEST = 1024
"""Tokens. A model with states is differentiated from its first token, which takes memory for each of them."""


@dataclass(frozen=True)
class Slopes:
    """What backward passes gave for one request. A first axis has live's error, and then the random ones."""

    evidence: Projection
    steps: range
    error: float
    """The square of live's error at those steps."""
    gains: dict[Site, Tensor]
    """`[errors, steps, parts]`: the product of an error with the effect of a gain on one part, at one token."""
    influence: dict[Site, Tensor]
    """`[steps]`: how far noise in proportion to the site's values would move the logprobs."""
    exits: dict[Site, Tensor]
    """`[errors, steps, width]`: the gradient at each layer's output."""


def slopes_of(evidence: Projection, random: int = _RANDOM) -> Slopes | None:
    """None where a backward pass is not to be had."""
    case, layout, at = evidence.case, evidence.case.layout, evidence.steps
    end = int(at[-1]) + 1
    tail = Tail.of(case, range(max(0, end - 32), end), whole=bool(case.reference.shape.states))
    if len(tail.fed) > _LONGEST or case.recomputes or not _has_room(evidence):
        return None
    model, owners, seen = Differentiable(case.models[0]), sublayers(case), dict[Site, Tensor]()
    exits = [site for site in layout.sites if site.path.rpartition(".")[0] == layout.stack and not site.port]
    sites = [site for site in layout.sites if site.path in owners and _has_gains(site, model.module, owners)]
    sites = [site for site in sites if site.layer < layout.layers]  # a gain on the head only makes the logprobs flatter
    with ExitStack() as undo, torch.enable_grad():
        embedding = model.module.get_submodule(layout.embedding)
        undo.enter_context(
            embedding.register_forward_hook(lambda *call: call[-1] + torch.zeros((), requires_grad=True))
        )
        for site in (*sites, *exits):
            keep = partial(_keep, seen, site)
            undo.enter_context(model.module.get_submodule(site.path).register_forward_hook(keep, with_kwargs=True))
        residual = evidence.weighed(tail.logits(Change(), model), tail.steps.start)
    generator, error = torch.Generator().manual_seed(0), residual.detach()
    errors = [error, *(torch.randn(error.shape, generator=generator).to(error) for _ in range(random))]
    errors = [evidence.apart_from_flatness(one, tail.steps) for one in errors]
    gains, influence, at_exits = (defaultdict[Site, list[Tensor]](list) for _ in range(3))

    def rows(site: Site, tensor: Tensor) -> Tensor:
        return tensor.detach().movedim(site.axis, 0)[-len(tail.steps) :].flatten(1).float().cpu()

    for one in errors:
        try:
            slopes = torch.autograd.grad(residual, list(seen.values()), -one, retain_graph=True, allow_unused=True)
        except RuntimeError:  # some models overwrite a tensor that their backward pass would need
            return None
        for site, slope in ((site, slope) for site, slope in zip(seen, slopes, strict=True) if slope is not None):
            slope, values = rows(site, slope), rows(site, seen[site])
            if site in exits:
                at_exits[site].append(slope)
                continue
            gains[site].append((slope * values).unflatten(1, (_parts(site, evidence, owners), -1)).sum(-1))
            influence[site].append(slope.norm(dim=1) * values.norm(dim=1))
    if not gains:
        return None
    return Slopes(
        evidence,
        tail.steps,
        float(errors[0] @ errors[0]),
        {site: torch.stack(each).nan_to_num(0, 0, 0) for site, each in gains.items()},
        {site: torch.stack(each)[1:].square().mean(0).sqrt() for site, each in influence.items()},
        {site: torch.stack(each) for site, each in at_exits.items()},
    )


def _has_room(evidence: Projection) -> bool:
    """The backward pass holds the widened weights that are in no linear layer, which are those of the experts."""
    case = evidence.case
    parts = (
        part for part in case.reference.floor_model().module.modules() if type(part) not in (nn.Linear, nn.Embedding)
    )
    held = sum(weight.numel() for part in parts for weight in part.parameters(recurse=False))
    return fits(held * case.models[0].dtype.itemsize, case.cell.reference_device)


def _has_gains(site: Site, root: nn.Module, owners: dict[str, str]) -> bool:
    """A linear layer's input is a site of its own only where no module made it, as with attention's heads."""
    kind = kind_of(root.get_submodule(site.path))
    is_output = not site.port and (kind in ("linear", "norm", "embedding") or owners[site.path] == site.path)
    return not site.whole and (is_output or (site.port, kind) == ("input", "linear"))


def _keep(seen: dict[Site, Tensor], site: Site, _part: nn.Module, args: Any, named: Any, output: Any) -> None:
    tensor = first_input(args, named) if site.port else dict(outputs_of(output)).get("")
    if isinstance(tensor, Tensor) and tensor.requires_grad:
        seen[site] = tensor


def _parts(site: Site, evidence: Projection, owners: dict[str, str]) -> int:
    layout = evidence.case.layout
    width, hidden = site.width, layout.by_name[layout.embedding].width
    in_attention = f"{owners[site.path]}:key" in layout.by_name
    is_inner = is_inside(site.path, owners[site.path]) and site.path != owners[site.path]
    if in_attention and is_inner and layout.head_dim and width % layout.head_dim == 0:
        return width // layout.head_dim
    return _PARTS if is_inner and width > hidden and width % _PARTS == 0 else 1


@dataclass(frozen=True)
class Pointing:
    """What the slopes of some requests show together."""

    slopes: Sequence[Slopes]

    @cached_property
    def _gains(self) -> dict[str, Tensor]:
        """`[errors, steps, gains]` for each sub-layer, and with `*` for the same one in every layer."""
        case = self.slopes[0].evidence.case
        layout, owners = case.layout, sublayers(case)
        own, everywhere = defaultdict[str, list[Tensor]](list), defaultdict[tuple[str, str], list[Tensor]](list)
        for site in (site for site in self.slopes[0].gains if all(site in one.gains for one in self.slopes)):
            parts, owner = torch.cat([one.gains[site] for one in self.slopes], dim=1), owners[site.path]
            own[owner] += [whole := parts.sum(-1, keepdim=True), *[parts] * (parts.shape[-1] > 1)]
            everywhere[layout.in_layer(owner, "*"), layout.role(site.name)].append(whole)
        for (owner, _), layers in everywhere.items():
            own[owner] += [torch.stack(layers).sum(0)] * (len(layers) > 1)
        return {owner: torch.cat(gains, dim=-1) for owner, gains in own.items() if gains}

    def strength(self, cautious: bool) -> float:
        """How steadily, from token to token, the error leans one way along any gain, in standard errors.

        A token that comes again is rounded alike. If that may be all the error, `cautious` counts its steps as one.
        """
        cases = ((one.evidence.case, one.steps) for one in self.slopes)
        fed = [(case.request.ids[-1], *(case.live.tokens or ()))[step] for case, steps in cases for step in steps]
        distinct, token = torch.tensor(fed if cautious else range(len(fed))).unique(return_inverse=True)
        products = torch.cat([gains[0] for gains in self._gains.values()], dim=-1)
        products = products.new_zeros(len(distinct), products.shape[1]).index_add(0, token, products)
        return float((products.sum(0) / products.norm(dim=0).clamp(min=1e-30)).abs().max())

    @cached_property
    def _order(self) -> list[str]:
        scores = {owner: self._alike(gains) + _PATTERN * self._pattern(owner) for owner, gains in self._gains.items()}
        return sorted(scores, key=lambda owner: -scores[owner])

    @property
    def single(self) -> list[str]:
        """The sub-layers, the likeliest first."""
        return [owner for owner in self._order if "*" not in owner]

    @property
    def ranked(self) -> list[str]:
        """The same, after the one in every layer that is likelier than any of them, if there is one."""
        return [*self._order[:1] * ("*" in self._order[0]), *self.single]

    def _alike(self, gains: Tensor) -> float:
        """The root of the share of the squared error that the best gain explains, if it is between 0 and 2."""
        overlap, size = gains[0].sum(0).abs(), gains[1:].square().sum(1).mean(0).clamp(min=1e-30)
        step = (overlap / size).clamp(max=1)
        return float((step * (2 * overlap - step * size) / sum(one.error for one in self.slopes)).max().sqrt())

    def _pattern(self, owner: str) -> float:
        """Noise has no direction, but is still large at the steps where its sub-layer has much influence."""
        layout, pairs = self.slopes[0].evidence.case.layout, []
        for one in self.slopes:
            sites = [site for site in one.influence if owner in (site.name, layout.in_layer(site.name, "*"))]
            influence = torch.stack([one.influence[site] for site in sites]).norm(dim=0) if sites else None
            for row, step in enumerate(one.steps if influence is not None else ()):
                if influence is not None and (size := one.evidence.sizes.get(step)):
                    pairs.append((size, float(influence[row]) / one.evidence.weight(step)))
        logs = torch.tensor(pairs).clamp(min=1e-30).log()
        return float(logs.T.corrcoef()[0, 1].nan_to_num(0)) if len(pairs) > 2 else 0.0


def pointing_of(evidence: Iterable[Projection], steps: int) -> Pointing | None:
    """From as many of these requests as have so many steps together."""
    slopes: list[Slopes] = []
    for one in evidence:
        if not (found := slopes_of(one)):
            break
        slopes.append(found)
        if sum(len(one.steps) for one in slopes) >= steps:
            break
    return Pointing(slopes) if slopes else None
