import itertools
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from driftmatrix import load_audit
from driftmatrix.explain import probes
from driftmatrix.kv.cache import mapped
from driftmatrix.kv.paged import PagedLanes
from driftmatrix.models.model import Model
from driftmatrix.plan.expand import boundary_lengths
from driftmatrix.plan.names import PROBES
from driftmatrix.records.store import write_record
from driftmatrix.routes.paged.route import PagedRoute
from driftmatrix.selftest.edits import with_epsilon, with_positions
from driftmatrix.selftest.planted import Fault, PlantedRoute
from tests.cells import audit, make_cell, requests_of, session


def planted(**parts):
    return partial(PlantedRoute, fault=Fault(**parts))


def with_lanes(kind):
    class Route(PagedRoute):
        def lanes(self, context, model):
            return kind(self.session.weights.shape, self.cell.concurrency, context, 16, model.dtype, model.device)

    return Route


def with_head(edit):
    class Route(PagedRoute):
        def decoder_model(self):
            module = super().decoder_model().twin()
            module.lm_head.register_forward_hook(lambda _head, _inputs, logits: edit(logits))
            return Model(module, torch.bfloat16)

    return Route


class SwappingHeads(PagedLanes):
    def admit(self, kv):
        return super().admit(mapped(kv, lambda _layer, _side, x: x.flip(0)))


class Leaking(PagedLanes):
    """Takes a block that is not fresh for one that is already written."""

    def admit(self, kv):
        stale = [side[:, self._free[-1]].clone() for layer in self.pool for side in layer]
        lane = super().admit(kv)
        if (stale[0] != 77).any():
            for side, block in zip((side for layer in self.pool for side in layer), stale, strict=True):
                side[:, self.tables[lane][0]] = block
        return lane


class RestartingPositions(PagedRoute):
    def producer(self):
        fault = Fault(producer=with_positions(lambda p: p % (self.cell.width or 10**6)))
        return PlantedRoute(self.cell, self.session, fault).producer()


def sometimes_scaled():
    calls = itertools.count()
    return planted(cache=lambda kv, _: [(k, v * factor) for factor in [1.1 + next(calls) / 10] for k, v in kv])


STAGES = {
    "prefill_shape": RestartingPositions,
    "producer": planted(producer=with_epsilon(0.01)),
    "handover": with_lanes(SwappingHeads),
    "decode": planted(decoder=with_positions(lambda p: p + 1)),
    "head": with_head(lambda logits: logits + torch.arange(260) % 2),
    "nondeterminism": sometimes_scaled(),
    "input": planted(ids=lambda ids: [256, *ids[:-1]]),
}


@pytest.mark.parametrize("stage", STAGES)
def test_a_fault_planted_in_a_stage_is_traced_to_it(tiny, stage):
    record = audit(tiny(), STAGES[stage], width=16, probes="auto")
    assert (record["verdict"], record["stage"]) == ("drift", stage), record["finding"]


def answers(record):
    return {probe["probe"]: probe for probe in record["probes"]}


def test_every_probe_answers_in_a_sentence_or_says_why_it_does_not_apply(tiny):
    files = {path.stem for path in Path(probes.__file__).parent.glob("*.py") if "\ndef probe(" in path.read_text()}
    assert files == set(PROBES)
    given = answers(audit(tiny(), width=16, batch=2, concurrency=2, probes=PROBES, probe_widths=(7,)))
    assert all(given[name]["answer"].endswith(".") for name in PROBES)
    assert {name for name in PROBES if given[name]["verdict"] not in ("exact", "noise")} == {
        "prefix_cache",
        "compare",
        "front_end",
    }
    assert "pieces of 7" in given["matched_prefill"]["answer"]


def test_auto_runs_nothing_for_a_request_that_does_not_differ_and_stops_when_settled(tiny):
    assert audit(tiny(), probes="auto")["probes"] == []
    assert list(answers(audit(tiny(), STAGES["producer"], probes="auto"))) == ["kv_repeat"]


