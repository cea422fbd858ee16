"""The policy, on requests as clients write them."""

import json
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import routing
from drafting.counts import Totals
from serve.bench.counters import vllm_totals
from serve.http.admission import Admission, Traffic
from serve.http.keys import Keys
from serve.routing.policy import Holdings, Load, rank
from serve.routing.prompts import Prompt, read_model, read_prompt
from serve.routing.seats import Answer, Claim, Seats
from tests.servers import ROOT

SYSTEM = {"role": "system", "content": "Be brief and kind. " * 200}
TRACE = ROOT.parent / "shared/data/traffic/mooncake_conversations.jsonl"


def prompt(key="", session="", **body):
    return read_prompt(json.dumps({"model": "m"} | body).encode(), key, session)


def turns(name, count):
    said = [{"role": ("user", "assistant")[n % 2], "content": f"{name} {n}"} for n in range(99)]
    return [SYSTEM, *said[: 2 * count - 1]]


def as_chat(name, turn):
    return prompt(messages=turns(name, turn))


def as_responses(name, turn):
    return prompt(instructions=SYSTEM["content"], input=turns(name, turn)[1:])


def as_anthropic(name, turn):
    *earlier, last = turns(name, turn)[1:]
    marked = {"type": "text", "text": last["content"], "cache_control": {"type": "ephemeral"}}
    return prompt(system=SYSTEM["content"], messages=[*earlier, last | {"content": [marked]}])


def as_text(name, turn):
    return prompt(prompt=SYSTEM["content"] + "".join(f"{name} {n} " * 90 for n in range(turn)))


def as_tokens(name, turn):
    return prompt(prompt=[7] * 2000 + [n for n in range(turn) for n in [name, n] * 90])


class Fleet:
    """One router before idle replicas, unless requests are kept in flight."""

    def __init__(self, count, max_num_seqs=256):
        self.in_flight = [0] * count
        self.seats = [Seats(lambda n=n: self.in_flight[n], lambda: 0) for n in range(count)]
        self.replicas = [Holdings(max_num_seqs) for _ in range(count)]

    def send(self, request, stays=False):
        n = self.replicas.index(rank(self.replicas, request)[0])
        self.in_flight[n] += stays
        self.seats[n].hold(Claim("", "", request))
        self.seats[n].take("")
        self.replicas[n].load = self.seats[n].load()
        self.replicas[n].add(request)
        return n


@pytest.mark.parametrize("form", [as_chat, as_responses, as_anthropic, as_text, as_tokens])
@pytest.mark.parametrize("interleaved", [False, True])
def test_conversations_stay_put_and_spread_though_they_share_a_system_prompt(form, interleaved):
    fleet, homes = Fleet(4), {name: set() for name in range(16)}
    order = [(name, turn) for name in homes for turn in range(1, 9)]
    for name, turn in sorted(order, key=lambda pair: pair[1] * interleaved):
        homes[name].add(fleet.send(form(name, turn)))
    assert {len(home) for home in homes.values()} == {1}
    assert sorted(Counter(home.pop() for home in homes.values()).values()) == [4, 4, 4, 4]


def test_a_new_replica_among_many_gets_its_share():
    fleet = Fleet(33)
    new = fleet.replicas.pop()
    for name in range(320):
        fleet.send(as_chat(name, 1), stays=True)
    fleet.replicas.append(new)
    assert [fleet.send(as_chat(f"new {name}", 1), stays=True) for name in range(6)] == [32] * 6


def test_a_burst_of_one_prompt_is_spread():
    fleet = Fleet(4)
    counts = Counter(fleet.send(as_text("same", 1), stays=True) for _ in range(40))
    assert max(counts.values()) <= 12


def test_a_prompt_that_is_sent_again_finds_its_cache():
    fleet = Fleet(4)
    assert fleet.send(as_chat("a", 1)) == fleet.send(as_chat("a", 1))


@pytest.mark.parametrize("named", [{"session": "s"}, {"prompt_cache_key": "s"}])
def test_a_session_stays_until_its_replica_is_much_the_busiest(named):
    fleet = Fleet(2, max_num_seqs=8)
    places = [fleet.send(prompt(prompt=f"{n}" * 99, **named), stays=True) for n in range(20)]
    assert len(set(places[:4])) == 1
    assert min(Counter(places).values()) >= 7


def test_a_conversation_leaves_an_overloaded_replica_and_does_not_return():
    fleet = Fleet(2, max_num_seqs=8)
    home = fleet.send(as_chat("a", 1))
    fleet.replicas[home].load = Load(active=3)
    assert fleet.send(as_chat("a", 2)) == home
    fleet.replicas[home].load = Load(active=4)
    assert fleet.send(as_chat("a", 3)) != home
    fleet.replicas[home].load = Load()
    assert fleet.send(as_chat("a", 4)) != home


