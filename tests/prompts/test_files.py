import gzip
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from driftmatrix.errors import InputError
from driftmatrix.prompts.files import MAX_BYTES, Prompt

USER = {"role": "user", "content": "Hi"}
ANSWER = {"role": "assistant", "content": "Hello"}
NAMED = [Prompt("a", text='One, "two";\nthree ', expect="4"), Prompt("b", text="안녕 😀")]
ENTRIES = [{"name": "a", "prompt": 'One, "two";\nthree ', "expect": "4"}, {"name": "b", "prompt": "안녕 😀"}]
TABLE = 'name,prompt,expect\na,"One, ""two"";\nthree ",4\nb,안녕 😀,\n'
LINES = "".join(json.dumps(entry, ensure_ascii=False) + "\n" for entry in ENTRIES)


def test_a_text_file_has_one_prompt_a_line_and_changes_none(read):
    assert read(".txt", "\n  # one \t\n \n\ntwo\u2028still\x0ctwo\\n") == [
        Prompt("prompt 1", text="  # one \t"),
        Prompt("prompt 2", text="two\u2028still\x0ctwo\\n"),
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(("name", "text"), [(".CSV", TABLE), (".jsonl", LINES)])
def test_encoding_and_line_ends_change_nothing(read, name, text, encoding):
    assert read(name, text.replace("\n", "\r\n").encode(encoding)) == NAMED


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_packing_a_file_does_not_change_how_it_is_decoded(read, encoding):
    data = "가 나 다\n".encode(encoding)  # in UTF-16, one byte of the first character is zero
    assert read(".txt.gz", gzip.compress(data)) == read(".txt", data) == [Prompt("prompt 1", text="가 나 다")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".json", json.dumps(ENTRIES, indent=2)),
        (".json", json.dumps({"about": [1, {"prompts": 2}], "Prompts": ENTRIES})),
        (".json", LINES),
        (".jsonl", json.dumps(ENTRIES)),
        (".jsonl", LINES.replace("\n", "\n\n\ufeff")),
        (".jsonl", LINES.replace('"name"', '"ID"').replace('"prompt"', '"Prompt"').replace('"4"', "4")),
        (".csv", 'sep=;\nName;PROMPT;Expect\n;;\na;"One, ""two"";\nthree ";4\n\nb;안녕 😀\n'),
        (".csv", 'name, prompt, expect\na, "One, ""two"";\nthree ", 4\nb, 안녕 😀, \n'),
        (".csv", ',id,prompt,expect,\n0,a,"One, ""two"";\nthree ",4,\n1,b,안녕 😀,,\n'),
        (".csv", "My prompts,,\n\n" + TABLE + "name,prompt,expect\n"),
        (".tsv", 'name\tprompt\texpect\na\t"One, ""two"";\nthree "\t4\nb\t안녕 😀\t\n'),
    ],
)
def test_other_ways_to_write_the_same_prompts(read, name, text):
    assert read(name, text) == NAMED


def test_a_table_of_one_column_is_never_split(read):
    prompts = read(".csv", 'prompt\nOne, two; three\n" four, five"')
    assert [prompt.text for prompt in prompts] == ["One, two; three", " four, five"]


def test_a_long_table_keeps_every_row_and_a_long_cell(read):
    texts = [f"row {number}" for number in range(50)] + ["x" * 200_000]
    assert [prompt.text for prompt in read(".csv", "\n".join(["prompt", *texts]))] == texts


