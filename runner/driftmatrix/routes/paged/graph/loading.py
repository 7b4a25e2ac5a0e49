"""Fills the dense graph from safetensors files. Every weight must find its place, and every place its weight."""

import torch
from safetensors.torch import load_file

from driftmatrix.checkpoint.dense import DenseSpec
from driftmatrix.errors import RouteError
from driftmatrix.models.weights import Weights
from driftmatrix.routes.paged.graph.dense import DenseGraph

_HEAD, _EMBEDDING = "lm_head.weight", "embed_tokens.weight"


def load_graph(spec: DenseSpec, source: Weights, dtype: torch.dtype, fp32_head: bool = False) -> DenseGraph:
    """An adapter is merged into the weights, as it is for most static graphs."""
    if not (shards := source.shards):
        raise RouteError("the dense graph reads safetensors, and this checkpoint has none, or lacks a shard.")
    stored = {name.removeprefix("model."): weight for path in shards for name, weight in load_file(path).items()}
    weights = {name: weight.to(dtype) for name, weight in stored.items()}
    if spec.tied and _EMBEDDING in stored:
        if _HEAD in stored and not torch.equal(stored[_HEAD], stored[_EMBEDDING]):
            raise RouteError(
                f"tie_word_embeddings is true, but {_HEAD} differs from the embedding and would be unused."
            )
        weights[_HEAD] = weights[_EMBEDDING]
    weights |= {name.removeprefix("model."): weight.to(dtype) for name, weight in source.merged().items()}
    graph = DenseGraph(spec)
    places = graph.state_dict()
    shared = places.keys() & weights.keys()
    problems = {
        "missing": places.keys() - shared,
        "unused": weights.keys() - shared,
        "of another shape": {name for name in shared if weights[name].shape != places[name].shape},
    }
    if found := [f"{len(names)} {what} ({', '.join(sorted(names)[:3])})" for what, names in problems.items() if names]:
        raise RouteError(f"the weights do not fit the {spec.family} graph: {'; '.join(found)}. Check config.json.")
    if fp32_head:
        weights[_HEAD] = weights[_HEAD].float()
    graph.load_state_dict(weights, assign=True)
    return graph.eval().requires_grad_(False)
