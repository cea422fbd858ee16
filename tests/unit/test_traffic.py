"""Prompt sets, logs and traces, as the field writes them."""

import bz2
import gzip
import json
import lzma
import os
import threading
import tracemalloc
from pathlib import Path

import pytest

from drafting.errors import PacelineError
from serve.bench.bodies import Endpoint, requests
from serve.bench.choices import Choices
from serve.bench.omissions import file_notes, model_notes
from serve.bench.prompts import read_prompts, read_workloads
from serve.bench.traffic.synthetic import made_up
from serve.bench.traffic.times import as_seconds

SHARED = Path(__file__).parents[3] / "shared" / "data" / "traffic"
TEXT = 'Où est "la gare",\nà Lyon?'
USER = {"role": "user", "content": TEXT}
ANSWER = {"role": "assistant", "content": "Là."}
SHAREGPT = {"conversations": [{"from": "human", "value": TEXT}, {"from": "gpt", "value": "Là."}]}
CELL = '"Où est ""la gare"",\nà Lyon?"'
VLLM = Endpoint("", "served", True, ("served", "adapter"), tuple(range(100, 200)))


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture
def write(tmp_path):
    def write(content, name="p.jsonl"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def read(path, prompt_key=None):
    return list(*read_workloads([path], prompt_key))


def bodies(path, endpoint=VLLM, **choices):
    load = Choices([path], repeats=1, **choices).load()
    return requests(endpoint, load.turns()[0], load.max_tokens, load.caps)


@pytest.mark.parametrize(
    "record",
    [
        {"question_id": 81, "turns": [TEXT, "Et après?"]},
        {"turns": [{"content": TEXT}, {"content": "Et après?"}]},
        {"prompt": [TEXT, "Et après?"]},
        {"Question": TEXT, "answer": "7", "prediction": "8", "priority": "high"},
        {"problem": TEXT, "path": "/src/main.py", "request": {"id": 4}},
        {"instruction": 'Où est "la gare",\nà Lyon?', "input": "", "output": "Là."},
        {"custom_id": "a", "url": "/v1/chat/completions", "body": {"messages": [USER]}},
        {"request": {"method": "POST", "body": json.dumps({"messages": [USER]})}},
        SHAREGPT,
        {"conversations": [{"from": "gpt", "value": "Oui?"}, *SHAREGPT["conversations"] * 2]},
        {"conversation": [USER | {"language": "fr"}, ANSWER, USER]},
        {"messages": [USER, ANSWER]},
        {"prompt": [USER]},
        [USER],
        {"prompt": TEXT, "examples": ["a"], "data": [1], "payload": {"input": "b"}},
        {"prompt": TEXT, "path": "src/app/messages", "created_at": "2020-01-01"},
        {"prompt": TEXT, "url": "https://example.com/v1/docs"},
        {"id": "0", "data": [TEXT, "Là.", "Et après?"]},
        {"task_id": 2, "text": TEXT},
        {"question": [[USER], [USER]]},
        {"prompt": {"role": "prompter", "text": TEXT}},
        {"custom_id": "a", "params": {"messages": [USER], "max_tokens": -1}},
        {"messages": {}, "proxy_server_request": {"messages": [USER]}},
        {"payload": [{"messages": [USER]}]},
    ],
)
def test_each_usual_record_is_one_prompt(write, record):
    found = [(r.route, r.body, r.seconds) for r in read(write(jsonl(record, record)))]
    assert found == [("/v1/chat/completions", {"messages": [USER]}, None)] * 2


def test_a_system_prompt_and_an_instructions_input_are_kept(write):
    system = {"role": "system", "content": "Be brief."}
    records = (
        {"conversations": [{"from": "system", "value": "Be brief."}, *SHAREGPT["conversations"]]},
        {"system_prompt": "Be brief.", "question": TEXT},
        {"instruction": "Translate.", "input": "Bonjour"},
        {"context": "A long text.", "input": "Who?"},
    )
    assert read_prompts(write(jsonl(*records))) == [
        *[[system, USER]] * 2,
        [{"role": "user", "content": "Translate.\n\nBonjour"}],
        [{"role": "user", "content": "A long text.\n\nWho?"}],
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.json", json.dumps([SHAREGPT] * 2)),
        ("p.json", json.dumps([SHAREGPT] * 2, indent=2, ensure_ascii=False)),
        ("p.json", json.dumps([TEXT] * 2)),
        ("p.json", json.dumps({"version": 1, "data": [SHAREGPT] * 2})),
        ("p.json", jsonl(SHAREGPT, SHAREGPT)),
        ("p.json", jsonl(*[{"examples": ["a"], "prompt": TEXT}] * 2)),
        ("p.json", jsonl(*[{"data": [TEXT, "Là."]}] * 2)),
        ("p.jsonl", (json.dumps(SHAREGPT, indent=1) + "\n") * 2),
        ("p.log", json.dumps([SHAREGPT] * 2, indent=1)),
        ("p.csv", f"topic,prompt\nsea,{CELL}\n\n,\nsky, {CELL},\n"),
        ("p.CSV", f"sep=;\nMy prompts;\n\n Prompt ;Topic\n{CELL};a, b\n{CELL}\n"),
        ("p.csv", f"question\n{CELL}\nquestion\n{CELL}"),
        ("p.tsv", f"id\tprompt\n1\t{CELL}\n2\t{CELL}\n"),
        ("p.txt", f"id\tprompt\n1\t{CELL}\n2\t{CELL}\n"),
    ],
)
@pytest.mark.parametrize(
    ("suffix", "save"),
    [
        ("", str.encode),
        ("", lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode()),
        ("", lambda text: text.encode("utf-16")),
        (".gz", lambda text: gzip.compress(text.encode("utf-8-sig"))),
        (".bz2", lambda text: bz2.compress(text.encode(), 1)),
        (".XZ", lambda text: lzma.compress(text.encode())),
    ],
)
def test_each_container_however_it_was_saved(write, name, text, suffix, save):
    (workload,) = read_workloads([write(save(text), name + suffix)])
    assert workload.name == "p"
    assert [request.messages for request in workload] == [[USER]] * 2