def test_a_control_that_changes_no_bit_says_so(tiny):
    answer = answers(audit(tiny(), probes=("kv_replay",)))["kv_replay"]["requests"][0]
    assert (answer["changed_bits"], answer["answer"].count("the same bits as before")) == (False, 2)


def test_kv_replay_tells_a_bad_cache_from_a_bad_decoder(tiny):
    for stage, expected in (("producer", [True, False]), ("decode", [False, True])):
        text = answers(audit(tiny(), STAGES[stage], probes=("kv_replay",)))["kv_replay"]["answer"]
        assert ["beyond rounding" in half for half in text.split("On the reference's cache")] == expected


def test_lane_reuse_and_the_importers_find_what_only_they_look_at(tiny):
    record = audit(tiny(), with_lanes(Leaking), requests=1, probes=("lane_reuse",))
    assert (record["verdict"], answers(record)["lane_reuse"]["verdict"]) == ("drift", "drift")
    assert (record["stage"], "on the blocks of a cancelled request" in record["finding"]) == ("handover", True)
    answer = answers(audit(tiny(), with_lanes(SwappingHeads), probes=("importers",)))["importers"]["requests"][0]
    assert (answer["verdict"], answer["readback"]) == ("drift", {"exact": 6, "total": 12})


def test_solo_finds_a_fault_that_needs_neighbours(tiny):
    route = with_head(lambda logits: logits.roll(1, dims=0))
    record = audit(tiny(), route, concurrency=2, probes=("solo",))
    assert (record["verdict"], answers(record)["solo"]["verdict"]) == ("drift", "exact")
    assert "goes away when the request runs alone" in record["finding"]


@pytest.mark.slow(inline=True)
def test_a_constructed_tie_is_reported_as_rounding_with_fp32_on_lives_side(tiny, tmp_path):
    """Two tokens get head rows that are equal in BF16 but not as stored, and live breaks ties the other way."""
    source = tiny(dtype=torch.float32)
    tokens = audit(source, requests=1)["requests"][0]["reference"]["ids"]
    step = next(index for index in range(1, 16) if tokens[index] not in tokens[:index])
    shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    weights = load_file(tmp_path / "model.safetensors")
    head = weights["lm_head.weight"]
    head[tokens[step]] = head[tokens[step]].bfloat16().float()
    head[259] = head[tokens[step]] * 1.001
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})

    route = planted(choose=lambda logits, _seen: 259 if logits[259] == logits.max() else int(logits.argmax()))
    record = audit(str(tmp_path), route, requests=1, probes=("forced_prefix", "head_precision"))
    request, forced = record["requests"][0], answers(record)["forced_prefix"]["requests"][0]
    assert (record["verdict"], record["first_difference"], record["stage"]) == ("noise", step, "head")
    assert "tie in BF16. The FP32 oracle picks live's token." in record["finding"]
    assert (request["divergence"]["reference_margin_steps"], request["timings_comparable"]) == (0, False)
    assert "tie in BF16" in forced["answer"]
    assert "rounded cache, picks live's" in forced["answer"]
    assert "The oracle" not in forced["answer"]
    assert [row[-1] > 0 for row in forced["table"][1:]] == [False, False, True, True, False, False]
    assert f"still at token {step}" in answers(record)["head_precision"]["answer"]


def test_forced_prefix_says_so_where_the_oracle_leans_the_other_way(tiny, tmp_path):
    """A new head row is one token's, tilted to win on the rounded cache and to lose on the oracle's."""
    source = tiny(dtype=torch.float32)
    cell = make_cell(source, requests=1)
    reference, (request,) = session(source).reference(cell), requests_of(source, requests=1)
    free = reference.free(request)
    step = next(index for index in range(1, 16) if free.tokens[index] not in free.tokens[:index])
    rounded = reference.stepwise("fp32").decode(request, free.produced, free.tokens).logits[step, :259]
    true = reference.yardstick(request, free.tokens, free).oracle.logits[step, :259]
    shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    weights = load_file(tmp_path / "model.safetensors")
    head = weights["lm_head.weight"]
    head[259] = head[free.tokens[step]] + (rounded / rounded.norm() - true / true.norm()) @ head[:259]
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})

    record = audit(str(tmp_path), requests=1, probes=("forced_prefix",), probe_prefix=free.tokens[:step])
    decoder, oracle = answers(record)["forced_prefix"]["answer"].split("The oracle, which also computes the cache")
    assert "(id 259) on both caches" in decoder
    assert f"(id {free.tokens[step]}) by" in oracle


