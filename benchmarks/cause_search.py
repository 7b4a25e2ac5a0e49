"""Runs the whole search for a cause on a tiny model of every type: `python -m benchmarks.cause_search [TYPE...]`.

With `--wrappers` the types are the multimodal wrappers. Each line gives, for each kind of evidence, the verdict and
cause of a healthy run and of one with a damaged weight, and whatever part of a search failed.
"""

import argparse
import json
import sys
import tempfile
import warnings
from collections import Counter

from tests.any_model import CAUSAL, WRAPPERS, save_any
from tests.searches import failures_in, searched


def result(model_type):
    with tempfile.TemporaryDirectory() as folder:
        try:
            records = dict(searched(save_any(f"{folder}/model", model_type), folder))
        except Exception as error:
            return {"not audited": f"{type(error).__name__}: {' '.join(str(error).split())[:140]}"}
    return {
        "found": {name: [one["verdict"], one["cause"]] for name, one in records.items()},
        "failures": {name: failed for name, one in records.items() if (failed := failures_in(one))},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("types", nargs="*")
    parser.add_argument("--wrappers", action="store_true")
    arguments, totals = parser.parse_args(), Counter()
    warnings.simplefilter("ignore")
    for model_type in arguments.types or (WRAPPERS if arguments.wrappers else CAUSAL):
        print(json.dumps({"type": model_type, **(found := result(model_type))}), flush=True)
        totals["not audited" if "found" not in found else "a search failed" if found["failures"] else "searched"] += 1
    print(*(f"{count:4} {name}" for name, count in sorted(totals.items())), sep="\n", file=sys.stderr)
