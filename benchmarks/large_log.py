"""Records a long healthy log from a real llama-server, and shows how far the worst of its requests go.

    python -m benchmarks.large_log record FILE [--requests 5000] [--kind f16]
    python -m benchmarks.large_log judge FILE

`judge` audits the log with no options. For each ratio it also prints the median of the largest value in groups of so
many requests, from which the allowance for a log's number of requests is set.
"""

import argparse
import json
import random
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median
from unittest.mock import patch

from benchmarks.false_alarms import SMALL
from driftmatrix.check import worst
from driftmatrix.check.cell import check_cell
from driftmatrix.checkpoint.locate import locate
from driftmatrix.plan.cell import Cell
from driftmatrix.prompts.sources import load_prompts
from driftmatrix.routes import make_route
from driftmatrix.session import Session
from driftmatrix.trace import Request
from driftmatrix.wording import words
from tests.llama_server import serving

SLOTS = 64


def record(session, file, count, kind):
    """Each prompt is 1 to 24 tokens from anywhere in the bundled passages. A third show only the chosen logprob."""
    rng = random.Random(kind)
    texts = [session.tokenizer.encode(one.text) for name in ("plain", "holdout") for one in load_prompts(name)]

    def request(number):
        start = rng.randrange(len(text := rng.choice(texts)) - 1)
        return Request(str(number), tuple(text[start : start + rng.randint(1, 24)]), rng.choice([1, 4, 8, 16]))

    with serving(kind, slots=SLOTS, context=256, flags=["--cache-ram", 0]) as url, file.open("w") as log:
        route = make_route(Cell(SMALL).but(server="llamacpp", concurrency=SLOTS, **{"server.url": url}), session)
        for start in range(0, count, 1000):
            for asked, trace in route.serve([request(number) for number in range(start, min(start + 1000, count))]):
                chosen = [top.get(token) for token, top in zip(trace.tokens, trace.top, strict=True)]
                shown = {"logprobs": chosen} if rng.random() < 1 / 3 and all(chosen) else {"top_logprobs": trace.top}
                print(json.dumps({"prompt_ids": asked.ids, "output_ids": trace.tokens, **shown}), file=log, flush=True)


def judge(session, file):
    ratios, own = defaultdict(list), worst.judge_against

    def noted(reference, *given, **named):
        judgement = own(reference, *given, **named)
        for ratio in judgement.ratios:
            ratios[reference.cell.precision, ratio.name].append(ratio.ratio)
        return judgement

    with patch.object(worst, "judge_against", noted):
        print(
            words(
                *check_cell(make_route(Cell(SMALL, file=str(file), recorded=True).but(precision="auto"), session)).said
            )
        )
    for (precision, name), values in ratios.items():
        sizes = [size for size in (1, 10, 100, 300, 1000) if size < len(values)] + [len(values)]
        largest = (
            median(max(values[at : at + size]) for at in range(0, len(values) - size + 1, size)) for size in sizes
        )
        print(precision, name, *(f"{size}: {value:.2f}" for size, value in zip(sizes, largest, strict=True)), sep=" | ")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["record", "judge"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--kind", default="f16")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        session = Session.of(locate(SMALL), Path(folder), 512)
        if given.step == "record":
            record(session, given.file, given.requests, given.kind)
        else:
            judge(session, given.file)


if __name__ == "__main__":
    main()
