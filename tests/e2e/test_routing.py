"""Two models under plain `serve run`, behind each proxy: `chat` has two replicas, `other` one."""

import json
import socket

import httpx
import openai
import pytest
import yaml

from drafting.environment import EQUAL_PRIORITY
from serve.bench.ports import free_port
from tests.e2e import fleets
from tests.e2e.fleets import SEATS, by_replica, converse, counting_prompts, words
from tests.servers import BIN, HANG_SECONDS, HAPROXY, Server, eventually

pytestmark = pytest.mark.extended

KEY = "key-of-the-fleet"
ROUTES = pytest.mark.parametrize("prefix", ["", "/chat"], ids=["gateway", "own prefix"])


@pytest.fixture(scope="module", params=["python", "haproxy"])
def server(request, models, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("routing"), free_port()
    lora = {"enable_lora": True, "lora_modules": [f"tuned={models / 'adapter'}"]}
    applications = fleets.fleet(
        chat=fleets.model_args(models, "chat", allowed_origins=["*"]),
        other=fleets.model_args(models, "other", "draft_model", **lora),
    )
    applications[1]["deployments"] = [{"name": "Target", "num_replicas": 2}]  # as `rollout` has it
    (folder / "keys.yaml").write_text(
        "narrow: {key: key-of-a-narrow-tenant, max_concurrent_requests: 1}"
    )
    document = {"http_options": {"host": "127.0.0.1", "port": port}, "applications": applications}
    (folder / "config.yaml").write_text(yaml.safe_dump(document))
    env = EQUAL_PRIORITY | {"PACELINE_API_KEY": KEY}
    env |= (
        HAPROXY | {"PACELINE_KEYS_FILE": str(folder / "keys.yaml")}
        if request.param == "haproxy"
        else {}
    )
    server = Server([BIN / "serve", "run", "--address", "local", "config.yaml"], folder, port, env)
    server.proxy = request.param
    try:
        server.wait_until_ready()
        eventually(lambda: settled(server))
        yield server
    finally:
        server.kill()


def settled(server):
    in_flight = by_replica(server.http, "paceline_requests_in_flight", "chat")
    return len(in_flight) == 2 and not in_flight.total()


def test_the_model_chooses_the_application(server, plain_text):
    def text(model):
        options = {"temperature": 0, "extra_body": {"ignore_eos": True}}
        chunks = server.openai.completions.create(
            model=model, prompt="abc", max_tokens=40, stream=True, **options
        )
        return "".join(chunk.choices[0].text for chunk in chunks)

    with (
        counting_prompts(server.http, "chat") as chat,
        counting_prompts(server.http, "other") as other,
    ):
        assert text("chat") == text("other") == plain_text("abc", 40) != text("tuned")
    assert (chat.total(), other.total()) == (1, 2)
    methods = [
        server.http.get(f"/{name}/speculation").json()["method"] for name in ("chat", "other")
    ]
    assert methods == ["lookup", "draft_model"]
    assert server.http.put("/speculation", json={"pinned": 0}).status_code == 404


def test_all_models_and_adapters_are_listed_to_those_with_a_key(server):
    listed = {model.id: model.parent for model in server.openai.models.list()}
    assert listed == {"chat": None, "other": None, "tuned": "other"}
    url, origin = f"{server.url}/v1/models", {"origin": "http://page.test"}
    answer = httpx.get(url, headers={"x-api-key": KEY, **origin}, trust_env=False)
    assert (len(answer.json()["data"]), answer.headers["access-control-allow-origin"]) == (3, "*")
    for path in ("/v1/models", "/metrics"):
        assert httpx.get(server.url + path, trust_env=False).status_code == 401
    preflight = origin | {"access-control-request-method": "POST"}
    assert httpx.options(url, headers=preflight, trust_env=False).status_code == 200


def test_an_unknown_model_gets_openais_404_once_its_key_is_checked(server):
    with pytest.raises(openai.NotFoundError, match="`nobody` does not exist"):
        server.openai.completions.create(model="nobody", prompt="a")
    body = {"model": "nobody", "prompt": "a"}
    assert httpx.post(f"{server.url}/v1/completions", json=body, trust_env=False).status_code == 401


def test_odd_bodies_get_an_answer_in_openais_shape(server):
    def post(content):
        headers = {"content-type": "application/json"}
        return server.http.post("/v1/completions", content=content, headers=headers)

    assert post('{"prompt": "a", "max_tokens": 1}').json()["model"] == "chat"
    marked = b"\xef\xbb\xbf" + b'{"prompt": "a", "max_tokens": 1, "model": "other"}'
    assert post(iter([marked[:20], marked[20:]])).json()["model"] == "other"
    for broken in ("{", "[]", '{"model": 3, "prompt": "a"}', '{"model": "chat", "prompt": {}}'):
        assert post(broken).json()["error"]["code"] == 400
    long = json.dumps({"model": "other", "prompt": "a", "max_tokens": 1, "user": "u" * 9_000_000})
    assert post(long).json()["model"] == "other"


def test_a_body_past_the_limit_is_refused(server):
    body = json.dumps({"user": "u" * 13_000_000, "model": "other"}).encode()
    head = (
        f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n"
        f"Content-Length: {len(body)}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), HANG_SECONDS) as client:
        client.sendall(head.encode() + (body[:8_400_000] if server.proxy == "haproxy" else b""))
        assert client.recv(12, socket.MSG_WAITALL).endswith(b"413")


@ROUTES
def test_later_turns_find_their_cache_and_a_system_prompt_is_shared(server, prefix):
    path = f"{prefix}/v1/chat/completions"
    with counting_prompts(server.http, "chat") as alone:
        assert all(converse([server.http], "chat", path=path))
    assert list(alone.values()) == [8]
    with counting_prompts(server.http, "chat") as counts:
        hits = fleets.converse_at_once([server.http], "chat", 6, path=path)
    print(f"{sum(hits)} of {len(hits)} later turns hit the cache; {list(counts.values())}")
    assert sum(hits) >= 0.9 * len(hits)
    assert len(counts) == 2


@ROUTES
def test_a_system_prompt_does_not_pile_even_idle_traffic_on_one_replica(server, prefix):
    with counting_prompts(server.http, "chat") as counts:
        for _ in range(40):
            converse([server.http], "chat", turns=1, path=f"{prefix}/v1/chat/completions")
    assert len(counts) == 2
    assert min(counts.values()) >= 8


@ROUTES
@pytest.mark.parametrize("name", ["x-session-id", "prompt_cache_key"])
def test_a_named_session_stays_though_its_prompts_share_nothing(server, prefix, name):
    named = {name: words(8)}
    headers, extra = (named, {}) if name.startswith("x-") else ({}, named)
    with counting_prompts(server.http, "chat") as counts:
        for _ in range(12):
            body = {"model": "chat", "prompt": words(200), "max_tokens": 1, **extra}
            server.http.post(f"{prefix}/v1/completions", json=body, headers=headers)
    assert list(counts.values()) == [12]


@ROUTES
def test_nobody_is_refused_while_a_replica_has_room(server, prefix):
    each = SEATS if server.proxy == "python" else SEATS * 3 // 4  # the rest is kept for the tenant
    with fleets.burst(server.http, "chat", 2 * each + 3, f"{prefix}/v1/completions") as statuses:
        assert sorted(statuses) == [200] * 2 * each + [429] * 3
    eventually(lambda: settled(server))


def test_a_tenant_at_its_limit_on_one_replica_goes_to_the_other(server):
    if server.proxy != "haproxy":
        pytest.skip("only this server has tenants")
    headers = {"authorization": "Bearer key-of-a-narrow-tenant"}
    with (
        httpx.Client(base_url=server.url, headers=headers, trust_env=False) as narrow,
        fleets.burst(narrow, "chat", 3) as statuses,
    ):
        assert sorted(statuses) == [200, 200, 429]
    eventually(lambda: settled(server))


def test_a_lone_replica_has_no_router(server):
    titles = " ".join(process.cmdline()[0] for process in server.named("ServeReplica"))
    assert "other:Target" in titles
    assert "other:Router" not in titles
    assert ("chat:Router" in titles) == (server.proxy == "haproxy")
