"""Another activation function."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from driftmatrix.explain.clues import Clues, Effort
from driftmatrix.explain.hypothesis import Hypothesis
from driftmatrix.models.change import Edit
from driftmatrix.models.edits import with_output
from driftmatrix.statement import state

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "SiLU": F.silu,
    "GELU": F.gelu,
    "GELU's tanh approximation": partial(F.gelu, approximate="tanh"),
    "quick GELU": lambda x: x * (1.702 * x).sigmoid(),
    "ReLU": F.relu,
    "squared ReLU": lambda x: F.relu(x).square(),
    "Mish": F.mish,
    "a sigmoid": torch.sigmoid,
    "no activation function": lambda x: x.clone(),
}


def hypotheses(clues: Clues) -> Iterator[Hypothesis]:
    names = [name for name in _FUNCTIONS if "GELU" in name or clues.effort > Effort.FINE]  # only these are so alike
    for place, name in product(clues.modules("activation"), names):
        own = type(clues.part(place)).__name__.removesuffix("Activation")
        if "GELU" in own.upper() or clues.effort > Effort.FINE:
            found = state("activation", function=name, own=own)
            yield place.edited("activation", found, _applying(_FUNCTIONS[name]))


def _applying(function: Callable[[Tensor], Tensor]) -> Edit:
    return with_output(lambda _model, _path, given, _own: function(given))
