"""What a rollout would do, to clusters that are only described."""

import pytest

from cluster.live.inventory import Survey
from cluster.placement.capacity import Floor, Node
from cluster.ray_internals import release_of
from cluster.rollout.journal import Entry
from drafting.errors import PacelineError
from drafting.fleet.windows import Evidence
from serve.cli.rollout import _show
from serve.config.deployed import as_deployed
from serve.config.file import live_app, read_sound_config
from serve.config.rollout_plan import plan_rollout
from tests.servers import write_config


def args(model="old", replicas=1, **more):
    return {"target": {"model": model, "accelerator": "MI355X", "replicas": replicas}, **more}


def deployed(args):
    return as_deployed(live_app({"name": "chat", "import_path": "serve.app:build", "args": args}))


@pytest.fixture
def plan(tmp_path):
    def plan(
        new,
        live,
        gpus=8,
        interrupted=None,
        allow_downtime=False,
        status="RUNNING",
        ready=True,
        **app,
    ):
        """On one node, where the config `live` runs."""
        file = read_sound_config(write_config(tmp_path, new, **app), load_ray=False)
        nodes = [Node("node", file.demands()[0].accelerator.ray_type, gpus)]
        floor, running, apps = Floor(nodes), [], {}
        if live:
            demands = live_app(live).demands()
            running = [seats for d in demands for seats in floor.seat(d, d.least)]
            counts = {
                d.key.title(): {
                    "status": "HEALTHY",
                    "target_num_replicas": d.least,
                    "num_running_replicas_at_target_version": d.least if ready else 0,
                    "replicas": [],
                }
                for d in demands
            }
            apps["chat"] = {"status": status, "deployed_app_config": live, "deployments": counts}
        survey, entries = Survey(nodes, floor, running), interrupted or {}
        return plan_rollout(file, {"applications": apps}, survey, entries, allow_downtime)

    return plan


def test_a_first_release_has_nothing_to_measure_or_go_back_to(plan):
    planned = plan(args(), live=None)
    (change,) = planned.changes
    assert (change.judged, change.previous, change.way_forward) == (True, None, {})
    assert planned.unmeasured == []
    assert planned.entries == {"chat": Entry(previous=None, release=release_of(change.new))}


def test_a_new_release_is_judged_against_the_running_one_and_surges_both_ways(plan):
    planned = plan(args("new"), live := deployed(args()))
    (change,) = planned.unmeasured
    assert (change.judged, change.previous) == (True, live)
    assert change.way_forward == change.way_back == {"Target": {"max_surge_percent": 100}}


def test_more_replicas_restart_nothing_and_keep_the_options_in_force(plan):
    live = deployed(args())
    live["deployments"][0]["max_surge_percent"] = 25
    planned = plan(args(replicas=3), live)
    (change,) = planned.changes
    assert (planned.apps[0].restarts, change.judged, planned.unmeasured) == (False, False, [])
    assert change.way_forward == {"Target": {"max_surge_percent": 25}}


def test_the_way_back_names_no_deployment_that_the_previous_config_lacks(plan):
    drafter = {"method": "draft_model", "model": "d", "placement": "separate"}
    live = deployed(args(drafter=drafter))
    entries = {"chat": Entry(previous=deployed(args()), release=release_of(live))}
    new = args("new", drafter=drafter)
    (change,) = plan(new, live, interrupted=entries, status="DEPLOYING").changes
    assert sorted(change.way_forward) == ["Drafter", "Target"]
    assert list(change.way_back) == ["Target"]


def test_a_lone_replica_without_room_goes_down_only_when_allowed(plan):
    with pytest.raises(PacelineError, match=r"chat: there is no room .* --allow-downtime"):
        plan(args("new"), deployed(args()), gpus=1)
    allowed = plan(args("new"), deployed(args()), gpus=1, allow_downtime=True)
    in_turn = plan(args("new", 2), deployed(args("old", 2)), gpus=2)
    for planned in (allowed, in_turn):
        assert planned.changes[0].way_forward["Target"]["max_surge_percent"] == 0


