"""Ray's private names stay in one module, and its patches are still needed. No test here lets Ray
start a process or open a socket."""

import ast
import asyncio
import inspect
import re
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock

import pytest
import ray
from ray._common.usage import usage_lib
from ray._private import services
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray.dashboard.modules.usage_stats.usage_stats_head import UsageStatsHead
from ray.exceptions import ActorDiedError, ActorUnavailableError
from ray.serve._private import haproxy
from ray.serve._private.deployment_state import DeploymentState
from ray.serve._private.proxy_state import ProxyState
from ray.serve._private.replica import Replica
from ray.serve.schema import ProxyStatus

from cluster import ray_internals
from cluster.ray_internals import routing, scheduling
from cluster.rollout.progress import RETRYING
from drafting.engine.patches.apply import Patch
from serve.routing.python_proxy import ROUTING
from tests.servers import ROOT

SOURCE = [p for package in ("cluster", "drafting", "serve") for p in (ROOT / package).rglob("*.py")]
NAMES = vars(ray_internals) | vars(routing) | vars(scheduling) | {"ROUTING": ROUTING}
PATCHES = {name: value for name, value in NAMES.items() if isinstance(value, Patch)}
PRIVATE_ANYWHERE = re.compile(
    r"\bray(\.\w+)*[.:]_(?!_)\w+|__ray_\w+__|internal_kv|_get_global_client|\._controller\b"
    r"|\._deployment_config\b|\b_system_config\b|\b_blocking="
)
NAMED_TUPLES = {"_replace", "_asdict", "_fields", "_make"}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def private_names(code):
    """The known ones, and in code that imports Ray any other object's private name or keyword."""
    tree = ast.parse(code)
    of_ray = [name for name in imports(tree) if name.split(".")[0] == "ray"]
    found = {match[0] for match in PRIVATE_ANYWHERE.finditer("\n".join([code, *of_ray]))}
    for node in ast.walk(tree) if of_ray else ():
        name = node.arg if isinstance(node, ast.keyword) else None
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            name = node.attr
        if re.match("_[a-z]", name or ""):
            found.add(name)
    return found - NAMED_TUPLES


@pytest.mark.parametrize(
    "code",
    [
        "from ray.serve._private.constants import SERVE_NAMESPACE",
        "from ray.serve.context import _connect",
        "from ray.experimental import internal_kv",
        "import ray\nray._private.state.jobs()",
        "import ray\nray.init(_temp_dir='here')",
        "from ray import serve\nserve.get_replica_context()._anything",
        "actor.__ray_ready__.remote()",
        "Patch('ray.util:_hidden')",
    ],
)
def test_the_scan_finds_a_private_name(code):
    assert private_names(code)


def test_private_names_are_used_in_one_module():
    found = {str(path.relative_to(ROOT)): private_names(path.read_text()) for path in SOURCE}
    assert found.pop("cluster/ray_internals/__init__.py")
    assert found.pop("cluster/ray_internals/routing.py")
    assert found.pop("cluster/ray_internals/scheduling.py")
    assert {path: names for path, names in found.items() if names} == {}


def test_the_source_uses_no_mocks():
    def mocks(path):
        names = imports(ast.parse(path.read_text()))
        return any(name.split(".")[0] in ("unittest", "mock") for name in names)

    assert list(filter(mocks, SOURCE)) == []


@pytest.mark.parametrize("patch", PATCHES.values(), ids=PATCHES)
def test_a_patch_names_the_installed_ray_and_finds_its_target(patch):
    assert ray.__version__ in patch.versions
    with patch.applied():
        pass


def head_started_with(**params):
    """A recorder in the place of the node that Ray's own start-up sequence has run on."""
    node = MagicMock(_gcs_address=None, _gcs_client=None, _ray_params=RayParams(**params))
    Node.start_head_processes(node)
    return node


def test_ray_still_starts_an_unwanted_dashboard_that_asks_the_clouds(monkeypatch, tmp_path):
    head_started_with(include_dashboard=False).start_api_server.assert_called_once()

    class SpawnedError(BaseException):
        pass

    def spawn(command, *_args, **_options):
        raise SpawnedError(command)

    monkeypatch.setattr(services, "start_ray_process", spawn)
    folders = [str(tmp_path)] * 3
    with pytest.raises(SpawnedError, match="--modules-to-load=UsageStatsHead"):
        services.start_api_server(False, False, "127.0.0.1", "", "", "127.0.0.1", *folders)

    # That module looks the cloud up before it sees that usage statistics are off.
    run = inspect.getsource(UsageStatsHead.run)
    assert run.index("get_cluster_config_to_report(") < run.index("usage_stats_enabled")
    lookup = inspect.getsource(usage_lib.get_cluster_config_to_report)
    assert "get_cloud_from_metadata_requests()" in lookup


