"""What a model keeps from one token to the next, as a forward pass of it showed."""

from dataclasses import dataclass

Side = tuple[int, int]
"""The heads of a layer's K or V, and the dimensions of each."""
ABSENT: Side = (0, 1)
"""The side of a layer that keeps no K and V of its own."""
SIDES = ("K", "V")
LATENT_SIDES = ("latent", "RoPE key")


@dataclass(frozen=True)
class State:
    """A tensor that stands for all tokens so far, such as a convolution's last inputs or a recurrent state."""

    name: str
    """Such as `layers.3.recurrent`."""
    shape: tuple[int | None, ...]
    """The shape for one request. An axis that grows with the tokens is None."""
    wide: bool = False
    """The model keeps it in FP32 even when it computes in 16 bits."""
    whole: bool = False
    """The state holds whole numbers, and is carried along but not judged."""

    def fits(self, given: tuple[int, ...]) -> bool:
        """A convolution's state may lack its oldest input, which no later token reads."""
        if len(given) != len(self.shape):
            return False
        if kind_of(self.name) == "conv" and (*given[:-1], given[-1] + 1) == self.shape:
            return True
        return all(wanted in (None, size) for wanted, size in zip(self.shape, given, strict=True))

    @property
    def axes(self) -> str:
        return f"[{', '.join('any' if size is None else str(size) for size in self.shape)}]"


def layer_of(name: str) -> int | None:
    """The layer that a state belongs to; None in the few models that keep one tensor for all layers."""
    return int(name.split(".")[1]) if name.startswith("layers.") else None


def role_of(name: str) -> str:
    """A state's name without its layer."""
    return name if layer_of(name) is None else name.split(".", 2)[2]


def kind_of(name: str) -> str:
    return role_of(name).partition(".")[0]


@dataclass(frozen=True)
class Switch:
    """RoPE has other frequencies in a sequence of more than `length` tokens."""

    length: int
    recomputes: bool
    """Earlier tokens get them too, as in LongRoPE, so a sequence that grows past `length` is prefilled again."""


@dataclass(frozen=True)
class Shape:
    layers: int
    kv_heads: int
    head_dim: int
    """This and `kv_heads` are those of the first K."""
    vocab: int
    rotary_dim: int
    """How many leading dimensions of a head RoPE turns; 0 for a model without RoPE."""
    uneven: tuple[tuple[Side, Side], ...] = ()
    """Each layer's K and V, unless all of them are alike."""
    states: tuple[State, ...] = ()
    latent: bool = False
    """In place of K and V, the model keeps the latent vector that both are made from, and the part of K that RoPE
    turns.
    """
    chooses: bool = False
    """The model picks experts, or tokens to attend to, and rounding can flip a pick."""

    switch: Switch | None = None

    def is_switched(self, tokens: int) -> bool:
        return self.switch is not None and tokens > self.switch.length

    def recomputes(self, prompt: int, output: int) -> bool:
        """Whether a request with this many prompt and output tokens is prefilled again in mid-output."""
        crosses = self.is_switched(prompt + output - 1) and not self.is_switched(prompt)
        return crosses and self.switch is not None and self.switch.recomputes

    def sides(self, layer: int) -> tuple[Side, Side]:
        return self.uneven[layer] if self.uneven else ((self.kv_heads, self.head_dim),) * 2

    @property
    def attending(self) -> list[int]:
        """The layers that keep K and V."""
        return [layer for layer in range(self.layers) if self.sides(layer)[0] != ABSENT]

    @property
    def most_heads(self) -> int:
        return max(heads for layer in range(self.layers) for heads, _ in self.sides(layer))

    @property
    def plain(self) -> bool:
        return not (self.uneven or self.states)

    @property
    def side_names(self) -> tuple[str, str]:
        return LATENT_SIDES if self.latent else SIDES

    @property
    def per_token(self) -> int:
        """How many values one token adds to K and V."""
        return sum(heads * dim for layer in range(self.layers) for heads, dim in self.sides(layer))

    @property
    def states_grow(self) -> bool:
        """Whether a state grows with the tokens. If so, the states of two requests cannot be stacked into one batch."""
        return any(None in state.shape for state in self.states)
