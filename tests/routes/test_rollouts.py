"""RL rollouts: each side's verdict and cause, the frameworks' files, and the batch's figures."""

import json
import os
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

import driftmatrix
from tests import rl
from tests.cells import audit, cli, live_rows, load

BF16 = torch.bfloat16
SLOW = pytest.mark.slow(inline=True)
PROMPTS = rl.random_prompts(32)


@pytest.fixture(scope="module")
def base(tiny):
    return tiny(initializer_range=0.12, vocab_size=260)


@cache
def model_of(folder, dtype=BF16):
    return load(folder, dtype)


@cache
def healthy(folder, dtype=BF16):
    return rl.train(model_of(folder, dtype), rl.sample(model_of(folder, dtype), PROMPTS, tool=range(10, 14)))


def sides(base, tmp_path, lines, **keys):
    file = rl.write_log(tmp_path / "rollouts.jsonl", lines)
    return [audit(base, file=file, recorded=True, side=side, **keys) for side in ("rollout", "trainer")]


def outcomes(records):
    assert not any("search failed" in one["finding"] for one in records), [one["finding"] for one in records]
    return [one["cause"] or one["verdict"] for one in records]


def traces(base, tmp_path, *words):
    done = cli("traces", *words, f"model={base}", f"out={tmp_path / 'out'}")
    return done, sorted(live_rows(tmp_path / "out") if done.returncode != 2 else [], key=lambda row: row["rerun"])


@pytest.mark.parametrize("write", [rl.write_prime, rl.write_nemo, rl.write_slime])
@pytest.mark.slow(inline=True)
def test_each_frameworks_export_gives_a_row_for_each_side(base, tmp_path, write):
    lines = rl.train(model_of(base), healthy(base)[:12], {"temperature": 1.0})
    done, rows = traces(base, tmp_path, *write(tmp_path, lines))
    assert done.returncode == 1
    assert [(row["cell"]["side"], row["verdict"], row["cause"]) for row in rows] == [
        ("rollout", "noise", None),
        ("trainer", "drift", "sampling"),
    ]
    assert rows[1]["error"] is None  # its logprobs are right for their own temperature
    assert [row["batch"]["temperature"] for row in rows] == [0.7, 1.0]
    assert [(row["requests_read"], row["batch"]["shares"][0]["tokens"]) for row in rows] == [(12, 12 * 28)] * 2
    assert any(share["by"] == "step" and share["label"] == "3" for share in rows[0]["batch"]["shares"])
    again = cli(*rows[1]["rerun"].split()[1:], f"out={tmp_path / 'again'}")
    assert again.returncode == 1 and [row["id"] for row in live_rows(tmp_path / "again")] == [rows[1]["id"]]


@pytest.mark.parametrize(("dtype", "precision"), [(BF16, "bf16"), (torch.float16, "fp16"), (torch.float32, "fp32")])
@SLOW
def test_a_healthy_batch_passes_at_its_own_precision(base, tmp_path, dtype, precision):
    records = sides(base, tmp_path, healthy(base, dtype))
    assert outcomes(records) == ["noise", "noise"]
    assert [one["judged"]["precision"] for one in records] == [precision] * 2
    assert {one["name"] for one in records[0]["requests"]} <= {f"r{number}" for number in range(32)}


@pytest.mark.slow(inline=True)
def test_the_frameworks_figures_follow_their_formulas_and_stand_beside_rounding(base, tmp_path):
    done, rows = traces(base, tmp_path, rl.write_log(tmp_path / "log.jsonl", healthy(base)))
    rollout, trainer = (
        np.array(
            [value for line in healthy(base) for value, on in zip(line[name], line["loss_mask"], strict=True) if on]
        )
        for name in ("logprobs", "trainer_logprobs")
    )
    apart, weights = trainer - rollout, np.exp(trainer - rollout)
    expected = [
        np.abs(np.exp(trainer) - np.exp(rollout)).mean(),
        (weights - apart - 1).mean(),
        1 / ((weights / weights.mean()) ** 2).mean(),
        np.exp(np.abs(apart)).mean(),
        np.abs(apart).mean(),
    ]
    figures = rows[0]["batch"]["figures"]
    assert [one["measured"] for one in figures] == pytest.approx(expected, rel=1e-5)
    forecast = figures[-1]["rounding"]
    assert forecast["bf16"] > forecast["head_fp32"] > 4 * forecast["fp16"]
    assert "token_mult_prob_error" in done.stdout
    assert "position 16-31" in cli("audit", tmp_path / "out", "--verbose").stdout


