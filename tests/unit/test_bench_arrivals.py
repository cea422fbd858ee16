"""When a benchmark's requests go, and what it concludes from their times."""

import asyncio
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from pathlib import Path
from statistics import fmean, stdev

import pytest

from drafting.errors import PacelineError
from serve.bench.bodies import Endpoint
from serve.bench.choices import Choices
from serve.bench.driver import measure
from serve.bench.omissions import file_notes
from serve.bench.pins import Pins
from serve.bench.report import render
from serve.bench.results import Refusals, Spread, read_results
from serve.bench.summary import caveats, rows
from serve.bench.verdict import verdict
from tests.servers import HANG_SECONDS

SAMPLE = Path(__file__).parent.parent / "samples" / "bench-v2.json"


@pytest.fixture
def log(tmp_path):
    def log(*records, **choices):
        path = tmp_path / "log.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return Choices([path], **choices).load()

    return log


def texts(turn):
    return "".join(messages[0]["content"] for messages in turn.prompts)


def at(times, letters="abcdefghij"):
    return [{"timestamp": t, "prompt": p} for t, p in zip(times, letters, strict=False)]


def test_a_log_is_replayed_in_the_order_and_at_the_pace_of_its_arrivals(log):
    turns = log(*at([1000, 1120, 1060]), speed=4).turns()
    assert [(texts(turn), turn.arrivals) for turn in turns] == [("acb", [0, 15, 30])] * 3


@pytest.mark.parametrize("limit", [{"requests": 3}, {"duration": 25}, {"duration": 5, "speed": 5}])
def test_each_repeat_takes_a_long_logs_next_stretch(log, limit):
    load = log(*at(range(0, 70, 10)), **limit)
    assert list(map(texts, load.turns())) == ["abc", "def", "abc"]
    assert "next stretch: 6 requests in all" in " ".join(file_notes(load))


def test_a_log_that_is_grouped_by_session_is_sorted_before_it_is_cut(log, monkeypatch):
    records = at([0, 400, 800, 10, 410, 810], "abcABC")
    assert list(map(texts, log(*records).turns())) == ["aAbB", "cC", "aAbB"]
    monkeypatch.setattr("serve.bench.load._SORTED_MIB", 0)
    with pytest.raises(PacelineError, match=r"line 4: .*sort the file"):
        log(*records).turns()


def test_a_later_turn_needs_no_time_of_its_own(log):
    later = {"session_id": "s", "prompt": "c", "delay": 5}
    turn = log(*at([0]), at([7], "b")[0] | {"session_id": "s"}, later).turns()[0]
    assert (turn.arrivals, turn.sessions()) == ([0, 7, 7], [[0], [1, 2]])


def test_interleaved_sessions_stay_whole(log):
    records = [{"session_id": s, "prompt": p} for s, p in zip("012012", "abcABC", strict=True)]
    assert list(map(texts, log(*records, concurrency="1", requests=1).turns())) == [
        "aA",
        "bB",
        "cC",
    ]


def test_a_log_that_loses_its_times_is_refused_before_anything_is_sent(log):
    with pytest.raises(PacelineError, match="line 2: there is no `timestamp`"):
        log(*at([0]), {"prompt": "b"}).turns()
    with pytest.raises(PacelineError, match=r"line 1: its timestamp is '01/02/2024'.*ISO 8601"):
        log(*at(["01/02/2024"])).turns()


def test_a_rate_is_poissons_and_the_same_for_every_arm(log):
    load = log({"prompt": "a"}, rate="100, 0.5", duration=20)
    fast, slow = load.turns()[:2]
    assert (len(fast.requests), len(slow.requests)) == (2000, 10)
    gaps = [b - a for a, b in pairwise(fast.arrivals)]
    assert (fmean(gaps), stdev(gaps)) == pytest.approx((0.01, 0.01), rel=0.1)
    assert load.turns()[0].arrivals == fast.arrivals != load.turns()[2].arrivals


def test_a_stream_takes_a_whole_session_and_every_stream_has_one(log):
    records = [{"session_id": s, "prompt": p} for s, p in zip("0101", "aAbB", strict=True)]
    turn = log(*records, concurrency="4", requests=1).turns()[0]
    assert ["".join(texts(turn)[n] for n in s) for s in turn.sessions()] == ["ab", "AB"] * 2