def test_repeats_that_differ_within_the_floor_are_noise_and_shown(tiny):
    calls = itertools.count()

    def nudge(kv, _producer):
        kv[-1][1][0, -1, next(calls)] *= 1 + 2**-7
        return kv

    record = audit(tiny(), planted(cache=nudge), repeats=2, requests=1, output=1)
    assert (record["verdict"], record["requests"][0]["repeats"]["bit_equal"]) == ("noise", False)
    assert "Repeats of the request differ" in record["finding"]


def test_a_probe_that_fails_costs_only_its_own_row(tiny):
    class Once(PagedRoute):
        def varied(self, cell):
            raise MemoryError("no room")

    record = audit(tiny(), Once, probes=("lane_reuse",))
    assert (record["verdict"], answers(record)["lane_reuse"]["verdict"]) == ("exact", "error")


def test_a_decoder_that_is_wrong_in_another_way_each_time_is_nondeterminism(tiny):
    record = audit(tiny(), with_head(lambda logits: logits + torch.randn_like(logits)), repeats=2)
    assert (record["verdict"], record["stage"], record["other_stages"]) == ("drift", "nondeterminism", ["head"])


def test_a_borderline_prompt_slot_does_not_take_the_blame_for_a_clear_decode_fault(tiny):
    def scaled(factor, kv, _producer):
        kv[1][1][0, 20] *= factor
        return kv

    nudges = (partial(scaled, 1 + percent / 100) for percent in range(4, 16))
    firsts = ((one, audit(tiny(), planted(cache=one), requests=1, activations=False)["requests"][0]) for one in nudges)
    nudge = next(
        one for one, first in firsts if any(ratio["ratio"] > ratio["bound"] > ratio["low"] for ratio in first["ratios"])
    )
    record = audit(tiny(), planted(cache=nudge, decoder=with_positions(lambda p: p + 1)), requests=1)
    assert (record["stage"], record["cause"]) == ("decode", "positions")


def test_an_overflow_that_the_reference_shares_is_traced_to_its_first_layer(tiny, tmp_path):
    shutil.copytree(tiny(), tmp_path, dirs_exist_ok=True)
    weights = load_file(tmp_path / "model.safetensors")
    weights["model.layers.0.mlp.down_proj.weight"] *= 1e5
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    record = audit(str(tmp_path), precision="fp16")
    assert (record["verdict"], record["stage"], record["cause"]) == ("drift", "producer", "overflow")
    assert "first appears in layer 1" in record["finding"]


@pytest.mark.slow
def test_failures_at_the_boundaries_are_summed_up_as_a_length_rule(tiny, tmp_path):
    def drop_a_full_last_piece(kv, _producer):
        if kv[0][0].shape[1] % 16 == 0:
            kv[1][1][:, -16:] = 0
        return kv

    for length in boundary_lengths(16, 8, 49):
        record = audit(tiny(), planted(cache=drop_a_full_last_piece), input=length, width=16, block_size=8, requests=1)
        write_record(tmp_path, {**record, "id": str(length)})
    assert "fails only where input is a multiple of 16" in load_audit(tmp_path).summary


def test_decode_positions_off_by_one_after_a_long_prompt_are_not_taken_for_rope_scaling(tiny):
    route = planted(decoder=with_positions(lambda p: p - 1))
    assert audit(tiny(max_position_embeddings=2048), route, input=2000, output=6, requests=1)["cause"] == "positions"
