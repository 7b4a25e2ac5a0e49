"""A value of the config that live ignores, takes the default for, flips, has off by one, applies twice or misreads.

The keys are read off the model, so a new architecture needs nothing here.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from driftmatrix.checkpoint.spelling import stated_as
from driftmatrix.errors import UnrunnableError
from driftmatrix.explain.clues import Clues, Effort
from driftmatrix.explain.fitting import Setting
from driftmatrix.explain.hypothesis import Family, Hypothesis, Proposal
from driftmatrix.models.change import Change
from driftmatrix.models.settings import Key
from driftmatrix.models.traits import rope_of
from driftmatrix.statement import state

_NOT_COMPUTED_WITH = re.compile(
    r"^_|_ids?$|drop|initializer|^init_|^use_cache|^output_(att|hid|rou)|^return_|loss|jitter|dtype|label|^is_|"
    r"^max_position|^max_seq|"
    r"vocab|^hidden_size|intermediate_size|^model_type|^architectures|version$|kernel|implementation|window_layers|window_pattern"
)
"""Keys for training, generation or transformers' own bookkeeping, and the usual sizes of weights."""
_LIMIT = re.compile(r"cap|clip|clamp|limit|window|attention_chunk")
_AMOUNT = re.compile(r"scal|multipl|factor|theta|base|position_emb|cap|clip|limit|beta|alpha")
"""Keys whose value can be fitted though it is written as a whole number. Any other whole number is a count."""
_NO_LIMIT = 2**20
"""A cap or a window that changes nothing. Some models refuse to have none."""
_CAUSES = {
    "norm_epsilon": r"norm_eps",
    "rope_theta": r"rope|rotary",
    "mask": r"window|attention_chunk|layer_types|attention_layers",
    "soft_cap": r"soft_?cap",
    "activation": r"(^|_)act(ivation|$|_)",
    "qk_norm": r"qk_(layer)?_?norm",
    "attention_scale": r"attn_scalar|attention_multiplier|scale_attn",
    "missing_bias": r"(^|_)bias$",
    "output_scale": r"logits?_scal|lm_head_mult|output_multiplier",
}
"""The cause for keys of each pattern. Any other key's is `setting`."""
OTHERS = ("setting", "soft_cap", "activation", "qk_norm", "attention_scale", "missing_bias")
_ACTIVATIONS = ("silu", "gelu", "gelu_pytorch_tanh", "relu", "relu2")
_WORDS = (("softmax", "sigmoid"), ("greedy", "group_limited_greedy", "noaux_tc"))
"""Values of which one is easily taken for another."""


@dataclass(frozen=True)
class _Value:
    clues: Clues
    key: Key
    own: Any

    @property
    def name(self) -> str:
        return next(step for step in reversed(self.key) if isinstance(step, str))

    @property
    def cause(self) -> str:
        return _cause_of(self.key)

    @property
    def is_amount(self) -> bool:
        is_number = isinstance(self.own, float) or (type(self.own) is int and bool(_AMOUNT.search(self.name)))
        return is_number and 0 < self.own < math.inf

    def given(self, value: Any, how: str = "misread") -> Hypothesis:
        """Raises UnrunnableError if the model would need other weights for this value."""
        case = self.clues.case
        if (edit := case.settings.edit(self.key, value)) is None:
            raise UnrunnableError
        checkpoint, unlimited = case.reference.weights.checkpoint, how == "ignored" and value == _NO_LIMIT
        name, is_stated = stated_as(checkpoint.config, self.key, self.own)
        shown = {"value": None if unlimited else value, "own": self.own}
        found = state("misread", key=name, how=how, **shown, stated=is_stated and not checkpoint.gguf)
        # An epsilon that wrecks the output does so through the first layers of every token, and so through the cache.
        far = self.cause == "rope_theta" or (self.cause == "norm_epsilon" and self.clues.effort >= Effort.GROSS)
        return Hypothesis(self.cause, found, Change(edit, ("",), far=far), key=name)


def _cause_of(key: Key) -> str:
    path = ".".join(map(str, key))
    return next((cause for cause, pattern in _CAUSES.items() if re.search(pattern, path)), "setting")


def of(*causes: str) -> Callable[[Clues], Iterator[Proposal]]:
    """The hypotheses about the keys that have these causes."""
    return partial(_hypotheses, causes)


def _hypotheses(causes: tuple[str, ...], clues: Clues) -> Iterator[Proposal]:
    if not any(_cause_of((name,)) in causes for name in vars(clues.model.config)) and causes != OTHERS:
        return
    settings = clues.case.settings
    values = settings.values() | _implied(clues)
    for one in (_Value(clues, key, own) for key, own in values.items()):
        if one.cause not in causes or _NOT_COMPUTED_WITH.search(one.name) or not _may_matter(one):
            continue
        if clues.effort < Effort.POINTED:
            yield from _slight(one)
        elif settings.is_read(one.key, clues.model):
            yield from _proposals(one, values)


def _implied(clues: Clues) -> dict[Key, Any]:
    """YaRN and LongRoPE work out their gain, unless the config states it."""
    rope = rope_of(clues.model)
    return {("rope_parameters", "attention_factor"): rope.gain} if rope and rope.gain != 1 else {}


