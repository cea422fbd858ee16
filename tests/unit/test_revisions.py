"""Hub revisions become commits, from a cache folder or from a hub on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import yaml

from cluster.ray_internals import release_of
from cluster.rollout.change import Change
from drafting.errors import PacelineError
from serve.cli.render import Choices, render
from serve.config.deployed import as_deployed, changes
from serve.config.file import live_app
from serve.config.release_revisions import resolve_release
from serve.config.revisions import revisions_of, with_commits
from tests.servers import write_config

A, B, C, D = (letter * 40 for letter in "abcd")
TARGET, TOKENIZER = "target.engine_args.revision", "target.engine_args.tokenizer_revision"
COLOCATED, SEPARATE = "drafter.speculative_args.revision", "drafter.engine_args.revision"


@pytest.fixture
def push(tmp_path, monkeypatch):
    """Moves a branch in the cache, which holds org/big at A and org/small at B."""
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))

    def push(name, commit, branch="main", **config):
        folder = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        for part in ("refs", f"snapshots/{commit}"):
            (folder / part).mkdir(parents=True, exist_ok=True)
        (folder / "refs" / branch).write_text(commit)
        (folder / "snapshots" / commit / "config.json").write_text(json.dumps(config))

    push("org/big", A)
    push("org/small", B)
    return push


def app(model="org/big", drafter=None, replicas=1, **engine_args):
    target = {"model": model, "accelerator": "cpu", "replicas": replicas}
    args = {"target": target | {"engine_args": engine_args}, "drafter": drafter}
    return live_app({"name": "chat", "import_path": "serve.app:build", "args": args})


def small(**keys):
    return {"method": "draft_model", "model": "org/small", **keys}


@pytest.mark.parametrize(
    ("given", "commits"),
    [
        (app(), {TARGET: A}),
        (app(revision="v1"), {TARGET: C}),
        (app(revision=D), {TARGET: D}),
        (app(drafter=small()), {TARGET: A, COLOCATED: B}),
        (app(drafter=small(placement="separate")), {TARGET: A, SEPARATE: B}),
        (app(drafter={"method": "mtp"}, revision="v1"), {TARGET: C, COLOCATED: C}),
        (app(drafter={"method": "lookup"}), {TARGET: A}),
        (app(drafter={"method": "ngram"}), {TARGET: A}),
        (app(tokenizer="org/small"), {TARGET: A, TOKENIZER: B}),
        (app(tokenizer_revision="v1"), {TARGET: A, TOKENIZER: C}),
        (app(code_revision="v1"), {TARGET: A, "target.engine_args.code_revision": C}),
        (app("/models/big", small()), {COLOCATED: B}),
        (app("s3://bucket/big", {"method": "mtp"}), {}),
        (
            app(drafter=small(speculative_args={"use_heterogeneous_vocab": True})),
            {TARGET: A, TOKENIZER: "main", COLOCATED: B},
        ),
    ],
)
def test_each_revision_becomes_a_commit_of_its_own_repository(push, given, commits):
    push("org/big", C, "v1")
    warnings = []
    resolved = with_commits(given.config, warn=warnings.append)
    assert (revisions_of(resolved), warnings) == (commits, [])
    assert resolved.served_name == given.config.served_name
    if commits.get(TOKENIZER) != "main":
        push("org/big", D)
        push("org/small", D)
        assert with_commits(resolved) == resolved


def test_code_from_another_repository_gets_a_commit_of_that_one(push):
    push("org/big", A, auto_map={"AutoModel": "org/small--modeling.Model"})
    resolved = with_commits(app(code_revision="main").config)
    assert resolved.target.engine_args == {"revision": A, "code_revision": B}


def test_a_folder_that_is_named_like_a_repository_is_left_alone(push, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "org/big").mkdir(parents=True)
    assert with_commits(app().config) == app().config


@pytest.mark.parametrize(
    "given",
    [app("org/absent"), app(revision="v9"), app(hf_config_path="org/small"), app("org/spec")],
)
def test_what_cannot_be_resolved_stays_with_a_warning(push, given):
    push("org/spec", C, speculators_config={})
    warnings = []
    assert with_commits(given.config, warn=warnings.append) == given.config
    assert [(fault.key, fault.level) for fault in warnings] == [(TARGET, "warning")]


def test_the_hub_is_asked_first_and_its_answer_serves_once_it_is_gone(push, monkeypatch):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200 if self.path == "/org/big/resolve/main/config.json" else 404)
            for name, value in {"X-Repo-Commit": D, "ETag": '"e"', "Content-Length": "2"}.items():
                self.send_header(name, value)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(b"{}")

    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        env_vars = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        assert revisions_of(with_commits(app().config, env_vars, offline=True)) == {TARGET: A}
        assert revisions_of(with_commits(app().config, env_vars)) == {TARGET: D}
        server.shutdown()
    assert revisions_of(with_commits(app().config, env_vars)) == {TARGET: D}


def test_the_tuners_state_is_keyed_on_both_commits(push):
    for drafter in (small(), small(placement="separate")):
        identity = with_commits(app(drafter=drafter).config).fleet_settings().identity
        assert (identity["revision"], identity["drafter_revision"]) == (A, B)


def release(new, live=None, built=None):
    """The document that a rollout would deploy over `live`, and the args for its way back."""
    actors = [{"name": "Autotuner", "init_args": [built.model_dump_json()]}] if built else []
    deployments = {"Target": {"deployment_config": {"deployment_actors": actors}}}
    details = live and {"deployed_app_config": live, "deployments": deployments}
    resolved = resolve_release(new, details, False, lambda fault: None)
    return as_deployed(resolved.app, live_app(live)), resolved.restoring_args


def test_a_moved_branch_is_a_change_and_the_way_back_has_the_old_commit(push):
    first, _ = release(app())
    assert release(app(), first) == (first, None)
    push("org/big", C)
    second, restoring_args = release(app(), first)
    assert list(changes(live_app(first), live_app(second))) == [f"{TARGET}: {A} -> {C}"]
    assert release_of(second) != release_of(first)
    assert restoring_args is None


@pytest.mark.parametrize("resolved_by_build", [False, True])
def test_a_release_that_names_no_commit_is_not_restarted_only_to_name_one(push, resolved_by_build):
    live = app(drafter=small()).document
    built = with_commits(live_app(live).config) if resolved_by_build else live_app(live).config
    scaled, _ = release(app(drafter=small(), replicas=2), live, built)
    assert release_of(scaled) == release_of(live)
    assert list(changes(live_app(live), live_app(scaled))) == ["target.replicas: 1 -> 2"]
    changed, _ = release(app(drafter=small(), max_model_len=99), live, built)
    assert revisions_of(live_app(changed).config) == {TARGET: A, COLOCATED: B}


def test_a_release_from_plain_serve_is_restored_with_the_weights_that_it_ran(push):
    live = app(replicas=2).document
    built = with_commits(live_app(live).config)
    push("org/big", C)
    new, restoring_args = release(app(replicas=2), live, built)
    change = Change("chat", new, live, None, 1, restoring_args=restoring_args)
    assert revisions_of(live_app(new).config) == {TARGET: C}
    assert live_app(change.going_back(surge=True)).config == built


def test_a_running_commit_is_not_given_up_because_the_hub_is_away(push, tmp_path):
    first, _ = release(app())
    (tmp_path / "hub/models--org--big/refs/main").unlink()
    with pytest.raises(PacelineError, match=f"{TARGET}: .* set it to a commit.* has {A}"):
        release(app(replicas=2), first)
    assert release_of(release(app(replicas=2, revision=A), first)[0]) == release_of(first)


def test_a_manifest_names_the_commits_of_its_day(push, tmp_path):
    def commits():
        choices = Choices("image:1", None, None, 8, 1, None, False)
        service = next(yaml.safe_load_all(render(path, choices)))
        (document,) = yaml.safe_load(service["spec"]["serveConfigV2"])["applications"]
        return revisions_of(live_app(document).config)

    path = write_config(tmp_path, app(drafter=small()).document["args"])
    assert commits() == {TARGET: A, COLOCATED: B}
    push("org/big", C)
    assert commits() == {TARGET: C, COLOCATED: B}
