"""Another activation function."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from driftmatrix.explain.clues import Clues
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
    for place, name in product(clues.modules("activation"), _FUNCTIONS):
        own = type(clues.part(place)).__name__.removesuffix("Activation")
        yield place.edited("activation", state("activation", function=name, own=own), _applying(_FUNCTIONS[name]))


def _applying(function: Callable[[Tensor], Tensor]) -> Edit:
    return with_output(lambda _model, _path, given, _own: function(given))
