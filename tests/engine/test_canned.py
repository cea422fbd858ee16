"""A rollout's canned prompts, in real vLLM."""

import pytest

from tests.engine.canned import PLANS, TOKENS
from tests.engine.scenario import in_a_process
from tests.tiny import args_for

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def found(models):
    args = args_for(models, "draft_model")
    args["drafter"]["lookup"] = {"history": "shared"}
    return in_a_process("canned", args=args)


def test_alone_they_draft_under_a_pin_of_0_and_count_for_nothing_else(found):
    alone = found["alone"]
    drafted, accepted = alone["canned_first_drafts"]
    assert 20 <= drafted >= accepted > 0
    assert (alone["user_tokens"], alone["shared_steps"], alone["counted"]) == (0, 0, [0, 0, 0])


def test_they_keep_away_from_users_unless_insisted_on(found):
    assert found["not insisted on"]["canned_first_drafts"] == [0, 0]
    assert found["not insisted on"]["shared_steps"] == 0


@pytest.mark.parametrize("plan", PLANS)
def test_beside_a_user_each_kind_is_counted_apart(found, plan):
    both = found[plan]
    assert both["shared_steps"] > 0
    assert both["tokens"] == found["not insisted on"]["tokens"]
    assert both["counted"] == [1, TOKENS, both["user_drafts"]]
    assert TOKENS - 1 <= both["user_tokens"] <= TOKENS + 3  # a last draft may overshoot
    assert (both["user_drafts"] == 0) == (plan == "pinned at 0")
    assert plan == "pinned at 0" or both["canned_first_drafts"][0] >= 20


def test_the_history_has_only_users_answers(found):
    assert found["history"] == 1 + len(PLANS)
