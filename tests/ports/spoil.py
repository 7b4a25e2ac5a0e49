"""Ways to put a bug into a model. An edit is a function that spoils a model, or a part of one, in place."""

from copy import deepcopy
from functools import partial

import torch
import transformers

from tests.ports.port import Fault


def fault(name, model_type, settings, kind, truth, *edits, misread=None, phase=None, source=None):
    """A fault made of `edits` and of `misread`, the wrong values by their dotted paths in the config."""

    def load(folder, dtype):
        model = _load(folder, dtype, misread or {})
        with torch.no_grad():
            for edit in edits:
                edit(model)
        return _only_in(phase, model, _load(folder, dtype, {})) if phase else model

    return Fault(name, model_type, settings, load, kind, tuple(truth), phase, source)


def setting(name, model_type, settings, misread, also=(), **rest):
    """A misread config. Its truth is the misread keys and `also`."""
    truth = dict.fromkeys([*(path.split(".")[-1] for path in misread), *also])
    return fault(name, model_type, settings, "setting", truth, misread=misread, **rest)


def weight(name, model_type, settings, tails, change, **rest):
    """The weights whose paths end in one of `tails`, loaded as `change` of themselves."""
    return fault(name, model_type, settings, "weight", tails, reload(change, *tails), **rest)


def module(name, model_type, settings, tails, edit, also=(), **rest):
    """The modules whose paths end in one of `tails`, spoiled by `edit`."""
    return fault(name, model_type, settings, "module", (*tails, *also), each(edit, *tails), **rest)


def _load(folder, dtype, misread):
    config = transformers.AutoConfig.from_pretrained(folder)
    values = config.to_dict()
    for path, value in misread.items():
        *parents, key = path.split(".")
        place = values
        for parent in parents:
            place = place[parent]
        place[key] = deepcopy(value)
    config = type(config).from_dict(values)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=dtype).eval()


def _only_in(phase, faulty, healthy):
    """Let the two models take turns on one cache. A pass over a single token counts as decoding."""
    wrong = faulty.forward

    def forward(input_ids, **kwargs):
        now = "decode" if input_ids.shape[1] == 1 else "prefill"
        return (wrong if now == phase else healthy.forward)(input_ids=input_ids, **kwargs)

    faulty.forward = forward
    return faulty


def _ending_in(named, tails):
    found = [item for name, item in named if f".{name}".endswith(tuple(f".{tail}" for tail in tails))]
    if not found:
        raise LookupError(f"no path ends in one of {tails}")
    return found


def each(edit, *tails):
    """Apply `edit` to each module whose path ends in one of `tails`."""

    def apply(model):
        for part in _ending_in(model.named_modules(), tails):
            edit(part)

    return apply


def reload(change, *tails):
    """Replace each weight whose path ends in one of `tails` by `change` of it."""

    def apply(model):
        for tensor in _ending_in(model.state_dict().items(), tails):
            tensor.copy_(change(tensor.clone()))

    return apply


def swap(first, second):
    """Load two weights of one shape into each other's places."""

    def apply(model):
        weights = model.state_dict().items()
        for one, other in zip(_ending_in(weights, [first]), _ending_in(weights, [second]), strict=True):
            kept = one.clone()
            one.copy_(other)
            other.copy_(kept)

    return apply


def computes(forward):
    """Replace a module's forward by `forward(module, ...)`."""

    def apply(part):
        part.forward = partial(forward, part)

    return apply


def before(change):
    """Pass a module's first argument through `change`."""
    return lambda part: part.register_forward_pre_hook(lambda _, args: (change(args[0]), *args[1:]))


def after(change):
    """Pass a module's output through `change`."""
    return lambda part: part.register_forward_hook(lambda _, args, output: change(output))


def keywords(change):
    """Override a module's keyword arguments with the dict `change(arguments)`."""
    return lambda part: part.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | change(kwargs)), with_kwargs=True
    )


def window(size):
    """Let a layer that keeps all its keys see only the last `size` of them."""

    def narrowed(kwargs):
        queries, mask = kwargs["position_ids"][0], kwargs["attention_mask"]
        distance = queries[:, None] - torch.arange(int(queries[-1]) + 1, device=queries.device)
        seen = ((distance >= 0) & (distance < size))[None, None]
        if mask is None:
            return {"attention_mask": seen}
        hidden = False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min
        return {"attention_mask": torch.where(seen, mask, hidden)}

    return keywords(narrowed)


skip = computes(lambda _, x: x)
"""Leave out a module that the signal passes through."""


def rms(x, group=None, eps=1e-6):
    """RMS normalization without weights, over the last axis or over each `group` of its values."""
    groups = x.float().unflatten(-1, (-1, group or x.shape[-1]))
    return (groups * (groups.square().mean(-1, keepdim=True) + eps).rsqrt()).flatten(-2).to(x.dtype)


def quantize(x, bits, rounding=torch.round):
    """A round trip through signed integers, with one scale for each row."""
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / (2 ** (bits - 1) - 1)
    return (rounding(x / scale) * scale).to(x.dtype)


def zero_tail(x, share):
    """Zero the last `share` of the last axis."""
    x = x.clone()
    x[..., -round(x.shape[-1] * share) :] = 0
    return x
