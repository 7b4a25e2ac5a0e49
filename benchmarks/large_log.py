"""Records a long healthy log from a real Ollama, and shows how far the worst of its requests go.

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
from driftmatrix.checking import worst
from driftmatrix.checking.cell import check_cell
from driftmatrix.checkpoint.locate import locate
from driftmatrix.plan.cell import Cell
from driftmatrix.prompts.sources import load_prompts
from driftmatrix.routes import make_route
from driftmatrix.session import Session
from driftmatrix.trace import Request
from driftmatrix.wording import words
from tests.text_servers import ollama


def record(session, file, count, kind):
    """Each prompt is 1 to 32 tokens from anywhere in the bundled passages. A third show only the chosen logprob."""
    rng, written = random.Random(kind), 0
    texts = [session.tokenizer.encode(one.text) for name in ("plain", "holdout") for one in load_prompts(name)]
    with ollama(session.out, kind=kind) as keys, file.open("w") as log:
        cell = Cell(SMALL).but(server="ollama", eos="stop", **{"server.url": keys["server_url"]})
        (route := make_route(cell, session)).start({})
        while written < count:
            start = rng.randrange(len(text := rng.choice(texts)) - 1)
            ids, output = tuple(text[start : start + rng.randint(1, 32)]), rng.choice([1, 4, 8, 16])
            if session.tokenizer.stable(ids) != ids:  # Ollama takes text, and might not make these ids of it
                continue
            ((asked, trace),) = route.serve([Request("", ids, output, session.tokenizer.eos_ids)])
            if trace.tokens and trace.top and trace.assumed is None:  # a log has ids, and Ollama names tokens by text
                chosen = [top.get(token) for token, top in zip(trace.tokens, trace.top, strict=True)]
                is_brief = rng.random() < 1 / 3 and None not in chosen
                shown = {"logprobs": chosen} if is_brief else {"top_logprobs": trace.top}
                print(json.dumps({"prompt_ids": asked.ids, "output_ids": trace.tokens, **shown}), file=log, flush=True)
                written += 1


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