def test_ray_init_still_cannot_leave_out_the_autoscaler():
    assert "no_monitor" not in inspect.getsource(ray.init)
    head_started_with().start_monitor.assert_called_once()


def test_ray_init_still_cannot_leave_out_the_log_monitor():
    assert "include_log_monitor" not in inspect.getsource(ray.init)
    assert "include_log_monitor=True" in inspect.getsource(Node.__init__)


def test_a_replica_still_listens_on_every_interface_unless_patched(monkeypatch):
    class BoundError(Exception):
        pass

    def address():
        replica = MagicMock(_maybe_start_direct_ingress_servers=AsyncMock())
        replica._server.add_insecure_port.side_effect = BoundError
        with pytest.raises(BoundError):
            asyncio.run(Replica._on_initialized(replica))
        return replica._server.add_insecure_port.call_args.args[0]

    monkeypatch.setattr("ray.serve.context._get_internal_replica_context", MagicMock())
    assert address() == "[::]:0"
    with ray_internals.REPLICA_ON_LOOPBACK.applied():
        assert address() == "127.0.0.1:0"


def test_haproxy_still_fails_a_request_for_a_replica_it_has_not_loaded_unless_patched():
    def script():
        return haproxy._load_lua_template("router_application.lua.tmpl").template

    assert "unknown_replica_id" in script()
    assert "x-api-key" not in script()
    with routing.LENIENT_PINS.applied():
        assert "unknown_replica_id" not in script()
        assert "x-api-key" in script()


def manager(returncode, reloading):
    lock = SimpleNamespace(locked=lambda: reloading)
    haproxy = SimpleNamespace(_proc=SimpleNamespace(returncode=returncode))
    return SimpleNamespace(_haproxy=haproxy, _reload_lock=lock)


@pytest.mark.parametrize(
    ("proxy", "dead"),
    [
        (object(), False),
        (None, False),  # too busy to answer
        (ActorUnavailableError("the network is down", None), False),
        (ActorDiedError(), True),
        (manager(None, reloading=False), False),
        (manager(0, reloading=True), False),
        (manager(-9, reloading=False), True),
    ],
)
def test_only_a_dead_proxy_is_replaced_sooner_and_only_when_patched(monkeypatch, proxy, dead):
    async def call(_actor, function):
        if isinstance(proxy, Exception):
            raise proxy
        return function(proxy) if proxy else await asyncio.Future()

    async def status():
        failing = MagicMock(actor_id="id", **{"is_healthy.return_value": False})
        state = ProxyState(failing, "name", "node", "127.0.0.1", "instance")
        state.try_update_status(ProxyStatus.HEALTHY)
        for _ in range(10):
            state.reconcile()
            await asyncio.sleep(0)
        return state.status

    monkeypatch.setattr("ray.serve._private.proxy_state.metrics", MagicMock())
    monkeypatch.setattr(ray_internals, "call_in_actor", call)
    monkeypatch.setattr(ray_internals, "_PROXY_CHECK_SECONDS", 0)
    assert asyncio.run(status()) == ProxyStatus.HEALTHY
    with ray_internals.WATCHED_PROXIES.applied():
        assert asyncio.run(status()) == (ProxyStatus.UNHEALTHY if dead else ProxyStatus.HEALTHY)


@pytest.mark.parametrize(
    "record", ["record_replica_startup_failure", "record_deployment_actor_startup_failure"]
)
def test_serve_still_tells_of_a_first_failed_start_only_in_its_message(record):
    state = MagicMock(_replica_has_started=False, _replica_failure_count=1)
    state._failed_to_start_threshold = state._deployment_actor_failed_to_start_threshold = 3
    state._deployment_actor_retry_counter = 0
    status = state._curr_status_info
    getattr(DeploymentState, record)(state, "the cause")
    status.handle_transition.assert_not_called()
    assert RETRYING in status.update_message.call_args.args[0]