@pytest.mark.parametrize(
    "value",
    [
        {"messages": [USER]},
        {"messages": USER},
        {"messages": "Hi"},
        {"prompt": [USER], "input_ids": None},
        {"messages": [{"Role": "User", "Content": [{"type": "text", "text": "Hi"}]}, ANSWER, ANSWER]},
        [{"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]}],
        [USER, ANSWER],
    ],
)
def test_a_conversation_ends_where_the_model_answers(read, value):
    assert read(".json", json.dumps(value)) == [Prompt("prompt 1", messages=(USER,))]


def test_earlier_answers_and_the_system_text_are_kept(read):
    (prompt,) = read(".jsonl", json.dumps({"system": "Be brief", "messages": [USER, ANSWER, USER, ANSWER]}))
    assert prompt.messages == ({"role": "system", "content": "Be brief"}, USER, ANSWER, USER)


@pytest.mark.parametrize("text", ['{"input_ids": [1, 0, 7]}', '{"inputIds": [[1, 0, 7.0]]}', "[1, 0, 7]"])
def test_token_ids_in_json(read, text):
    assert read(".json", text) == [Prompt("prompt 1", ids=(1, 0, 7))]


def test_a_table_holds_ids_and_conversations_too(read):
    prompts = read(".csv", 'Input IDs,messages\n"[1, 2]",\n3 4\n0\n,"[{""role"": ""user"", ""content"": ""Hi""}]"')
    assert [prompt.ids or prompt.messages for prompt in prompts] == [(1, 2), (3, 4), (0,), (USER,)]


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        (".xlsx", "x", "End it in .txt"),
        (".txt", " \n", "holds no prompts"),
        (".json", "[]", "holds no prompts"),
        (".txt", "ok\n안녕".encode("cp949"), "line 2: .*Save the file as UTF-8"),
        (".txt", LINES, "line 1: .*Rename the file to .jsonl"),
        (".jsonl", '"a"\n\n{"prompt": "b",}', "line 3: not JSON"),
        (".jsonl", '"a"\n{"prompt": "b\n', "line 2: not JSON"),
        (".jsonl", '"a"\n{"prompt": "b", "Prompt": "c"}', "line 2: the key 'Prompt' is given twice"),
        (".jsonl", '{"prompt": "b", "input_ids": [1]}', "line 1: has both prompt and input_ids"),
        (".json", '{"prompts": [\n"a",\n{"query": "b"}]}', r"line 3: no prompt among the keys \['query'\]"),
        (".json", '[\n{"name": 1, "prompt": "a"},\n{"name": "1", "prompt": "b"}]', "line 3: the name '1' .* line 2"),
        (".jsonl", '{"prompt": 42}', "prompt is 42"),
        (".jsonl", '{"prompt": ["a", "b"]}', "not one text"),
        (".jsonl", '{"prompt": ""}', "prompt is empty"),
        (".jsonl", '{"input_ids": [1], "system": "b"}', "write both as messages"),
        (".jsonl", '{"prompt": "a\\ud83d"}', r"\\ud83d, half of a character"),
        (".jsonl", '{"prompt": "a", "name": "\\udc00"}', "half of a character"),
        (".jsonl", '{"input_ids": [1, -100]}', "holds -100"),
        (".jsonl", '{"input_ids": [1, true]}', "holds True"),
        (".jsonl", '{"input_ids": [1.5]}', "1.5"),
        (".jsonl", '{"input_ids": [' + "9" * 5000 + "]}", "digits"),
        (".jsonl", json.dumps({"messages": [ANSWER]}), "no user turn"),
        (".jsonl", '{"messages": [{"role": "usr", "content": "a"}]}', "Did you mean user"),
        (".jsonl", '{"messages": ["a", "b"]}', "message 1 is 'a', with no role"),
        (".jsonl", '{"messages": [{"role": "user"}]}', "message 1 has no content"),
        (".csv", "a,Once upon a time\n", "line 1: .* is not a header"),
        (".csv", "prompt,Prompt\na,b", "line 1: two columns"),
        (".csv", 'name,prompt\na,"x\ny"\nb,One, two', "line 4: ' two' lies beyond"),
        (".csv", 'name,prompt\na,ok\nb,"never closed\nc,ok', "line 3: a cell that starts with a double quote"),
        (".csv", "name,prompt\na,ok\nb,", "line 3: prompt is empty"),
        (".csv", "messages\nHi\n[{role: user}]", "line 3: not JSON"),
        (".jsonl", '"' + "[" * 40 + '"\n' + "[" * 1_000_000, "line 2: .*limit of 32 levels"),
        (".txt", "x" * (MAX_BYTES + 1), "limit of 16 MiB"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_what_is_ambiguous_or_broken_is_refused_with_file_and_line(read, name, content, said):
    with pytest.raises(InputError) as caught:
        read(name, content)
    assert f"내 프롬프트{name}" in str(caught.value)
    assert re.search(said, str(caught.value))


def test_reading_prompts_imports_neither_torch_nor_pyarrow():
    code = "import sys, driftmatrix.prompts.sources; sys.exit('torch' in sys.modules or 'pyarrow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_manuals_examples_are_read(read):
    manual = (Path(__file__).parents[2] / "docs" / "prompts.md").read_text(encoding="utf-8")
    lines, table = (read(f".{kind}", text) for kind, text in re.findall(r"```(jsonl|csv)\n(.*?)```", manual, re.DOTALL))
    assert [prompt.name for prompt in lines] == ["capital", "prompt 2", "shared", "prompt 4", "prompt 5"]
    assert table == [Prompt("capital", text="The capital of France, they say, is", expect="Paris")]


def test_a_log_of_recorded_runs_names_the_outputs_that_are_not_read(read):
    log = [
        {"prompt_ids": [1, 2], "output_ids": [3], "top_logprobs": [{"3": -0.5}]},
        {"input_ids": [4], "logprobs": [-0.25], "output_ids": None},
        {"prompt": "A request", "logprobs": True, "top_logprobs": 5},
    ]
    assert read(".json", json.dumps(log)) == [
        Prompt("prompt 1", ids=(1, 2), unread=("output_ids", "top_logprobs")),
        Prompt("prompt 2", ids=(4,), unread=("logprobs",)),
        Prompt("prompt 3", text="A request"),
    ]
    assert read(".csv", "Prompt IDs,Output IDs\n1 2,3") == [Prompt("prompt 1", ids=(1, 2), unread=("output_ids",))]
