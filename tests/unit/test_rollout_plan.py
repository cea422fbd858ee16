"""What a rollout would do, to clusters that are only described."""

import pytest

from cluster.live.inventory import Survey
from cluster.placement.capacity import Floor, Node
from cluster.ray_internals import release_of
from cluster.rollout.journal import Entry
from drafting.errors import PacelineError
from drafting.fleet.windows import Evidence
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
    def plan(new, live, gpus=8, interrupted=None, allow_downtime=False, status="RUNNING"):
        """On one node, where the config `live` runs."""
        file = read_sound_config(write_config(tmp_path, new), load_ray=False)
        nodes = [Node("node", file.demands()[0].accelerator.ray_type, gpus)]
        floor, running, apps = Floor(nodes), [], {}
        if live:
            demands = live_app(live).demands()
            running = [seats for d in demands for seats in floor.seat(d, d.least)]
            counts = {d.key.title(): {"target_num_replicas": d.least} for d in demands}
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