def _may_matter(one: _Value) -> bool:
    span = one.clues.span
    if one.cause == "norm_epsilon":  # which would show in the first layers
        return not (span and (span.off[0][0] > 1 or span.shape.attending[0]))
    return one.cause != "mask" or type(one.own) is not int or 1 < one.own <= one.clues.length


def _slight(one: _Value) -> Iterator[Proposal]:
    """The few that a brief search tries. Most of them often stay under the bounds."""
    if (one.cause == "mask" and type(one.own) is int) or (one.cause == "output_scale" and one.is_amount):
        yield from _given(one, list(_others(one)))
    elif one.name == "rope_type" and one.own != "default":
        yield from _given(one, [("default", "ignored")])
    elif (one.cause == "norm_epsilon" or one.name == "rope_theta") and one.is_amount:
        yield _family(one)


def _proposals(one: _Value, values: dict[Key, Any]) -> Iterator[Proposal]:
    found = list(_given(one, [*_others(one), *_borrowed(one, values)]))
    yield from found
    if found and one.is_amount and one.cause != "output_scale":
        yield _family(one)


def _given(one: _Value, options: list[tuple[Any, str]]) -> Iterator[Hypothesis]:
    """A hypothesis for each value that is new, and that the model can be given."""
    settings, seen, refused = one.clues.case.settings, [one.own], 0
    for value, how in options:
        if value in seen:
            continue
        seen.append(value)
        if not settings.edit(one.key, value):
            if (refused := refused + 1) == len(seen) - 1 and type(one.own) is int:
                return  # it is the size of some weight
        elif one.clues.effort < Effort.POINTED or settings.has_effect(one.key, value, one.clues.model):
            yield one.given(value, how)
        elif type(one.own) in (int, float):
            return


def _others(one: _Value) -> Iterator[tuple[Any, str]]:
    """The values that follow from the model's own, each with how it comes about."""
    own = one.own
    if isinstance(own, bool):
        yield not own, "ignored" if own else "misread"
    elif type(own) in (int, float) and _LIMIT.search(one.name):
        yield _NO_LIMIT, "ignored"
        yield from [] if one.is_amount else [(own + 1, "misread"), (own - 1, "misread")]
    elif one.is_amount and (one.cause == "norm_epsilon" or one.name == "rope_theta"):
        yield from ((own * 10, "misread"), (own / 10, "misread"))
    elif one.is_amount:
        yield from ((1.0, "ignored"), (own * own, "twice"), (1 / own, "inverse"))
    elif isinstance(own, int):
        yield from ((value, "misread") for value in (own - 1, own + 1, own // 2, own * 2, *[1] * (own <= 16)))
    elif isinstance(own, str):
        like = _WORDS if one.cause != "activation" else [(own, *_ACTIVATIONS)]
        yield from ((word, "misread") for words in like if own in words for word in words)
        yield from [("default", "ignored"), ("linear", "misread")] * (one.name == "rope_type" and own != "default")
    elif isinstance(own, list | tuple) and own and all(isinstance(item, int | float | str) for item in own):
        yield from _lists(list(own), one.clues.model.config.num_hidden_layers)


def _lists(own: list[Any], layers: int) -> Iterator[tuple[Any, str]]:
    if all(isinstance(item, float) for item in own):
        yield [1.0] * len(own), "ignored"
    elif len(own) == layers and len(kinds := list(dict.fromkeys(own))) < 4:
        yield from (([kind] * layers, "ignored") for kind in kinds)
        yield from ((own[step:] + own[:step], "shifted") for step in (1, -1))
        yield [kinds[kinds.index(item) - 1] for item in own], "misread"


def _borrowed(one: _Value, values: dict[Key, Any]) -> Iterator[tuple[Any, str]]:
    """The values that live may have from elsewhere: a default, or the same key for another kind of layer."""
    if isinstance(one.own, dict):
        siblings = (value for key, value in values.items() if one.key[1:] and key[:-1] == one.key[:-1])
        for other in (value for value in siblings if isinstance(value, dict)):
            yield from ((value, "misread") for value in (other, {**other, **_amounts_of(one.own)}))
        return
    for default in one.clues.case.settings.defaults(one.name):
        is_alike = type(default) is type(one.own) or (one.is_amount and type(default) in (int, float))
        yield from [(default, "default")] * is_alike
    for key, value in values.items():
        twins = key[-1] == one.key[-1] or (key[:-1] == one.key[:-1] and isinstance(value, list))
        if one.key[1:] and key[0] == one.key[0] and twins and type(value) is type(one.own):
            yield value, "misread"


def _amounts_of(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if not isinstance(value, str)}


def _family(one: _Value) -> Family:
    own = float(one.own)
    if one.cause == "norm_epsilon":
        setting = Setting(own, (own * 10, own * 1e3, 1.0), least_change=0.05)
    elif one.name == "rope_theta":
        setting = Setting(
            own, (own * 0.8, own * 0.1, own * 0.01, own * 0.3, own * 2, own * 10), power=-0.1, least_change=0.01
        )
    else:
        setting = Setting(own, (own * 0.8, own * 2, own / 4), least_change=1e-3)
    return Family(one.given, setting)
