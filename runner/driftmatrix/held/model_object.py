"""A transformers-style model as an engine, and what can be read off it."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from driftmatrix.plan.names import Precision
from driftmatrix.routes.recorder import recording

_VARIANTS = 2**20
_CACHES = ("past_key_values", "cache_params", "cache", "state")
_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_PRECISIONS: dict[Any, Precision] = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


def is_model(live: Any) -> bool:
    """Whether it is called on token ids. An engine may be a module too, and has `generate(prompts, steps)`."""
    return isinstance(live, nn.Module) and (hasattr(live, "config") or not hasattr(live, "generate"))


def without_compiler(live: Any) -> Any:
    return getattr(live, "_orig_mod", live)


def bare(live: Any) -> Any:
    """The model inside the wrappers of torch.compile, peft and DistributedDataParallel."""
    inner = without_compiler(live.module if isinstance(live, nn.parallel.DistributedDataParallel) else live)
    inner = inner.get_base_model() if hasattr(inner, "get_base_model") else inner
    return live if inner is live else bare(inner)


def precision_of(model: nn.Module, device: torch.device) -> Precision | None:
    """The coarsest dtype that it computes in. None where FP32 may be multiplied as TF32, so that the error decides."""
    dtypes = {weight.dtype for weight in model.parameters()}
    dtypes |= {getattr(part, "compute_dtype", None) for part in model.modules()}  # type: ignore[misc]
    dtypes |= {torch.get_autocast_dtype(device.type)} if torch.is_autocast_enabled(device.type) else set()
    coarsest = next((name for dtype, name in _PRECISIONS.items() if dtype in dtypes), None)
    has_kernels = any(type(weight) is not nn.Parameter for weight in model.parameters())  # which may round to 16 bits
    return None if coarsest == "fp32" and (device.type != "cpu" or has_kernels) else coarsest


@contextmanager
def left_as_it_was(live: Any) -> Iterator[None]:
    """Meanwhile a model is in evaluation mode. bitsandbytes repacks its weights in a first pass, which is undone."""
    with ExitStack() as undo:
        for part in live.modules() if is_model(live) else ():
            undo.callback(setattr, part, "training", part.training)
            part.training = False
        for weight in live.parameters() if is_model(live) else ():
            if (state := getattr(weight, "quant_state", None)) is not None:
                undo.callback(setattr, weight, "data", weight.data)
                undo.callback(setattr, state, "__dict__", dict(vars(state)))
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        yield


class ModelEngine:
    """Decodes greedily with the model's own forward pass, and with its own cache if it returns one."""

    def __init__(self, live: Any) -> None:
        self._live, self._inner = live, bare(live)
        self._takes = inspect.signature(self._inner.forward).parameters
        self.device = next((one.device for one in live.parameters() if not one.is_meta), torch.device("cpu"))

    def generate(
        self, prompts: list[list[int]], steps: int, activations: bool, images: list[Any]
    ) -> list[dict[str, Any]]:
        if not activations:
            # Past its limit of variants torch runs a function eagerly, and a fault of the compiler would then pass.
            with torch._dynamo.config.patch(recompile_limit=_VARIANTS, accumulated_recompile_limit=_VARIANTS):
                return [self._decoded(ids, steps, shown) for ids, shown in zip(prompts, images, strict=True)]
        # Compiled code does not call hooks that are added later, and must not be compiled again with ours.
        with torch.compiler.set_stance("force_eager"), recording([self._inner]) as recorded:
            answer = self._decoded(prompts[0], steps, images[0])
        return [{**answer, "activations": recorded(prompts[0], answer["output_ids"])}]

    @torch.no_grad()
    def _decoded(self, prompt: list[int], steps: int, shown: Any) -> dict[str, Any]:
        ids, rows = list(prompt), list[Tensor]()
        cache: dict[str, Any] = {}
        for _ in range(steps):
            fed = torch.tensor([ids[-1:] if cache else ids], device=self.device)
            given = {"use_cache": True, "logits_to_keep": 1} | (self._pictures(fed, shown) if not cache else {})
            if cache and not _plain_layers(cache) and not shown:  # a hybrid may not count its tokens itself
                given["position_ids"] = torch.tensor([[len(ids) - 1]], device=self.device)
            output = self._live(fed, **cache, **{name: one for name, one in given.items() if name in self._takes})
            named = (
                output if isinstance(output, Mapping) else {"logits": output if torch.is_tensor(output) else output[0]}
            )
            cache = {name: named[name] for name in _CACHES if name in self._takes and named.get(name) is not None}
            rows.append(named["logits"][0, -1].to("cpu", copy=True))
            ids.append(int(rows[-1].argmax()))
        answer = {"output_ids": ids[len(prompt) :], "logits": torch.stack(rows)}
        kv = [(layer.keys[0], layer.values[0]) for layer in _plain_layers(cache) if layer.keys is not None]
        is_whole = len(kv) == len(_plain_layers(cache)) > 0 and all(key.shape[1] == len(ids) - 1 for key, _ in kv)
        return answer | {"kv": kv} if is_whole else answer

    def _pictures(self, ids: Tensor, shown: Any) -> dict[str, Any]:
        if not shown:
            return {}
        inputs = {name: torch.from_numpy(array).to(self.device) for name, array in shown["inputs"].items()}
        inputs = {name: one.to(self._inner.dtype) if one.is_floating_point() else one for name, one in inputs.items()}
        return inputs | dict.fromkeys(_TOKEN_TYPES, (ids == shown["placeholder"]).long())


def _plain_layers(cache: dict[str, Any]) -> list[Any]:
    """The layers of transformers' cache, if they hold only K and V."""
    layers = getattr(next(iter(cache.values()), None), "layers", [])
    return layers if all(type(layer).__name__ in _PLAIN_LAYERS for layer in layers) else []
