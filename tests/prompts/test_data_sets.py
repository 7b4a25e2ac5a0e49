"""The rows are invented; only their shapes are those of the published sets."""

import gzip
import io
import json
import sys

import pandas as pd
import pytest

from driftmatrix.prompts.files import Prompt

ASK, REPLY, AGAIN = 'Who\'s there, "friend"?\nSay {it}.', "A neighbour", "Which one?"
FIRST = ({"role": "user", "content": ASK},)
TALK = (*FIRST, {"role": "assistant", "content": REPLY}, {"role": "user", "content": AGAIN})
WHOLE = [*TALK, {"role": "assistant", "content": "Ada"}]
SHARED = [{"from": "human" if turn["role"] == "user" else "gpt", "value": turn["content"]} for turn in WHOLE]
CODE = 'def twice(n):\n    """Doubles n."""\n'
TASKS = [Prompt("prompt 1", text=ASK), Prompt("prompt 2", text="Sort these.\n\n3, 1")]


def batch(name, url, **body):
    return {"custom_id": name, "method": "POST", "url": f"/v1/{url}", "body": {"model": "m", **body}}


def alpaca(instruction, given, with_text):
    text = {"text": f"### Instruction:\n{instruction}\n\n{given}\n\n### Response:\nDone"} if with_text else {}
    return {"instruction": instruction, "input": given, "output": "Done", **text}


SETS = {
    "batch": (
        [batch("a", "chat/completions", messages=list(TALK), logprobs=True), batch("b", "completions", prompt=ASK)],
        [Prompt("a", messages=TALK), Prompt("b", text=ASK)],
    ),
    "responses": (
        [batch("a", "responses", input=ASK, instructions="Be brief"), batch("b", "embeddings", input=ASK)],
        [Prompt("a", messages=({"role": "system", "content": "Be brief"}, *FIRST)), Prompt("b", text=ASK)],
    ),
    "alpaca": ([alpaca(ASK, "", False), alpaca("Sort these.", "3, 1", False)], TASKS),
    "alpaca with text": ([alpaca(ASK, "", True), alpaca("Sort these.", "3, 1", True)], TASKS),
    "dolly": (
        [
            {"instruction": ASK, "context": "", "response": REPLY, "category": "open_qa"},
            {"instruction": "Sort these.", "context": "3, 1", "response": "1, 3", "category": "closed_qa"},
        ],
        TASKS,
    ),
    "gsm8k": ([{"question": ASK, "answer": "1+1=<<1+1=2>>2\n#### 2"}], TASKS[:1]),
    "humaneval": (
        [{"task_id": "T/0", "prompt": CODE, "entry_point": "twice", "canonical_solution": "    ...", "test": "pass"}],
        [Prompt("prompt 1", text=CODE)],
    ),
    "mt-bench": ([{"question_id": 7, "category": "fun", "turns": [ASK, AGAIN]}], [Prompt("7", messages=FIRST)]),
    "mt_bench_prompts": ([{"prompt_id": 7, "category": "fun", "prompt": [ASK, AGAIN]}], [Prompt("7", messages=FIRST)]),
    "ultrachat": (
        [{"id": "0", "data": [ASK, REPLY, AGAIN, "Ada"]}, {"id": "0", "data": [ASK, REPLY]}],
        [Prompt("0", messages=TALK), Prompt("0 (2)", messages=FIRST)],
    ),
    "ultrachat_200k": (
        [{"prompt": ASK, "prompt_id": "f3", "messages": WHOLE}] * 3,
        [Prompt(name, messages=TALK) for name in ("f3", "f3 (2)", "f3 (3)")],
    ),
    "sharegpt": (
        [{"id": f"x_{at}", "conversations": turns} for at, turns in enumerate([SHARED, [], SHARED[3:], SHARED[:1]])],
        [Prompt("x_0", messages=TALK), Prompt("x_3", messages=FIRST)],
    ),
}


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def parquet(rows):
    pytest.importorskip("pyarrow")
    return pd.DataFrame(rows).to_parquet()


WRITERS = {
    ".json": lambda rows: json.dumps(rows, indent=4),
    ".jsonl": lines,
    ".jsonl.gz": lambda rows: gzip.compress(lines(rows).encode()),
    ".csv": lambda rows: pd.DataFrame(rows).to_csv(),
    ".tsv": lambda rows: pd.DataFrame(rows).to_csv(sep="\t", index=False),
    " flattened.csv": lambda rows: pd.json_normalize(rows).to_csv(index=False),
    ".parquet": parquet,
    " flattened.parquet": lambda rows: parquet(pd.json_normalize(rows)),
}


@pytest.mark.parametrize("form", WRITERS)
@pytest.mark.parametrize("name", SETS)
def test_a_data_set_gives_the_same_prompts_in_every_format(read, name, form):
    rows, prompts = SETS[name]
    assert read(form, WRITERS[form](rows)) == prompts


@pytest.mark.parametrize("name", sorted(SETS.keys() - {"batch"}))
def test_a_csv_made_from_parquet_has_lists_without_commas(read, name):
    rows, prompts = SETS[name]
    assert read(".csv", pd.read_parquet(io.BytesIO(parquet(rows))).to_csv(index=False)) == prompts


def test_parquet_holds_ids_masks_and_recorded_outputs(read):
    rows = [{"ID": 4, "input_ids": [0, 5], "attention_mask": [0, 1], "logprobs": [-0.5], "expect": 2.5}]
    assert read(".parquet", parquet(rows)) == [Prompt("4", ids=(5,), expect="2.5", unread=("logprobs",))]


def test_faulty_parquet_is_refused_with_its_row_or_columns(refusal):
    assert "row 2: prompt is empty" in refusal(".parquet", parquet([{"prompt": "a"}, {"prompt": None}]))
    assert "no prompt among the columns ['query']" in refusal(".parquet", parquet([{"query": "a"}]))
    assert "cannot be read as Parquet" in refusal(".parquet", parquet([{"prompt": "a"}])[:-9])


def test_without_pyarrow_the_message_says_how_to_install_it(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "pip install 'pyarrow" in refusal(".parquet", "PAR1")


def test_a_download_that_is_not_the_file_is_refused(refusal):
    assert "git lfs pull" in refusal(".txt", "version https://git-lfs.github.com/spec/v1\nsize 9\n")
    assert "not a whole gzip file" in refusal(".jsonl.gz", gzip.compress(b'"a"')[:-4])