@pytest.mark.parametrize("line", ["question, please", "[INST] Hello [/INST]", "prompt", "{a} + b"])
def test_text_that_looks_a_little_like_something_else_stays_text(write, line):
    assert read_prompts(write(line, "p.txt")) == [[{"role": "user", "content": line}]]


def test_a_prompt_under_any_key(write):
    for path in (write(jsonl({"Body text": TEXT})), write(f"Body text,n°\n{CELL},1", "p.csv")):
        assert [request.messages for request in read(path, "body_text")] == [[USER]]


def test_a_pipe_can_go_round_twice(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[jsonl(SHAREGPT)], daemon=True).start()
    assert [body["messages"] for body in bodies(pipe, concurrency="1", requests=2)] == [[USER]] * 2


@pytest.mark.parametrize(
    ("name", "content", "told"),
    [
        ("p.csv", "topic,words\nsea,Hello", "no column of prompts.*'topic,words'.*--prompt-key"),
        ("p.csv", "Hello there\nAnd again", "no column of prompts"),
        ("p.csv", 'id,prompt\n1,"a\nb"\n2,Hello, there', "line 4: there are more cells"),
        ("p.csv", 'id,prompt\n1,"never closed\n2,b', "line 2: unexpected end"),
        ("p.csv", "id,prompt\n", "no prompts"),
        ("p.csv", "prompt\ncafé".encode("latin-1"), "line 2: this is not UTF-8"),
        ("p.csv", "input_length,output_length\n3,many", "line 2: output_length is 'many'"),
        ("p.json", '[\n{"prompt": "a"},\n{"prompt" "b"}\n]', "line 3: this is not JSON"),
        ("p.json", '[{"prompt": "a"}, {"prompt": "b', "line 1: this is not JSON"),
        ("p.json", '[{"prompt": "a"}, {"id": 2}]', r"record 2: .* its keys \(id\)"),
        ("p.json", "[]", "no prompts"),
        pytest.param("p.json", "[" * 100_000, "line 1: .*more than 200 deep", id="deep"),
        ("p.jsonl", jsonl({"prompt": 7}), "line 1: there is no prompt"),
        ("p.jsonl", jsonl({"prompt": "a", "max_tokens": 1.5}), "line 1: max_tokens is 1.5"),
        ("p.jsonl", jsonl({"input_length": 10**12}), "up to 10,000,000"),
        ("p.jsonl.gz", gzip.compress(jsonl(SHAREGPT).encode())[:-12], "cut short"),
        ("p.parquet", b"PAR1\x15\x04\x15\xe0\x00", "JSON Lines or CSV"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(write, name, content, told):
    with pytest.raises(PacelineError, match=told):
        read(write(content, name))


def test_an_endless_line_is_refused(write):
    with pytest.raises(PacelineError, match="larger than the limit of 64 MiB"):
        read(write(gzip.compress(b'{"prompt": "' + b"a" * (65 << 20), 1), "p.jsonl.gz"))


@pytest.mark.parametrize(
    ("name", "start", "record"),
    [
        ("p.jsonl", "", jsonl({"prompt": "a" * 1000})),
        ("p.json", '{"data": [', json.dumps({"prompt": "a" * 1000}) + ","),
        ("p.csv", "id,prompt\n", f"1,{'a' * 1000}\n"),
    ],
    ids=["jsonl", "json", "csv"],
)
def test_a_gigabyte_is_not_loaded(write, name, start, record):
    path = write(start + record * 500, name)
    os.truncate(path, 1 << 30)  # with zero bytes, which would be refused if they were read
    tracemalloc.start()
    try:
        assert [len(turn.requests) for turn in Choices([path]).load().turns()] == [8, 8, 32] * 3
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_a_logged_body_goes_whole(write):
    tools = [{"type": "function", "function": {"name": "f"}}]
    sent = {"messages": [USER], "tools": tools, "temperature": 0.7, "max_completion_tokens": 900}
    sent |= {"model": "adapter", "stop": "1", "speculation": {"max_k": 2}}
    records = ({"timestamp": 0, **sent}, {"timestamp": 1, "body": sent | {"own_option": 1}})
    flat, wrapped = bodies(write(jsonl(*records)))
    added = {"stream": True, "stream_options": {"include_usage": True}}
    assert flat == sent | added | {"cache_salt": flat["cache_salt"]}
    assert wrapped == flat | {"own_option": 1}


@pytest.mark.parametrize(
    "record",
    [
        {"request": {"timestamp": 5, "session_id": "s", "messages": [USER], "max_tokens": 9}},
        {"messages": [USER], "metadata": {"ts": 5, "session": "s"}, "max_output_tokens": 9},
        {"messages": [USER], "startTime": 5, "session": "s", "model_parameters": {"max_tokens": 9}},
        {
            "request_created_at": "19700101T000005",
            "request": {"headers": {"X-Session-Id": "s"}, "body": {"messages": [USER]}},
            "response": {"usage": {"completion_tokens": 9}},
        },
    ],
)
def test_a_requests_time_session_and_limit_wherever_they_were_logged(write, record):
    (request,) = read(path := write(jsonl(record)))
    assert (request.seconds, request.session) == (5, "s")
    (body,) = bodies(path)
    assert body.keys() - {"stream", "stream_options", "cache_salt", "model", "messages"} == {
        "max_tokens"
    }
    assert body["max_tokens"] == 9


def test_a_body_goes_to_its_own_api(write):
    records = (
        {"input": "a", "instructions": "b"},
        {"params": {"messages": [USER], "system": "b"}},
        {"body": {"prompt": "a"}},
        {"url": "https://host/openai/deployments/m/chat/completions?v=1", "prompt": "a"},
    )
    routes = [request.route.removeprefix("/v1/") for request in read(write(jsonl(*records)))]
    assert routes == ["responses", "messages", "completions", "chat/completions"]


def test_a_log_that_also_has_lengths_still_counts_seconds(write):
    log = ({"timestamp": 60 * n, "prompt": "a", "input_length": 1} for n in range(2))
    assert [request.seconds for request in read(write(jsonl(*log)))] == [0, 60]


def test_turns_that_name_their_parents_are_a_session(write):
    links = enumerate([-1, -1, 0, 2])
    trace = (
        {"chat_id": n, "parent_chat_id": p, "timestamp": n, "input_length": 1} for n, p in links
    )
    found = [(request.session, request.seconds) for request in read(write(jsonl(*trace)))]
    assert found == [("0", 0), ("1", 1), ("0", 2), ("0", 3)]


def test_a_rate_goes_round_the_part_of_a_file_that_it_keeps(write, monkeypatch):
    monkeypatch.setattr("serve.bench.prompts.KEPT_MIB", 1)
    path = write(jsonl(*({"prompt": f"{n}" * 600_000} for n in range(3))))
    load = Choices([path], rate="1", requests=5, repeats=1).load()
    assert [messages[0]["content"][0] for messages in load.turns()[0].prompts] == list("01010")
    assert "Only the first" in " ".join(file_notes(load))


def test_a_tables_cells_become_a_bodys_values(write):
    text = 'prompt,Max Tokens,temperature,ignore_eos,stop,model\nHi,9,0.5,TRUE,"[""x""]",7\n'
    (request,) = read(write(text, "p.csv"))
    wanted = {"max_tokens": 9, "temperature": 0.5, "ignore_eos": True, "stop": ["x"], "model": "7"}
    assert request.body == wanted | {"messages": [{"role": "user", "content": "Hi"}]}


def test_only_a_bare_prompt_is_made_greedy(write):
    records = ({"prompt": "a"}, {"prompt": "b", "temperature": 1}, {"body": {"messages": [USER]}})
    sent = bodies(write(jsonl(*records)), concurrency="1", requests=3)
    assert [body.get("temperature") for body in sent] == [0, 1, None]


def test_max_tokens_is_a_default_unless_it_is_given(write):
    path = write(jsonl({"prompt": "a"}, {"prompt": "b", "max_tokens": 500, "min_tokens": 300}))
    for given, limits, least in ((None, [128, 500], 300), (200, [200, 200], 200)):
        sent = bodies(path, concurrency="1", requests=2, max_tokens=given)
        assert ([body["max_tokens"] for body in sent], sent[1]["min_tokens"]) == (limits, least)


def test_clients_salts_stay_apart_and_a_logged_retry_stays_cached(write):
    records = [{"timestamp": 0, "prompt": "a", "cache_salt": salt} for salt in "xxy"]
    first, again, other = (body["cache_salt"] for body in bodies(write(jsonl(*records))))
    assert first == again != other


def test_all_that_is_not_sent_is_said(write):
    records = (
        {"ts": 0, "id": 1, "turns": ["a", "b"], "model": "gpt-4o", "stream": False},
        {"ts": 1, "url": "/v1/embeddings", "body": {"input": "a"}},
        {"ts": 2, "conversations": []},
        {"ts": "last Tuesday", "prompt": "c", "max_tokens": 999},
        {"ts": 4, "input_length": 5, "output_length": 5},
    )
    path = write(jsonl(*records))
    load = Choices([path], concurrency="1", max_tokens=50).load()
    assert [*file_notes(load), *model_notes(load, VLLM)] == [
        "Ignored in the files: id, ts (neither a number nor ISO 8601), turns after the first.",
        "Skipped 1 of the records, which have a route that generates nothing. "
        f"The first: {path}, line 2.",
        f"Skipped 1 of the records, which have no prompt. The first: {path}, line 3.",
        "Timestamps were ignored. To replay, give only logs, and no --concurrency or --rate.",
        "1 of 3 requests had no max_tokens, and got --max-tokens 50.",
        "1 of 3 requests asked for more than --max-tokens 50, and were cut to it.",
        "1 of 3 requests had `stream: false`, and were streamed to time their first token.",
        "1 of 3 requests have only lengths, so their text is made up. The load is the trace's, "
        "but acceptance is not that of its real text.",
        "Requests for gpt-4o, which is not served, went to served.",
    ]


@pytest.mark.parametrize(
    "written",
    [
        *(1_700_000_000.5, "1700000000.5", 1_700_000_000_500, 1_700_000_000_500_000),
        *(1_700_000_000_500_000_000, "2023-11-14T22:13:20.5Z", "2023-11-14 22:13:20.5000000"),
        *("2023-11-14T23:13:20,500+01:00", "2023-11-14 22:13:20.5 UTC"),
    ],
)
def test_times_in_any_usual_form(written):
    assert as_seconds(written, False) == pytest.approx(1_700_000_000.5, abs=1e-3)


@pytest.mark.parametrize("written", ["01/02/2024 10:00", "NaN", True, [1], 10**400])
def test_other_times_are_not_guessed(written):
    assert as_seconds(written, False) is None


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.csv",
            "TIMESTAMP,ContextTokens,GeneratedTokens\n"
            "2024-01-01 00:00:00,70,9\n2024-01-01 00:00:03,5,2",
        ),
        (
            "b.csv",
            "Timestamp,Model,Request tokens,Response tokens\n"
            "5,GPT-4,70,9\n6,GPT-4,3,0\n8,GPT-4,5,2",
        ),
        ("s.csv", "timestamp,input_length,output_length\n0.5,70,9\n3.5,5,2"),
        ("ms.csv", "timestamp,input_length,output_length\n500,70,9\n3500,5,2"),
        ("d.csv", "timestamp,prompt_tokens,output_tokens\n20260101000059,70,9\n20260101000102,5,2"),
        (
            "m.jsonl",
            jsonl(
                {"timestamp": 0, "input_length": 70, "output_length": 9, "hash_ids": [0]},
                {"timestamp": 3000, "input_length": 5, "output_length": 2, "hash_ids": [1]},
            ),
        ),
    ],
)
def test_a_trace_of_lengths_keeps_its_times_and_lengths(write, name, text):
    path = write(text, name)
    assert Choices([path]).load().turns()[0].arrivals == [0, 3]
    shape = [(len(b["prompt"]), b["max_tokens"], b["ignore_eos"]) for b in bodies(path)]
    assert shape == [(70, 9, True), (5, 2, True)]
    elsewhere = bodies(path, Endpoint("", "m", False))
    assert [len(body["prompt"].split()) for body in elsewhere] == [70, 5]
    assert not {"ignore_eos", "cache_salt"} & elsewhere[0].keys()


@pytest.mark.parametrize("block", [16, 512])
def test_made_up_prompts_share_just_the_traces_prefixes(write, block):
    shapes = ((2 * block + 1, [0, 1, 2]), (3 * block, [0, 1, 3]), (block - 7, [0]), (block, [9]))
    trace = read(write(jsonl(*({"input_length": n, "hash_ids": ids} for n, ids in shapes))))
    first, *others = (made_up(r.lengths, r.place, range(50_000)) for r in trace)
    shared = [sum(a == b for a, b in zip(first, prompt, strict=False)) for prompt in others]
    assert shared == [2 * block, block - 7, 0]


@pytest.mark.skipif(not SHARED.exists(), reason="the public traces are not shipped")
@pytest.mark.parametrize(
    ("name", "count", "seconds"),
    [("azure_conversations.csv", 2000, 424.26), ("mooncake_conversations.jsonl", 1000, 330)],
)
def test_public_traces(name, count, seconds):
    turn = Choices([SHARED / name]).load().turns()[0]
    assert (len(turn.requests), turn.arrivals[-1]) == (count, pytest.approx(seconds, abs=0.01))
