"""Checks and revisions, with a hub on loopback that fails in each way."""

import json
import socket
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from drafting.checks import hub
from serve.config.revisions import revisions_of, with_commits
from serve.config.validation import read_args
from tests import shapes
from tests.servers import HANG_SECONDS
from tests.unit.test_checks import faults

COMMIT = "c" * 40
ARGS = {
    "target": {"model": "org/big", "accelerator": "MI355X"},
    "drafter": {"method": "dflash", "model": "org/head"},
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.asked.append((self.command, self.path, self.headers["Range"]))
        _, _, name, *_, file = self.path.split("/")
        path = server.root / name / file
        mood = server.mood if server.when(self.command, file) else "well"
        if mood == "silent":
            server.over.wait()
        if mood in ("silent", "hangs up"):
            return
        body = path.read_bytes() if path.exists() else b""
        status = {"limits": 429, "fails": 503}.get(mood, 200 if body else 404)
        headers = {
            "X-Repo-Commit": COMMIT,
            "ETag": sha1(body).hexdigest(),
            "Content-Length": len(body),
        }
        headers |= {404: {"X-Error-Code": "EntryNotFound"}, 429: {"Retry-After": 3600}}.get(
            status, {}
        )
        self.send_response(status)
        for key, value in {} if mood == "portal" else headers.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:9] if mood == "breaks off" else body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def use(monkeypatch, port):
    endpoint = f"http://127.0.0.1:{port}"
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)


@pytest.fixture
def server(tmp_path, monkeypatch):
    for name in ("HF_HUB_OFFLINE", "HF_ENDPOINT", "HF_HOME", "HF_HUB_CACHE", "HF_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(hub, "_silent_until", {})
    monkeypatch.setattr(hub, "PATIENCE_S", HANG_SECONDS)
    shapes.save(tmp_path / "big", shapes.QWEN | {"num_hidden_layers": 40})
    shapes.save(tmp_path / "head", shapes.DFLASH)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.asked, server.over = tmp_path, [], threading.Event()
        server.mood, server.when = "well", lambda *_: True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        use(monkeypatch, server.server_port)
        yield server
        server.over.set()
        server.shutdown()


def commits():
    warnings = []
    return revisions_of(with_commits(read_args(ARGS)[0], warn=warnings.append)), len(warnings)


def test_a_sound_hub_gives_configs_and_headers_but_no_weights(server):
    assert "for 24 target layers" in faults(ARGS)[0]
    assert faults(ARGS, "skipped") == []
    ranges = [part for _, path, part in server.asked if path.endswith(".safetensors")]
    assert ranges
    assert all(ranges)


@pytest.mark.parametrize("mood", ["limits", "fails", "hangs up", "portal", "silent", "breaks off"])
@pytest.mark.parametrize("commands", [("HEAD", "GET"), ("GET",)], ids=["at once", "in a download"])
def test_a_failing_hub_is_no_fault_of_the_config(server, monkeypatch, mood, commands):
    if mood == "portal" and len(commands) == 1:
        mood = "fails"  # a page in the place of a file would be a damaged file
    monkeypatch.setattr(hub, "PATIENCE_S", 0.2)
    server.mood, server.when = mood, lambda command, _: command in commands
    assert faults(ARGS) == []
    assert ["the hub does not give" in fault for fault in faults(ARGS, "skipped")] == [True] * 2
    assert commits() == ({}, 2)


def test_a_hub_that_refuses_connections_is_not_waited_for(server, monkeypatch):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        use(monkeypatch, unheard.getsockname()[1])
        assert ["refused" in fault for fault in faults(ARGS, "skipped")] == [True] * 2
        assert commits() == ({}, 2)


def test_a_silent_hub_is_waited_for_only_once(server, monkeypatch):
    monkeypatch.setattr(hub, "PATIENCE_S", 0.2)
    server.mood = "silent"
    assert ["takes too long" in fault for fault in faults(ARGS, "skipped")] == [True] * 2
    assert len(server.asked) <= 1


def test_the_cache_stands_in_for_a_failing_hub(server):
    told = faults(ARGS)
    server.mood = "limits"
    server.when = lambda _, file: not file.endswith(".safetensors")
    assert faults(ARGS) == told != []
    assert set(commits()[0].values()) == {COMMIT}


def test_headers_that_break_off_leave_only_the_weights_unchecked(server):
    index = {"weight_map": {"mtp.weight": "model.safetensors"}}
    (server.root / "big/model.safetensors.index.json").write_text(json.dumps(index))
    server.mood, server.when = "breaks off", lambda _, file: file.endswith(".safetensors")
    assert "for 24 target layers" in faults(ARGS)[0]
    assert "the weights' size is not known" in faults(ARGS, "skipped")[0]
