import asyncio
import json
import os
import random
import subprocess
import sys
from collections import Counter

import pytest

from drafting.engine.wishing import salt_for
from drafting.errors import PacelineError
from serve.cli.check import check_file
from serve.deployments import target
from serve.http.credentials import credential
from serve.http.keys import Keys
from serve.http.keys_file import Tenant
from serve.http.tenants import Tenants
from serve.http.traffic import Traffic
from serve.http.turns import Turns
from tests.servers import ROOT

A, B, C, ADMIN = (f"secret-{letter * 12}" for letter in "abcd")
CLEAN = f"acme: {A}\nno:\n  keys: [{B}, {C}]\n  max_concurrent_requests: 8\n"
LISTED = [Tenant("acme", (A,)), Tenant("no", (B, C), 8)]
AS_DICT = {"acme": {"key": A}, "no": {"keys": [B, C], "max_concurrent_requests": 8}}


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "keys.yaml").write_text(CLEAN)
    return path


def load(path):
    return Tenants(Keys(admin=ADMIN, file=str(path)))


def settle(tenants):
    for _ in range(4):
        tenants.poll()
    return [tenant and tenant.name for tenant in map(tenants.holding, (A, B, C))]


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.rstrip().encode(),
        CLEAN.replace("\n", " \r\n\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace(" ", "\xa0").replace("8", "8.0").encode(),
        CLEAN.replace("\n  ", "\n\t").encode(),
        CLEAN.replace("keys", "KEY").replace("max_concurrent_", "Max-Concurrent-").encode(),
        f"---\n# Ours\n{CLEAN}".replace(A, f'"{A}\\n"').replace("8", "'8'").encode(),
        json.dumps(AS_DICT).encode(),
        json.dumps(AS_DICT, indent="\t").encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(path, data):
    path.write_bytes(data)
    assert load(path).listed == LISTED


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("", "is empty"),
        ("# nobody\n", "is empty"),
        (f"{A}\n", "line 1, column 1: this is no mapping"),
        (f"acme={A}\n", "write `NAME: KEY`"),
        (f"- {A}\n", "no mapping"),
        (f'acme: "{A}', "unfinished"),
        (f'{{"acme": "{A}", ', "unfinished"),
        (f"acme: *{A}\n", "line 1, column 7: this is not YAML"),
        (f"acme: {A}\x07\n", "not YAML"),
        ("[" * 9999, "not YAML"),
        (f"{A}: acme\n", "line 1, column 22: a key has 16 to 512"),
        (f"acme: {A} {B}\n", "no space"),
        (f"acme: {A}é\n", "ASCII"),
        (f"acme: {A}\nglobex:", "line 2, column 8: a key has"),
        (f"acme: {A}\nACME: {B}\n", "line 2, column 1: line 1 has this name too"),
        (f"acme: {A}\nglobex: [{B}, {A}]\n", "line 1 has this key too"),
        (f"acme: {ADMIN}\n", "the server's environment has this key too"),
        (f"acme: {{{A}}}\n", "no such field; choose from key, keys, max_concurrent_requests"),
        (f"acme: {{key: {A}, keys: [{B}]}}\n", "has its keys already"),
        (f"acme: [[{A}]]\n", "give one value"),
        ("acme: {max_concurrent_requests: 1}\n", "has no key"),
        (f"acme: {A}\nkey: {B}\n", "indent it"),
        (f"acme: {{key: {A}, max_concurrent_requests: {B}}}\n", "a whole number from 1"),
        (f"acme: {{key: {A}, max_concurrent_requests: 0}}\n", "a whole number from 1"),
        (f'"": {A}\n', "1 to 64 printable"),
        (f'"a\\nb": {A}\n', "1 to 64 printable"),
        (f"acme: {A}\n" + "#" * 2**20, "limit of 1 MiB"),
    ],
    ids=lambda value: value[:40],
)
def test_damage_stops_a_start_and_changes_nothing_later(path, capsys, text, told):
    tenants = load(path)
    path.write_text(text)
    assert settle(tenants) == ["acme", "no", "no"]
    (warning,) = capsys.readouterr().err.splitlines()
    with pytest.raises(PacelineError) as raised:
        load(path)
    for message in (warning, str(raised.value)):
        assert f"PACELINE_KEYS_FILE: {path}" in message
        assert told in message
        assert "secret-" not in message


def test_a_deleted_file_is_damage_until_it_returns(path, capsys):
    tenants = load(path)
    path.unlink()
    assert settle(tenants) == ["acme", "no", "no"]
    assert "No such file" in tenants.problem
    assert len(capsys.readouterr().err.splitlines()) == 1
    path.write_text(CLEAN)
    settle(tenants)
    assert tenants.problem is None


