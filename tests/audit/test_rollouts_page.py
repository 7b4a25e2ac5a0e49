"""The plots of RL rollouts on audit.html, in a real browser."""

import pytest
import torch

from driftmatrix import load_audit
from tests import rl
from tests.audit.browser import find_chromium
from tests.cells import cli, load

pytestmark = [pytest.mark.slow(inline=True), pytest.mark.skipif(find_chromium() is None, reason="no chromium on PATH")]


def test_the_mismatch_is_plotted_by_position_and_by_step(tiny, tmp_path, show):
    model = load(tiny(), torch.bfloat16)
    for step, share in ((9, 0), (10, 0.1)):
        sampler = load(rl.save_moved(tiny(), tmp_path / f"weights{step}", share), torch.bfloat16)
        lines = rl.train(model, rl.sample(sampler, rl.random_prompts(4)))
        rl.write_prime(tmp_path, lines, step)
    assert (
        cli("traces", tmp_path / "token_exports", f"model={tiny()}", "probes=[]", f"out={tmp_path / 'out'}").returncode
        == 1
    )
    page = show(load_audit(tmp_path / "out"))
    by_position = page.get_by_role("img", name="Mismatch by output position")
    assert by_position.locator(".series.mismatch circle").count() == 3
    points = page.get_by_role("img", name="Mismatch by step").locator(".series.mismatch circle")
    assert [text.partition(":")[0] for text in points.all_text_contents()] == ["step 9", "step 10"]
    healthy, stale = (float(points.nth(at).get_attribute("cy")) for at in range(2))
    assert stale < healthy - 30
    assert "token_mult_prob_error" in page.locator("#rollouts").inner_text()