@pytest.mark.parametrize(
    ("sampler", "reported", "trainer", "expected"),
    [
        ({"temperature": 0.7}, {}, {"temperature": 0.7}, ["sampling", "noise"]),
        ({"temperature": 1.3}, None, {}, ["noise", "sampling"]),
        ({"temperature": 0.8, "top_p": 0.9}, None, {"temperature": 0.8}, ["noise", "sampling"]),
        ({"top_k": 20}, None, {}, ["noise", "sampling"]),
        ({"top_k": 20}, {}, {"temperature": 0.8}, ["noise", "sampling"]),
        ({"temperature": 0.6, "top_p": 0.9}, {"temperature": 0.6}, {"temperature": 0.6}, ["noise", "noise"]),
        ({"temperature": 0.6}, {}, {}, ["noise", "noise"]),
        ({"temperature": 0.83}, None, {"temperature": 0.83}, ["noise", "noise"]),
    ],
)
@SLOW
def test_the_side_that_is_not_the_sampled_distribution_is_blamed(base, tmp_path, sampler, reported, trainer, expected):
    model = model_of(base)
    records = sides(base, tmp_path, rl.train(model, rl.sample(model, PROMPTS, 32, sampler, reported), trainer))
    assert outcomes(records) == expected
    for record, settings in zip(records, (sampler if reported is None else reported, trainer), strict=True):
        found = {key: record["batch"][key] for key in ("temperature", "top_k", "top_p")}
        assert found == {"temperature": 1, "top_k": None, "top_p": 1, **settings}
    assert ("The tokens themselves fit" in records[0]["finding"]) == (
        reported is not None and "sampling" not in expected
    )


@SLOW
def test_tokens_that_do_not_fit_the_declared_temperature_are_the_rollouts_fault(base, tmp_path):
    model = model_of(base)
    lines = rl.train(model, rl.sample(model, PROMPTS, 32, {"temperature": 1.2}, {"temperature": 0.7}))
    assert outcomes(sides(base, tmp_path, lines, temperature=0.7)) == ["sampling", "noise"]


@pytest.mark.parametrize("share", [0.003, 0.1])
@SLOW
def test_stale_weights_are_named_with_the_member_that_fits(base, tmp_path, share):
    earlier = [rl.save_moved(base, tmp_path / f"step{seed}", share, seed) for seed in (1, 2)]
    lines = rl.train(model_of(base), rl.sample(model_of(earlier[1]), PROMPTS))
    records = sides(base, tmp_path, lines, earlier=earlier)
    assert outcomes(records) == ["stale_weights", "noise"]
    assert earlier[1] in records[0]["finding"] and earlier[0] not in records[0]["finding"]
    if share < 0.01:  # too slight for its size to show it
        assert outcomes(sides(base, tmp_path, lines)) == ["noise", "noise"]
        assert outcomes(sides(base, tmp_path, healthy(base), earlier=earlier)) == ["noise", "noise"]


@SLOW
def test_an_update_that_bf16_rounds_away_is_not_staleness(base, tmp_path):
    master = rl.save_moved(base, tmp_path / "master", 0.0005, dtype=torch.float32)
    assert outcomes(sides(master, tmp_path, healthy(master), earlier=[base])) == ["noise", "noise"]


@SLOW
def test_a_fault_too_slight_for_one_rollout_is_found_in_many(base, tmp_path):
    old = model_of(rl.save_moved(base, tmp_path / "old", 0.012))
    lines = rl.train(model_of(base), rl.sample(old, rl.random_prompts(96), 16))
    alone = audit(base, file=rl.write_log(tmp_path / "one.jsonl", lines[:1]), recorded=True, side="rollout")
    assert alone["verdict"] != "drift"
    assert outcomes(sides(base, tmp_path, lines)) == ["unexplained", "noise"]


