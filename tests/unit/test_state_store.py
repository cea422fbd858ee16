"""Several releases and applications that name one `autotune.state_path`."""

import json
import os
import shutil
from dataclasses import replace

import pytest

from drafting.fleet import Fleet
from drafting.fleet.state_store import Owner
from tests.unit.test_fleet import SAMPLE, SETTINGS, Clock, Member

A, B = "a" * 40, "b" * 40


@pytest.fixture
def start(tmp_path):
    def start(release, app="chat", **identity):
        path = str(tmp_path / "state.json")
        settings = replace(SETTINGS, state_path=path, identity=SETTINGS.identity | identity)
        return Fleet(settings, Clock(), owner=Owner(app, release))

    return start


def teach(fleet):
    """That drafting does not pay."""
    Member("a", 0.02).work(fleet, fleet._clock, reports=8)
    fleet.save()
    return fleet


def is_warm(fleet):
    assert fleet.status().warnings == []
    return Member("b", 0.02).report(fleet).best(8) == 0


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("second", "warm"),
    [
        ({"release": "2", "revision": A}, True),
        ({"release": "1", "revision": A, "app": "other/app"}, True),
        ({"release": "2", "revision": B}, False),
        ({"release": "1", "revision": B}, False),  # plain `serve run`, after the branch has moved
        ({"release": "2", "revision": A, "target": "b"}, False),
    ],
)
def test_no_two_write_one_file_and_each_begins_warm_again(start, tmp_path, second, warm):
    teach(start("1", revision=A))
    before = files(tmp_path)
    other = start(**second)
    assert is_warm(other) == warm
    teach(other)
    after = files(tmp_path)
    assert len(after) == len(before) + 1
    assert after.items() >= before.items()
    assert is_warm(start("1", revision=A))
    assert is_warm(start(**second))


def test_another_commit_of_the_drafter_begins_cold(start):
    teach(start("1", drafter_revision=A))
    assert not is_warm(start("2", drafter_revision=B))


@pytest.mark.parametrize("revision", [None, "v1.0"])
def test_state_from_before_commits_begins_warm_once(start, tmp_path, revision):
    path = shutil.copy(SAMPLE, tmp_path / "state.json")
    if revision:
        path.write_text(path.read_text().replace('"a"', f'"a", "revision": "{revision}"'))
    fleet = start("1", revision=A, drafter_revision=A)
    assert is_warm(fleet)
    teach(fleet)
    assert json.loads(path.read_text())["identity"]["revision"] == A
    assert not is_warm(start("2", revision=B, drafter_revision=A))


def test_only_an_applications_own_oldest_files_are_removed(start, tmp_path):
    teach(start("1"))
    names = [f"state.json.chat-{n:012x}" for n in range(10)]
    kept = [f"state.json.chat-two-{0:012x}", "state.json.aside-1", "state.json.chat-notes"]
    for age, name in enumerate([*names, *kept]):
        (tmp_path / name).write_text("damaged")
        os.utime(tmp_path / name, (1e9 - age,) * 2)
    assert is_warm(start("2"))
    assert files(tmp_path).keys() == {"state.json", "state.json.owner", *names[:8], *kept}