@pytest.mark.parametrize(
    ("choices", "told"),
    [
        ({"rate": "2", "concurrency": "1"}, "--concurrency and --rate each set the pace"),
        ({"rate": "fast"}, "--rate has 'fast'"),
        ({"rate": "nan"}, "--rate has 'nan'"),
        ({"rate": "1e6"}, "beyond the limit of 100,000"),
        ({"speed": 0}, "--speed has 0"),
        ({"speed": 2}, "line 1: there is no `timestamp`"),
        ({"duration": 5}, "--duration is for --rate or a replay"),
    ],
)
def test_a_pace_that_cannot_be(log, choices, told):
    with pytest.raises(PacelineError, match=told):
        log({"prompt": "a"}, **choices).turns()


class Recorder(BaseHTTPRequestHandler):
    """Notes what arrives and when. The prompt `slow` is answered only once `other` has come."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text, server = body["messages"][0]["content"], self.server
        server.arrived[text] = time.perf_counter()
        server.sessions[text] = self.headers["x-session-id"]
        if text == "other":
            server.other.set()
        if text == "slow":
            assert server.other.wait(HANG_SECONDS)
            time.sleep(0.2)
        server.answered[text] = time.perf_counter()
        self.send_response(int(text) if text.isdigit() else 200)
        self.end_headers()
        chunk = {"choices": [{"delta": {"content": "x"}}], "usage": {"completion_tokens": 2}}
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

    def do_GET(self):
        self.send_error(404)

    def log_message(self, *_):
        pass


@pytest.fixture
def recorder(monkeypatch):
    monkeypatch.setattr("serve.bench.driver._COUNTS_SETTLE_SECONDS", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Recorder) as server:
        server.arrived, server.answered, server.sessions = {}, {}, {}
        server.other = threading.Event()
        endpoint = Endpoint(f"127.0.0.1:{server.server_port}", "m", False)
        server.take = lambda load: asyncio.run(measure(endpoint, load.turns()[0], load))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_turn_waits_for_its_time_and_its_session_but_for_no_other(log, recorder):
    records = at([0, 1, 2, 60], ["slow", "next", "other", "late"])
    for record, session in zip(records, ["é\r\n", "é\r\n", "b", "b"], strict=True):
        record["session_id"] = session
    began = time.perf_counter()
    phase = recorder.take(log(*records, speed=100))
    arrived, sessions = recorder.arrived, recorder.sessions
    assert arrived["other"] < recorder.answered["slow"] < arrived["next"]
    assert arrived["late"] - began >= 0.6
    assert sessions["slow"] == sessions["next"] != sessions["other"] == sessions["late"]
    assert (phase.requests, phase.pace) == (4, "100x the log's pace")
    assert phase.speed == 8 / phase.request_seconds
    assert max(phase.ttfts_ms.each) >= 200


def test_refusals_are_counted_unless_they_leave_nothing_to_measure(log, recorder):
    records = at([0] * 4, ["a", "400", "429", "429"])
    phase = recorder.take(log(*records))
    assert (phase.requests, {r.status: r.count for r in phase.refused}) == (1, {400: 1, 429: 2})
    with pytest.raises(PacelineError, match="answered 429"):
        recorder.take(log(*records, concurrency="1"))
    with pytest.raises(PacelineError, match=r"every request.*line 1: .*answered 400"):
        recorder.take(log(records[1]))
    with pytest.raises(PacelineError, match="answered 500"):
        recorder.take(log(*at([0, 0], ["a", "500"])))


def test_pins_on_another_server_are_refused_with_the_cure(recorder):
    with pytest.raises(PacelineError, match=r"(?s)answered 404.*or leave --k out"):
        Pins(f"127.0.0.1:{recorder.server_port}", [None, 0])


def results_of(kind, *arms):
    """Each arm is a name, a K, and its speeds in three repeats at each number of streams."""
    results = read_results(SAMPLE)
    like, results.kind, results.arms = results.arms[1], kind, []
    for name, k, *levels in arms:
        changes = [
            {"turn": 3 * n + r, "concurrency": 8**n, "output_tokens_per_second": speed}
            for n, speeds in enumerate(levels)
            for r, speed in enumerate(speeds)
        ]
        phases = [like.phases[0].model_copy(update=change) for change in changes]
        results.arms.append(like.model_copy(update={"name": name, "k": k, "phases": phases}))
    return results


TEN, FAST, FASTER = [10, 10, 10], [14, 15, 16], [28, 30, 33]
GAIN = "1.50x as fast as no speculation (95% interval 1.27 to 1.77, 3 pairs)"


@pytest.mark.parametrize(
    ("kind", "arms", "told"),
    [
        (
            "pins",
            [("auto", None, FAST), ("K=3", 3, FAST), ("K=0", 0, TEN)],
            f"Speculation pays on this traffic: auto is {GAIN}.",
        ),
        (
            "pins",
            [("auto", None, [9, 10, 11]), ("K=3", 3, FAST), ("K=0", 0, TEN)],
            r"Too close to call.*auto is 1.00x.*, while K=3 is 1.50x as fast as no speculation",
        ),
        ("rivals", [("a", 0, TEN), ("b", 0, FAST)], r"b wins.* as fast as a \([^)]*\).$"),
        (
            "rivals",
            [("a", None, FAST), ("none", 0, TEN), ("vLLM", 0, FASTER)],
            r"vLLM wins.* as fast as a \([^)]*\).$",
        ),
        (
            "pins",
            [("K=1", 1, TEN), ("K=3", 3, FAST), ("K=0", 0, TEN)],
            f"Speculation pays on this traffic: K=3 is {GAIN}.",
        ),
        ("pins", [("K=3", 3, TEN), ("K=0", 0, FAST)], "Speculation does not pay on this traffic"),
        ("pins", [("auto", None, [9, 12, 14]), ("K=0", 0, TEN)], "Too close to call"),
        ("pins", [("auto", None, [30]), ("K=0", 0, [10])], "Too close to call.*no interval"),
        (
            "pins",
            [("auto", None, FASTER, TEN), ("K=0", 0, TEN, FAST)],
            r"Speculation pays.*, but loses at 8 streams \(0.67x\).$",
        ),
        (
            "vllm",
            [("Paceline", None, FAST), ("vLLM", 0, TEN), ("vLLM K=3", 3, FASTER)],
            "Paceline pays on this traffic: it is 1.50x as fast as vLLM with no speculation",
        ),
        (
            "rivals",
            [("a", None, TEN), ("b", None, FAST)],
            r"b wins on this traffic: it is 1.50x as fast as a \(95% interval 1.27 to 1.77",
        ),
        (
            "rivals",
            [("a", None, FAST), ("none", 0, TEN), ("b", None, FASTER)],
            "b wins on this traffic: it is 2.02x as fast as a .*, and 3.03x as fast as no spec",
        ),
        (
            "rivals",
            [("none", 0, TEN), ("a", None, FAST)],
            f"Speculation pays on this traffic: a is {GAIN}.",
        ),
        ("rivals", [("endpoint", None, TEN)], "No gain was measured.*10.0 tok/s.*--k 0,auto"),
    ],
)
def test_the_verdict(kind, arms, told):
    results = results_of(kind, *arms)
    sentence = verdict(results)
    assert sentence == told or re.match(told, sentence), sentence
    assert ". " not in sentence
    assert render(results).partition("</style>\n")[2].startswith(f'<p class="verdict">{sentence}<')


def test_an_open_loop_is_judged_by_latency_since_its_throughput_is_the_same():
    results = results_of("pins", ("auto", None, TEN), ("K=0", 0, TEN))
    for arm, speeds in zip(results.arms, (FAST, TEN), strict=True):
        for phase, speed in zip(arm.phases, speeds, strict=True):
            phase.pace, phase.request_seconds = "2 req/s", phase.output_tokens / speed
    assert GAIN in verdict(results)


def test_the_verdict_owns_up_to_refusals_and_made_up_text():
    results = results_of("pins", ("auto", None, FAST), ("K=0", 0, TEN))
    results.made_up_text = True
    results.arms[0].phases[0].refused = [Refusals(status=429, count=3, first="log, line 2: full")]
    assert "; 3 of 15 requests were refused, and are not counted; the text was" in verdict(results)
    assert "auto refused 3 requests with 429. The first: log, line 2: full" in caveats(results)


def test_percentiles_are_of_all_repeats_requests_together():
    results = results_of("rivals", ("endpoint", None, TEN))
    for phase, times in zip(results.arms[0].phases, ([1], [2], range(3, 102)), strict=True):
        phase.ttfts_ms, phase.times_per_token_ms = Spread.of(times), Spread.of([7.0])
    ((row,),) = rows(results)
    assert row.percentiles() == ["51", "96", "100", "7.0", "7.0", "7.0"]
    assert "<td>51</td><td>96</td><td>100</td>" in render(results)
