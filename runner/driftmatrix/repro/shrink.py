"""Searches for the smallest workload that still fails the same way. It knows nothing of routes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Uncut:
    """A prompt with pictures or tools, which cannot be cut."""

    ids: tuple[int, ...]
    entry: str
    """As a line of a prompt file, with its pictures in it."""

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[int]:
        return iter(self.ids)


Prompt = tuple[int, ...] | Uncut


@dataclass(frozen=True)
class Workload:
    prompts: tuple[Prompt, ...]
    concurrency: int
    batch: int
    output: int


@dataclass
class Shrinker:
    smallest: Workload
    fails: Callable[[Workload], bool]
    reruns: int
    """How many more times `fails` may be called."""
    edges: Sequence[int] = ()
    """Widths and block sizes. A fault may need the prompt to end where it does within one of these."""
    exhausted: bool = False
    """Something smaller was left untried, for want of reruns."""
    _passing: set[Workload] = field(default_factory=set)

    def shrink(self, worst: int, least_output: int = 1, outputs: Iterable[int] = ()) -> None:
        """`worst` is the index of the prompt that failed worst. `outputs` are lengths that are likely to be enough."""
        self._fewer_prompts(self.smallest.prompts[worst])
        self._lower(self.smallest.concurrency, lambda n: replace(self.smallest, concurrency=n), [2])
        self._lower(self.smallest.batch, lambda n: replace(self.smallest, batch=n), [2])
        self._lower(self.smallest.output, lambda n: replace(self.smallest, output=n), [2, *outputs], least_output)
        for index, prompt in enumerate(self.smallest.prompts):
            if isinstance(prompt, Uncut):
                continue

            def cut(length: int, index: int = index, prompt: tuple[int, ...] = prompt) -> Workload:
                prompts = self.smallest.prompts
                return replace(self.smallest, prompts=(*prompts[:index], prompt[:length], *prompts[index + 1 :]))

            alike = (len(prompt) % edge + more for edge in self.edges for more in (0, edge))
            self._lower(len(prompt), cut, [2, 8, *alike, *(edge + 1 for edge in self.edges)])

    def _takes(self, workload: Workload) -> bool:
        most = len(workload.prompts)
        workload = replace(workload, concurrency=min(workload.concurrency, most), batch=min(workload.batch, most))
        if workload == self.smallest or workload in self._passing:
            return workload == self.smallest
        if self.reruns <= 0:
            self.exhausted = True
            return False
        self.reruns -= 1
        if not self.fails(workload):
            self._passing.add(workload)
            return False
        self.smallest = workload
        return True

    def _fewer_prompts(self, worst: Prompt) -> None:
        """Tries the worst prompt alone. If that passes, leaves out ever smaller runs of the other prompts."""
        if self._takes(replace(self.smallest, prompts=(worst,))):
            return
        size = len(self.smallest.prompts) // 2
        while size and not self.exhausted:
            others = [prompt for prompt in self.smallest.prompts if prompt is not worst]
            for start in range(0, len(others), size):
                gone = others[start : start + size]
                kept = tuple(prompt for prompt in self.smallest.prompts if not any(prompt is one for one in gone))
                self._takes(replace(self.smallest, prompts=kept))
            size //= 2

    def _lower(self, high: int, make: Callable[[int], Workload], likely: Iterable[int], least: int = 1) -> None:
        """Tries `least` and the `likely` values from below, and then halves the gap to the largest that passed."""
        low = least - 1
        for value in sorted({value for value in (least, *likely) if least <= value < high}):
            if self._takes(make(value)):
                high = value
                break
            low = value
        while high - low > 1 and not self.exhausted:
            middle = (low + high) // 2
            low, high = (low, middle) if self._takes(make(middle)) else (middle, high)