def test_a_file_that_is_being_written_is_not_taken(path):
    tenants = load(path)
    path.write_text(f"acme: {A}\n")
    tenants.poll()
    assert tenants.listed == LISTED
    path.write_text(f"acme: {A[:-1]}")
    assert settle(tenants) == ["acme", "no", "no"]
    assert "cut off in line 1" in tenants.problem
    path.write_text(f"acme: {A}")
    assert settle(tenants) == ["acme", None, None]


def test_a_swapped_link_is_followed_though_size_and_time_are_the_same(tmp_path):
    """As Kubernetes updates a mounted Secret."""
    for version, key in (("old", A), ("new", B)):
        (tmp_path / version).mkdir()
        (tmp_path / version / "keys").write_text(f"acme: {key}\n")
        os.utime(tmp_path / version / "keys", (0, 0))
    (tmp_path / "..data").symlink_to("old")
    (tmp_path / "keys").symlink_to("..data/keys")
    tenants = load(tmp_path / "keys")
    (tmp_path / "..next").symlink_to("new")
    (tmp_path / "..next").rename(tmp_path / "..data")
    assert settle(tenants) == [None, "acme", None]


def test_check_reads_the_keys_file(path, monkeypatch):
    monkeypatch.setenv("PACELINE_KEYS_FILE", str(path))
    assert check_file(ROOT / "config.yaml", offline=True, about_to_start=True).apps
    path.write_text("acme:\n")
    with pytest.raises(PacelineError, match=r"PACELINE_KEYS_FILE: .*line 1"):
        check_file(ROOT / "config.yaml", offline=True, about_to_start=True)


@pytest.mark.parametrize("file", ["", "keys.yaml"])
def test_the_file_alone_counts_as_a_key(monkeypatch, capsys, file):
    monkeypatch.setattr(target, "proxy_host", lambda: "0.0.0.0")
    monkeypatch.setenv("PACELINE_KEYS_FILE", file)
    monkeypatch.setenv("VLLM_API_KEY", "vllm")
    asyncio.run(target._take_keys())
    assert ("NO KEY" in capsys.readouterr().err) == ("VLLM_API_KEY" in os.environ) == (not file)


def test_who_may_do_what_beside_the_file():
    keys = Keys(vllm="c", file="keys.yaml")

    def statuses(given, is_tenants):
        refusals = (keys.refusal(given, pinning, is_tenants) for pinning in (False, True))
        return [refusal and refusal[0] for refusal in refusals]

    assert statuses("", False) == [401, 401]
    assert statuses(A, True) == statuses("c", False) == [None, 403]


def test_a_credential_is_read_from_either_header_without_loading_more():
    headers = [(b"authorization", b"bearer  k "), (b"x-api-key", b"k"), (b"authorization", b"k")]
    assert [credential({"headers": [header]}) for header in headers] == ["k", "k", ""]
    code = "import sys, serve.http.credentials; assert not {'ray', 'drafting'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def test_no_two_senders_have_the_same_salt():
    names = ["", "a", "ab", 'a", "b']
    given = [None, "b", "\ud800", salt_for("a", None), salt_for("a", "b")]
    assert len({salt_for(name, salt) for name in names for salt in given}) == 20
    assert salt_for("", None) is None


def test_bursting_tenants_tend_to_equal_shares_and_leave_room():
    traffic, rng = Traffic(100, 1), random.Random(0)
    held = []

    def burst(account):
        while not traffic.has_its_share(account):
            account.in_flight += 1
            traffic.in_flight += 1
            held.append(account)

    burst(first := traffic.account("a"))
    assert first.in_flight == 75
    accounts = [first, traffic.account("b"), traffic.account("c")]
    for _ in range(1000):
        for account in accounts:
            burst(account)
        assert not traffic.has_its_share(traffic.account("quiet"))
        held.pop(rng.randrange(len(held))).in_flight -= 1
        traffic.in_flight -= 1
    assert all(28 <= account.in_flight <= 33 for account in accounts)


class Queue:
    """Ordered as vLLM orders it: by priority, and then by arrival."""

    def __init__(self):
        self._turns, self._waiting, self._arrivals = Turns(), {}, 0

    def add(self, senders):
        for sender in senders:
            self._arrivals = number = self._arrivals + 1
            turn = self._turns.take(sender, lambda number=number: number in self._waiting)
            self._waiting[number] = turn, number, sender

    def serve(self, count):
        first = sorted(self._waiting.values())[:count]
        return "".join(self._waiting.pop(number)[2] for _, number, _ in first)


def test_tenants_take_turns_from_when_they_come():
    queue = Queue()
    queue.add("a" * 50)
    assert queue.serve(20) == "a" * 20
    queue.add("bbbc")
    assert queue.serve(9) == "abcababaa"


def test_a_stream_of_single_requests_does_not_starve_a_backlog():
    queue, served = Queue(), Counter()
    queue.add("a" * 50 + "b")
    for _ in range(60):
        served[sender := queue.serve(1)] += 1
        queue.add(sender.strip("a"))
    assert served["a"] >= 20
    assert served["b"] >= 20
