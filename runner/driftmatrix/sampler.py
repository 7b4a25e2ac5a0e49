"""How a route chooses a token when it is not greedy."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sampler:
    """The logits are divided by the temperature, and then cut to the top k, and those to the top p."""

    temperature: float
    top_k: int | None = None
    top_p: float = 1.0
    unmodelled: str | None = None
    """The name of a further setting, such as `min_p`, with which the choices cannot be tested."""

    @property
    def is_greedy(self) -> bool:
        return not self.unmodelled and (self.temperature == 0 or self.top_k == 1)


def sampler_of(temperature: float, top_k: int | None, top_p: float, unmodelled: str | None = None) -> Sampler | None:
    """None without a temperature. A `top_k` of 0 or less is how servers spell none."""
    if not unmodelled and temperature == 0:
        return None
    return Sampler(temperature, top_k if top_k and top_k > 0 else None, top_p, unmodelled)
