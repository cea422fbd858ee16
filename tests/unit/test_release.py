"""What restarts engines, by Ray's own hash, and what gets a release rolled back."""

import json
from types import SimpleNamespace

import pytest
from ray.serve.schema import ServeApplicationSchema

from cluster.autoscaling import LOAD, follow_load
from cluster.ray_internals import release_of
from cluster.rollout.journal import Journal
from cluster.rollout.verdict import Standard, poor_acceptance, poor_latency
from drafting.fleet.windows import Evidence, Ledger
from drafting.step import Step
from serve.config.deployed import as_deployed, changes
from serve.config.file import live_app, read_config_file
from tests.servers import ROOT, write_config

STANDARD = Standard(0.4, 0.3, 1.5, 30, 600)


def app(replicas=1, autotune=None, model="m", **more):
    args = {
        "target": {"model": model, "accelerator": "MI355X", "replicas": replicas},
        "drafter": {"method": "ngram", "num_speculative_tokens": 9},
        "autotune": autotune or {"lengths": [0, 3, 9]},
        **more,
    }
    return live_app({"name": "chat", "import_path": "serve.app:build", "args": args})


@pytest.mark.parametrize("first", [lambda old: old.document, as_deployed], ids=["serve", "rollout"])
@pytest.mark.parametrize(
    ("new", "restarts"),
    [
        (app(replicas=3), False),
        (app(autotune={"lengths": [0, 3], "max_time_per_token_ms": 20}), False),
        (app(rollout={"drain_s": 60, "min_acceptance": 0.5}), False),
        (app(autotune={"lengths": [0, 3, 8]}), True),  # graphs for 8 are not captured
        (app(model="n"), True),
    ],
)
def test_only_what_engines_are_made_of_restarts_them(first, new, restarts):
    live = first(app())
    document = as_deployed(new, live_app(live))
    ServeApplicationSchema.model_validate(document)
    assert (release_of(document) != release_of(live)) == restarts
    deployed = live_app(document).config
    assert (deployed.autotune, deployed.target) == (new.config.autotune, new.config.target)
    assert deployed.rollout.drain_s == new.config.rollout.drain_s


def test_a_range_of_replicas_moves_without_a_restart():
    before, after = (as_deployed(app(replicas={"min": 1, "max": most})) for most in (2, 5))
    assert after["deployments"][0]["autoscaling_config"]["max_replicas"] == 5
    assert release_of(before) == release_of(after)


def test_changes_show_no_variables_value():
    new = live_app(app(replicas=2).document | {"runtime_env": {"env_vars": {"HF_TOKEN": "hush"}}})
    expected = ["runtime_env.env_vars.HF_TOKEN changes", "target.replicas: 1 -> 2"]
    assert list(changes(app(), new)) == expected


def test_a_wrong_user_config_is_named(tmp_path):
    deployments = [{"name": "Target", "user_config": {"autotune": {"lengths": [0, 30]}}}]
    path = write_config(tmp_path, app().document["args"], deployments=deployments)
    (fault,) = read_config_file(path).faults
    assert fault.key.endswith("user_config.autotune.lengths")
    assert fault.line


@pytest.mark.parametrize(
    ("new", "old", "final", "words"),
    [
        ((1000, 760), (1000, 800), True, None),
        ((1000, 450), (1000, 800), False, "old release"),
        ((1000, 300), (0, 0), False, "floor"),
        ((30, 10), (0, 0), False, None),  # it may yet recover
        ((30, 10), (0, 0), True, "floor"),
        ((5, 0), (1000, 800), True, None),
    ],
)
def test_acceptance_must_be_clearly_worse(new, old, final, words):
    reason = poor_acceptance(Evidence(*new), Evidence(*old), STANDARD, final)
    assert words in reason if words else reason is None


def evidence(seconds, batch_size):
    ledger = Ledger()
    for now in range(10):
        ledger.add(now, [Step(2, seconds, [2, 0] * (batch_size // 2))])
    ledger.add(10, [Step(2, 60.0, [2, 0] * (batch_size // 2))])  # one hiccup
    return ledger.since(0)


def test_latency_is_compared_at_like_load():
    old = evidence(0.02, 2)
    assert (old.drafted, old.accepted, *old.ms_per_token.values()) == (22, 11, 10)
    assert "2.00 times" in poor_latency(evidence(0.04, 2), old, STANDARD)
    assert poor_latency(evidence(0.025, 2), old, STANDARD) is None
    assert poor_latency(evidence(0.2, 64), old, STANDARD) is None


@pytest.mark.parametrize(("loads", "wanted"), [([1.0, 0.9], 3), ([0.1, 0.1], 1), ([], 2)])
def test_drafters_scale_by_their_load(loads, wanted):
    metrics = {LOAD: dict(enumerate(loads))}
    assert (
        follow_load(SimpleNamespace(aggregated_metrics=metrics, target_num_replicas=2))[0] == wanted
    )


def test_a_stored_journal_opens_whole():
    stored = (ROOT / "tests/samples/rollout-v1.json").read_text()
    journal = Journal.model_validate_json(stored)
    assert journal.apps["chat"].baseline == Evidence(400, 300, {1: 12.5})
    assert json.loads(journal.model_dump_json()) == json.loads(stored)