def test_an_interrupted_rollout_keeps_its_way_back_and_its_baseline(plan):
    good, live = deployed(args()), deployed(args("new"))
    entries = {"chat": Entry(previous=good, release=release_of(live), baseline=Evidence(400, 300))}
    planned = plan(args("new"), live, interrupted=entries)
    (change,) = planned.changes
    assert (planned.apps[0].restarts, change.judged, change.previous) == (False, True, good)
    assert (planned.entries, planned.unmeasured) == (entries, [])
    assert plan(args("newer"), live, interrupted=entries).changes[0].previous == live


def test_autoscaling_needs_room_only_for_the_replicas_that_run(plan):
    old, new = (args(model, {"min": 1, "max": 4}) for model in ("old", "new"))
    assert "2 of the 4 replicas fit" in str(plan(new, deployed(old), gpus=2).shortage)
    assert plan(new, deployed(old), gpus=4).shortage is None


def test_an_application_without_a_config_to_go_back_to_is_refused(plan):
    with pytest.raises(PacelineError, match="chat is being deleted"):
        plan(args("new"), deployed(args()), status="DELETING")


SEPARATE = {"method": "draft_model", "model": "d", "placement": "separate"}


def shown(planned, capsys):
    _show(planned)
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "line", "restarts"),
    [
        ({"max_replicas_per_node": 1}, "max_replicas_per_node: unset -> 1", True),
        ({"max_ongoing_requests": 7}, "max_ongoing_requests: unset -> 7", False),
        ({"health_check_period_s": 9}, "health_check_period_s: unset -> 9", False),
        ({"max_surge_percent": 40}, "max_surge_percent: unset -> 40", False),
        ({"logging_config": {"log_level": "DEBUG"}}, "logging_config.log_level: unset", False),
        ({"gang_scheduling_config": {"gang_size": 1}}, "gang_scheduling_config.gang_size", True),
        ({"request_router_config": {"initial_backoff_s": 1}}, "request_router_config.init", True),
    ],
)
def test_a_change_under_deployments_is_listed_with_what_it_restarts(
    plan, capsys, options, line, restarts
):
    planned = plan(args(), deployed(args()), deployments=[{"name": "Target", **options}])
    output = shown(planned, capsys)
    assert f"deployments.Target.{line}" in output
    assert ("No engine restarts" not in output) == ("surges" in output) == restarts
    assert planned.changes[0].judged == restarts


def test_an_unchanged_config_lists_nothing_that_a_rollout_itself_has_set(plan, capsys):
    for replicas in (2, {"min": 1, "max": 3}):
        (first,) = plan(args("new", replicas), deployed(args("old", replicas))).changes
        planned = plan(args("new", replicas), first.going_forward())
        assert shown(planned, capsys) == "chat:\n  No engine restarts.\n"
        assert planned.changes[0].going_forward() == first.going_forward()


def test_a_surge_that_the_room_overrules_is_said_to_be(plan, capsys):
    given = [{"name": "Target", "max_surge_percent": 40}]
    planned = plan(args("new", 2), deployed(args("old", 2)), gpus=2, deployments=given)
    assert "max_surge_percent: this rollout uses 0" in shown(planned, capsys)


def test_a_change_to_the_drafters_alone_leaves_a_lone_target_up(plan):
    config, given = args(drafter=SEPARATE), [{"name": "Drafter", "max_replicas_per_node": 1}]
    (app,) = plan(config, deployed(config), gpus=2, deployments=given).apps
    assert [surge_plan.demand.key for surge_plan in app.surge_plans] == ["drafter"]
    assert app.restarts


def test_an_application_that_is_down_is_said_to_be(plan, capsys):
    output = shown(plan(args(replicas=2), deployed(args(replicas=2)), ready=False), capsys)
    assert "not ready now: Target 0/2 ready" in output
    assert "No engine restarts" not in output
