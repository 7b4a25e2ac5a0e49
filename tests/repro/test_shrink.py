import pytest

from driftmatrix.repro.shrink import Shrinker, Workload

PROMPTS = tuple(tuple(range(first, first + 256)) for first in range(0, 8000, 1000))
LARGE = Workload(PROMPTS, concurrency=8, batch=4, output=64)


def shrunk(fails, reruns=60, worst=3, **options):
    tried = []
    shrinker = Shrinker(LARGE, lambda workload: tried.append(workload) or fails(workload), reruns, edges=[64])
    shrinker.shrink(worst, **options)
    assert fails(shrinker.smallest) and len(tried) == len(set(tried)) <= reruns
    return shrinker


@pytest.mark.parametrize(
    ("fails", "lengths", "concurrency", "output"),
    [
        (lambda w: True, [1], 1, 1),
        (lambda w: len(w.prompts[0]) > 77, [78], 1, 1),
        (lambda w: len(w.prompts[0]) % 64 == 0, [64], 1, 1),
        (lambda w: w.output >= 19, [1], 1, 19),
        (lambda w: w.concurrency >= 3, [1, 1, 1], 3, 1),
    ],
)
def test_it_finds_the_smallest_workload_that_fails(fails, lengths, concurrency, output):
    found = shrunk(fails).smallest
    assert (list(map(len, found.prompts)), found.concurrency, found.batch, found.output) == (
        lengths,
        concurrency,
        1,
        output,
    )


def test_a_neighbour_that_the_fault_needs_is_kept():
    found = shrunk(lambda w: {3000, 6000} <= {prompt[0] for prompt in w.prompts}).smallest
    assert found.prompts == ((3000,), (6000,))


def test_it_stops_at_its_reruns_and_says_so():
    shrinker = shrunk(lambda w: len(w.prompts[0]) > 77, reruns=3)
    assert (shrinker.exhausted, len(shrinker.smallest.prompts)) == (True, 1)
    assert not shrunk(lambda w: True).exhausted


def test_it_keeps_the_outputs_that_a_pass_needs():
    assert shrunk(lambda w: True, least_output=16).smallest.output == 16