@SLOW
def test_the_breakdown_names_the_version_that_is_wrong(base, tmp_path):
    old = model_of(rl.save_moved(base, tmp_path / "old", 0.05))
    stale = rl.train(model_of(base), rl.sample(old, PROMPTS[:8], seed=1))
    lines = [{**line, "weight_version": 7} for line in healthy(base)] + [
        {**line, "id": f"late{line['id']}", "weight_version": 6} for line in stale
    ]
    rollout, trainer = sides(base, tmp_path, lines, earlier=[str(tmp_path / "old")])
    assert outcomes([rollout, trainer]) == ["stale_weights", "noise"]
    assert "By version, it is beyond rounding at 6 and within it at 7." in rollout["finding"]
    assert "In request later" in rollout["finding"]


@pytest.mark.parametrize(("tokens", "said"), [(16, "blocks of 16"), (23, "all of the prompt but its last")])
@SLOW
def test_a_prefix_from_older_weights_is_named(base, tmp_path, tokens, said):
    old = rl.save_moved(base, tmp_path / "old", 0.05)
    lines = rl.train(model_of(base), rl.sample(model_of(base), PROMPTS, prefix=(model_of(old), tokens)))
    records = sides(base, tmp_path, lines, earlier=[old])
    assert outcomes(records) == ["stale_weights", "noise"] and said in records[0]["finding"]


@pytest.mark.parametrize("how", ["later", "earlier", "logits"])
@SLOW
def test_logprobs_that_are_shifted_by_one_are_named(base, tmp_path, how):
    lines = rl.train(model_of(base), healthy(base), shift=how == "logits")
    if how != "logits":
        step = 1 if how == "later" else -1
        lines = [{**line, "trainer_logprobs": np.roll(line["trainer_logprobs"], step).tolist()} for line in lines]
    assert outcomes(sides(base, tmp_path, lines)) == ["noise", "token_shift"]


@pytest.mark.parametrize("pack", [4, 16])
@SLOW
def test_sequences_that_see_each_other_in_a_pack_are_named(base, tmp_path, pack):
    records = sides(base, tmp_path, rl.train(model_of(base), healthy(base), pack=pack))
    assert outcomes(records) == ["noise", "mask"] and "trainer's packing" in records[1]["finding"]


@SLOW
@pytest.mark.parametrize("pads", [3, 40])
def test_a_trainer_that_runs_left_padding_without_its_mask_is_named(base, tmp_path, pads):
    model, lines = model_of(base), healthy(base)
    padded = [{**line, "prompt_ids": [model.config.pad_token_id or 0] * pads + line["prompt_ids"]} for line in lines]
    scored = [
        {**own, "prompt_ids": line["prompt_ids"]} for line, own in zip(lines, rl.train(model, padded), strict=True)
    ]
    records = sides(base, tmp_path, scored)
    assert outcomes(records) == ["noise", "mask"] and f"see {pads} pads" in records[1]["finding"], records[1]["finding"]


@SLOW
def test_the_rest_of_the_catalogue_is_tried_too(base, tmp_path):
    wrong = load(base, BF16, rope_parameters={"rope_type": "default", "rope_theta": 10000.0})
    records = sides(base, tmp_path, rl.train(model_of(base), rl.sample(wrong, PROMPTS)))
    assert outcomes(records) == ["rope_theta", "noise"]


@SLOW
def test_an_adapter_that_never_reached_the_sampler_is_not_called_stale(base, tmp_path):
    first, latest = (rl.save_adapter(base, tmp_path / f"step{seed}", 0.01, seed) for seed in (1, 2))
    trainer, keys = rl.adapted(base, latest), {"adapter": latest, "earlier": [first]}
    for sampler, cause in ((model_of(base), "adapter"), (rl.adapted(base, first), "stale_weights"), (trainer, "noise")):
        assert outcomes(sides(base, tmp_path, rl.train(trainer, rl.sample(sampler, PROMPTS)), **keys)) == [
            cause,
            "noise",
        ]


