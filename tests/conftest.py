import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run two at a time, and tiny models gain nothing from more

if os.environ.get("DRIFTMATRIX_TEST_DEVICE") == "sim":
    import tests.second_device  # noqa: F401

from contextlib import nullcontext
from functools import cache

import pytest

from tests.any_model import save_any
from tests.cells import inline_engines, inline_worker
from tests.tiny import save_tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family, **config)` is the folder of a tiny checkpoint. Tests must not change it."""
    made = {}

    def checkpoint(family="llama", **changes):
        key = repr((family, changes))
        if key not in made:
            made[key] = save_tiny(tmp_path_factory.mktemp(family), family, **changes)
        return made[key]

    return checkpoint


@pytest.fixture(scope="session")
def any_model(tmp_path_factory):
    """`any_model(model_type)` is the folder of a tiny checkpoint of any type. Tests must not change it."""
    return cache(lambda model_type: save_any(tmp_path_factory.mktemp(model_type), model_type))


@pytest.fixture(autouse=True)
def _worker(request):
    """Only a slow test starts a worker process, and not even that with `slow(inline=True)`."""
    slow = request.node.get_closest_marker("slow")
    with nullcontext() if slow and not slow.kwargs.get("inline") else inline_worker():
        yield


@pytest.fixture
def engines_inline():
    with inline_engines():
        yield
