import pytest
import torch

from driftmatrix.checking.record import run_cell
from driftmatrix.checkpoint.locate import locate
from driftmatrix.kv import spool
from driftmatrix.reference import scoring
from driftmatrix.reference.reuse import Reuse
from driftmatrix.reference.stepwise import Stepwise
from driftmatrix.session import Session
from tests.cells import make_cell, planned


def outcomes(model, folder, reuse_mb):
    kept = Session.of(locate(model), folder, reuse_mb)
    cells = [
        make_cell(
            model, precision=precision, output=output, concurrency=concurrency, prefill_precision="fp32", probes="auto"
        )
        for precision in ("bf16", "fp16")
        for output in (8, 24, 12)
        for concurrency in (1, 2)
    ]
    records = [run_cell(planned(cell), kept) for cell in cells]
    keys = ("verdict", "first_difference", "stage")
    return [
        ([r[key] for key in keys], r["live"]["ids"], r["reference"]["ids"])
        for record in records
        for r in record["requests"]
    ]


@pytest.mark.slow
def test_neither_reuse_nor_spooling_changes_a_verdict_token_or_first_difference(tiny, tmp_path, monkeypatch):
    fresh = outcomes(tiny(), tmp_path, 0)
    monkeypatch.setattr(spool, "IN_MEMORY", 1000)
    assert outcomes(tiny(), tmp_path, 256) == fresh


def test_reference_and_oracle_run_once_across_cells_and_output_lengths(tiny, tmp_path, monkeypatch):
    calls = []
    for owner, name in ((Stepwise, "prefill"), (Stepwise, "decode"), (scoring, "prefill"), (scoring, "score")):
        real = getattr(owner, name)

        def counted(*arguments, real=real, name=name):
            calls.append(name)
            return real(*arguments)

        monkeypatch.setattr(owner, name, counted)
    kept = Session.of(locate(tiny()), tmp_path, 256)
    for output, block_size in ((24, 16), (24, 4), (8, 16)):
        assert (
            run_cell(planned(make_cell(tiny(), output=output, block_size=block_size, requests=1)), kept)["verdict"]
            == "exact"
        )
    assert sorted(calls) == ["decode", "prefill", "prefill", "score"]


def test_what_is_kept_is_bounded_and_can_be_forgotten():
    reuse = Reuse(limit=100)
    for name in "abc":
        reuse.put(name, None, name, 40, owner=name)
        reuse.get("a")
    assert [reuse.get(name) for name in "abc"] == ["a", None, "c"]
    reuse.forget("a")
    assert (reuse.get("a"), reuse.nbytes) == (None, 40)


def test_a_spooled_cache_reads_back_bit_for_bit_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "IN_MEMORY", 0)
    layers = [(torch.randn(3, 5, 4).bfloat16(), torch.randn(3, 5, 4).bfloat16()) for _ in range(3)]
    torch.testing.assert_close(list(spool.Spool(tmp_path, layers)), layers, atol=0, rtol=0)
    assert not list(tmp_path.iterdir())