@SLOW
def test_two_sides_that_agree_on_other_weights_are_said_to(base, tmp_path):
    records = sides(base, tmp_path, healthy(old := rl.save_moved(base, tmp_path / "old", 0.1)), earlier=[old])
    assert outcomes(records) == ["stale_weights"] * 2 and "The two sides agree" in records[0]["finding"]


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
@SLOW
def test_healthy_router_flips_are_not_drift(tiny, tmp_path, family):
    folder = tiny(family)
    lines = rl.train(model_of(folder), rl.sample(model_of(folder), rl.random_prompts(96), 16))
    assert outcomes(sides(folder, tmp_path, lines)) == ["noise", "noise"]


@SLOW
def test_a_scored_logprob_that_is_not_finite_is_drift(base, tmp_path):
    lines = json.loads(json.dumps(healthy(base)))
    lines[20]["trainer_logprobs"][3] = lines[21]["logprobs"][11] = None  # the second is masked
    rollout, trainer = sides(base, tmp_path, lines)
    assert (rollout["verdict"], trainer["verdict"]) == ("noise", "drift") and "r20" in trainer["finding"]


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda text: text[:-40], "line 4: it is not whole JSON"),
        (
            lambda text: text.replace('"trainer_logprobs": [', '"trainer_logprobs": [-1, ', 2),
            "line 1: trainer_logprobs",
        ),
        (lambda text: text.replace('"loss_mask": [1', '"loss_mask": [2'), "line 1: an entry of loss_mask"),
        (lambda text: "lost".join(text.rsplit("trainer_logprobs", 1)), "line 4: trainer_logprobs must be a list of 32"),
    ],
)
def test_a_cut_or_ragged_line_is_named(base, tmp_path, spoil, said):
    file = Path(rl.write_log(tmp_path / "log.jsonl", healthy(base)[:4]))
    file.write_text(spoil(file.read_text()))
    done, _ = traces(base, tmp_path, file)
    assert done.returncode == 2 and said in done.stderr


class _Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@SLOW
def test_a_pickle_that_would_run_code_is_refused_and_numpy_arrays_are_read(base, tmp_path):
    files = rl.write_slime(tmp_path, healthy(base)[:4], metadata=_Runs(str(tmp_path / "ran")))
    done, _ = traces(base, tmp_path, *files)
    assert done.returncode == 2 and "a pickle can run code" in done.stderr and not (tmp_path / "ran").exists()
    files = rl.write_slime(tmp_path, healthy(base)[:4], experts=np.ones((2, 2), np.int32), reward=np.float64(1))
    assert traces(base, tmp_path, *files[::-1])[0].returncode == 0
    assert [row["cell"].get("side") for row in traces(base, tmp_path, files[0])[1]] == [None]
    other = rl.write_slime(tmp_path, healthy(base)[:4], step=4)
    assert "Give the two files of one step" in traces(base, tmp_path, files[0], other[1])[0].stderr


def test_padded_tensors_are_written_as_a_log_that_is_read_back(base, tmp_path):
    lines, file = healthy(base)[:6], tmp_path / "new" / "rollouts.jsonl"

    def padded(name, left=0, right=0, fill=0):
        return torch.nn.functional.pad(torch.tensor([line[name] for line in lines]), (left, right), value=fill)

    given = {
        "prompt_ids": padded("prompt_ids", left=3, fill=9),
        "prompt_mask": padded("prompt_ids", left=3, fill=-1) >= 0,
        "output_ids": padded("output_ids", right=2, fill=9),
        "loss_mask": padded("loss_mask", right=2).numpy(),
        **{name: padded(name, right=2, fill=torch.nan) for name in ("logprobs", "trainer_logprobs")},
    }
    assert driftmatrix.write_rollouts(file, **given, ids=np.array([line["id"] for line in lines], object)) == 6
    assert [json.loads(line) for line in file.read_text().splitlines()] == lines
    with pytest.raises(driftmatrix.InputError, match=r"logprobs has the shape \[6, 33\], and output_ids has \[6, 34\]"):
        driftmatrix.write_rollouts(file, **given | {"logprobs": given["logprobs"][:, 1:]})
    assert [row["verdict"] for row in traces(base, tmp_path, file)[1]] == ["noise", "noise"]
