"""The self-test's verdicts, causes and modules for fixed seeds, as a net under changes to the core.

The runs are in FP32, where each planted fault is far from every bound, so that the CPU's rounding does not decide them.
`python -m tests.selftest.test_frozen` writes the file again, after a change that is meant to alter a result.
"""

import json
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest

from driftmatrix.records import store
from driftmatrix.selftest import trials
from tests.cells import cli
from tests.tiny import save_tiny

FROZEN = Path(__file__).with_name("frozen.json")
RUNS = {
    "causes": ("qwen3", "input=64", "faults=38", "healthy=6", "seed=1"),
    "operators": ("llama", "input=16", "output=6", "faults=21", "healthy=6", "seed=1"),
}


def outcomes(model, plant, out):
    with patch.object(trials, "find_spec", lambda _name: None):  # as without OpenVINO, whose export is slow
        cli("selftest", f"model={model}", f"plant={plant}", "precision=fp32", *RUNS[plant][1:], f"out={out}")
    records = (store.read_record(store.record_path(out, cell["id"])) for cell in store.read_plan(out)["cells"])
    passes = {"exact": "pass", "noise": "pass"}
    return [
        [one["cell"]["planted"], passes.get(one["verdict"], one["verdict"]), one["cause"], one["operator"]]
        for one in records
    ]


@pytest.mark.slow
@pytest.mark.parametrize("plant", RUNS)
def test_the_self_test_finds_what_it_found_before(tiny, tmp_path, plant):
    assert outcomes(tiny(RUNS[plant][0]), plant, tmp_path) == json.loads(FROZEN.read_text())[plant]


if __name__ == "__main__":
    lists = []
    for plant, (family, *_) in RUNS.items():
        with tempfile.TemporaryDirectory() as folder:
            rows = outcomes(save_tiny(Path(folder, "model"), family), plant, Path(folder, "out"))
        lists.append(f'"{plant}": [\n' + ",\n".join(map(json.dumps, rows)) + "\n]")
    FROZEN.write_text("{\n" + ",\n".join(lists) + "\n}\n")