@pytest.mark.parametrize("other", [{"key": "b"}, {"cache_salt": "b"}, {"model": "adapter"}])
def test_separate_caches_share_no_prefix_or_session(other):
    one, another = (prompt(session="s", messages=turns("a", 2), **own) for own in ({}, other))
    assert not {*one.prefixes, one.session} & {*another.prefixes, another.session}


def test_a_long_prompt_has_few_prefixes_and_the_index_is_bounded():
    assert len(prompt(prompt="a" * 2**20).prefixes) < 250
    many = [{"role": "assistant", "content": str(n)} for n in range(3000)]
    before, after = prompt(messages=many[:-2]), prompt(messages=many)
    assert len(after.prefixes) == 512
    assert before.prefixes[-1] in after.prefixes

    holdings = Holdings(8)
    for start in range(1, 70_000, 500):
        holdings.add(Prompt(prefixes=tuple(range(start, start + 500))))
    assert [holdings.shared(Prompt(prefixes=(n,))) for n in (1, 69_999)] == [0, 1]


JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(st.characters()),
    lambda inner: (
        st.lists(inner) | st.dictionaries(st.sampled_from(["role", "content", "text"]), inner)
    ),
)
KEYS = ["model", "messages", "prompt", "input", "system", "tools", "cache_salt", "prompt_cache_key"]


@given(st.dictionaries(st.sampled_from(KEYS), JSON).map(json.dumps).map(str.encode) | st.binary())
def test_any_body_can_be_read(body):
    assert read_prompt(body).model == read_model(body)


@pytest.mark.parametrize(
    ("body", "model"),
    [
        (b'\xef\xbb\xbf{"prompt": "\\ud800", "model": "a\\/b"}', "a/b"),
        (b'{"model": "a", "prompt": "cut sh', "a"),
        (b'{"metadata": {"model": "a"}, "prompt": "cut sh', None),
        (b'--x\r\nContent-Disposition: form-data; name="model"\r\n\r\nwhisper\r\n--x--', "whisper"),
        (b"[" * 100_000, None),
        (b'; name="model"\r\n' * 500_000, None),  # hours, if the search were quadratic
        (b'{"messages": [' + b"{}," * 3_000_000 + b'{}], "model": "a"}', "a"),
    ],
    ids=range(7),
)
def test_the_model_is_found(body, model):
    assert read_prompt(body).model == read_model(body) == model


@pytest.mark.parametrize(
    "body", [lambda n: {"messages": [{}] * n}, lambda n: {"prompt": ["a"] * n}]
)
def test_only_so_much_of_a_body_is_hashed(body):
    assert prompt(**body(13_000)) == prompt(**body(100_000)) != prompt(**body(100))
    assert prompt(session="s", **body(3_000_000)).session == prompt(session="s").session


def test_a_replica_tells_whether_only_seats_are_in_the_way():
    traffic = Traffic(max_requests=2, max_body_bytes=1, in_flight=1)
    admission, seats = Admission(None, Keys("key"), traffic, lambda: None), Seats(lambda: 1)

    def seat(key="key"):
        return admission.seat(Claim("", "", Prompt()), key, seats)

    assert [seat("wrong"), seat(), seat()] == [Answer.UNKNOWN_KEY, Answer.SEATED, Answer.CONTESTED]
    traffic.in_flight = 2
    assert (seat(), len(seats.waiting())) == (Answer.FULL, 1)


def test_bench_takes_no_acceptance_from_the_metrics_of_several_models():
    def metrics(*names):
        line = 'vllm:spec_decode_num_drafts_total{{application="{}"}} 5\n'
        return "".join(map(line.format, names))

    assert vllm_totals(metrics("a", "b")) == Totals() != vllm_totals(metrics("a"))


def test_a_seat_counts_until_it_is_taken_or_given_up_and_only_then_is_news():
    now = 0
    seats = Seats(lambda: 2, lambda: now)
    for name in "abc":
        seats.hold(Claim(f"router {name}", name, Prompt(name)))
    assert (seats.load().active, seats.news("", 0).prompts) == (5, [])
    for name in ("b", "unclaimed", "a"):
        seats.take(name)
    assert seats.news("", 0).prompts == [Prompt("b"), Prompt("a")]
    assert seats.news("router b", 0).prompts == seats.news("", 1).prompts == [Prompt("a")]
    now = 60
    assert seats.load() == Load(active=2, recent=1.0)


@pytest.mark.skipif(not TRACE.exists(), reason=f"needs Mooncake's trace as {TRACE.name}")
def test_a_production_trace_keeps_a_pooled_caches_hits_within_the_bound_on_load():
    trace = [json.loads(line) for line in TRACE.read_text().splitlines()]
    prompts = list(map(routing.prompt_of, trace))
    random.seed(0)
    outcome = routing.replay(trace, prompts)
    assert outcome.hits >= 0.9
    assert max(outcome.peaks.values()) <= 1.25
    assert routing.replay(trace, prompts, routing.by_load).hits < 0.5
