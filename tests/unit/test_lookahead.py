"""The drafter's branching, on a toy model whose next token is a formula of the last two."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from drafting.remote import protocol
from drafting.remote.lookahead import Lookahead, Sequence, likely_outcomes
from drafting.remote.protocol import Commit, Draft, Drafts, ProtocolError, Reader
from drafting.remote.waiting import WaitBudget


def ranked(context):
    top = (3 * context[-1] + sum(context[-2:]) + 1) % 50
    return [(top, 0.6), ((top + 1) % 50, 0.3), ((top + 2) % 50, 0.01)]


def greedy(context, count):
    context = list(context)
    for _ in range(count):
        context.append(ranked(context)[0][0])
    return context[len(context) - count :]


class Toy:
    max_length, vocab_size = 200, 50

    def __init__(self):
        self.jobs = {}

    def start(self, job, sequence, ahead):
        self.jobs[job] = sequence.committed + ahead
        assert len(self.jobs[job]) < self.max_length

    def forget(self, sequence):
        assert not self.jobs

    def stop(self, job):
        del self.jobs[job]

    def step(self):
        made = [(job, ranked(context)) for job, context in self.jobs.items()]
        for job, guesses in made:
            self.jobs[job].append(guesses[0][0])
        return made


class Session:
    def __init__(self, overlap=True, prompt=(1, 2, 3)):
        self.toy, self.sequence, self.tokens = Toy(), Sequence(0, []), []
        self.lookahead = Lookahead(self.toy, overlap, max_branches=4)
        assert self.ask(prompt, 3, prime=True)[0] == []

    def ask(self, tokens, k, prime=False, least_chance=0.0):
        """The draft, and the steps that the target had to wait for it."""
        commit = Commit(0, len(self.tokens), list(tokens), prime)
        self.lookahead.commit(self.sequence, commit, k, 0, least_chance)
        self.tokens += tokens
        steps = 0
        while not self.sequence.replies:
            assert self.lookahead.busy
            self.lookahead.step()
            steps += 1
        return self.sequence.replies.pop().tokens, steps

    def verify(self, steps=99):
        """The target is busy for this many of the drafter's steps."""
        for _ in range(steps):
            self.lookahead.step()


@pytest.mark.parametrize("overlap", [True, False])
def test_a_draft_ends_when_it_is_unsure_and_the_next_is_foreseen_from_there(overlap):
    session = Session(overlap)
    draft, steps = session.ask([40], 7, least_chance=0.6)
    assert (draft, steps) == (greedy(session.tokens, 2), 2)
    session.verify()
    after, steps = session.ask(greedy(session.tokens, 3), 7, least_chance=0.6)
    assert (after, steps) == (greedy(session.tokens, 2), 0 if overlap else 2)


def test_branches_open_as_the_draft_leaves_and_rest_once_they_are_unsure():
    session = Session()
    draft, _ = session.ask([40], 7, least_chance=0.6)
    session.verify(2)
    assert len(session.toy.jobs) == 2  # those that follow the whole draft are a token behind
    session.verify(1)
    assert not session.lookahead.busy
    runner_up = ranked(session.tokens + draft[:1])[1][0]
    after = session.ask([draft[0], runner_up], 7, least_chance=0.6)
    assert after == (greedy(session.tokens, 2), 0)


@pytest.mark.parametrize(
    ("accepted", "rank", "overlap", "wait"),
    [(3, 0, True, 0), (0, 1, True, 0), (1, 1, True, 0), (1, 2, True, 3), (3, 0, False, 3)],
)
def test_a_foreseen_outcome_is_answered_without_a_step(accepted, rank, overlap, wait):
    session = Session(overlap)
    draft, _ = session.ask([40], 3)
    session.verify()
    assert not session.lookahead.busy  # it works one round ahead, and no further
    outcome = [*draft[:accepted], ranked(session.tokens + draft[:accepted])[rank][0]]
    assert session.ask(outcome, 3) == (greedy(session.tokens, 3), wait)
    assert session.lookahead.hits == (wait == 0)


rounds = st.tuples(st.integers(1, 6), st.integers(0, 6), st.integers(0, 2), st.integers(0, 9))


@given(st.lists(rounds, max_size=20), st.booleans())
def test_drafts_are_the_greedy_continuation_whatever_happened_before(history, overlap):
    session, draft = Session(overlap), []
    for k, accepted, rank, steps in history:
        session.verify(steps)
        kept = draft[:accepted]
        draft, _ = session.ask([*kept, ranked(session.tokens + kept)[rank][0]], k)
        assert draft == greedy(session.tokens, k)
    session.lookahead.release(session.sequence)
    assert (session.toy.jobs, session.lookahead.busy, session.lookahead.sequences) == (
        {},
        False,
        set(),
    )


@pytest.mark.parametrize(("time_to_work", "side_branches"), [(99, 4), (3, 4), (1, 0)])
def test_it_opens_only_as_many_branches_as_it_has_time_for(time_to_work, side_branches):
    session, draft = Session(), []
    for _ in range(30):
        session.verify(time_to_work)
        draft, _ = session.ask(greedy(session.tokens, len(draft) + 1), 4)
    session.verify(1)
    assert len(session.sequence.branches) == 1 + side_branches


def test_drafts_end_with_the_drafters_context():
    session = Session(prompt=[1] * 197)
    assert len(session.ask([60], 5)[0]) == 2
    assert session.ask([1, 2, 3], 5) == ([], 0)


def test_branches_go_to_the_doubtful_positions():
    sure, doubtful = [(1, 0.99), (2, 0.005)], [(3, 0.4), (4, 0.35)]
    assert likely_outcomes([sure, doubtful, sure], 3) == [(1, 4)]


def test_a_wait_is_worth_less_the_more_requests_it_holds_up():
    wait_budget = WaitBudget()
    wait_budget.note_step(0.01)
    assert wait_budget.seconds() == pytest.approx(0.02)  # two more tokens are worth two steps
    assert wait_budget.seconds(missing=1, present=31) == pytest.approx(0.02 / 94)


def test_the_least_wait_holds_before_the_first_step_too():
    wait_budget = WaitBudget()
    wait_budget.floor_seconds = 5
    assert wait_budget.seconds() == 5
    wait_budget.note_step(0.01)
    assert wait_budget.seconds() == 5


def test_messages_survive_any_cutting_of_the_stream():
    message = Drafts([Draft(1, 2, [3, 4])])
    reader, stream = Reader(Drafts, 100), protocol.encode(message) * 2
    assert [m for byte in stream for m in reader.feed(bytes([byte]))] == [message] * 2


@pytest.mark.parametrize(
    "stream",
    [
        b"\x7f\xff\xff\xff",
        protocol.encode([[[1, 2, [-1]]]]),
        protocol.encode([[[1, 2, [0.5]]]]),
        protocol.encode([[[1, 2, [0] * 65]]]),
        protocol.encode(msgspec.msgpack.Ext(1, b"code")),
    ],
)
def test_oversized_and_ill_typed_messages_are_refused(stream):
    with pytest.raises(ProtocolError):
        list(Reader(Drafts, 1000).feed(stream))
