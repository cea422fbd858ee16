"""Paceline as users install it: away from the checkout, on top of the locked environment."""

import contextlib
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest
import yaml

from serve.bench.ports import free_port
from tests.servers import BIN, ROOT, Server, eventually
from tests.tiny import args_for


def run(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Copy the working tree"]):
        run(*git, *words)
    return f"git+file://{folder}"


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


def install(source, home):
    """The `paceline` command of a new environment."""
    scripts = home.parent / "env" / "bin"
    venv.create(scripts.parent, symlinks=True)
    # The locked packages, without the .pth file that points at the checkout.
    site = next(scripts.parent.glob("lib/*/site-packages"))
    (site / "locked.pth").write_text(sysconfig.get_path("purelib"))
    words = ["pip", "install", "--no-config", "--no-deps", "--no-build-isolation", "--offline"]
    run(BIN / "uv", *words, "--python", scripts / "python", source(home.parent / "source"))
    assert str(site) in run(scripts / "python", "-c", "import serve; print(serve)", cwd=home)
    return scripts / "paceline"


@contextlib.contextmanager
def serving_the_starting_config(paceline, home, args):
    run(paceline, "init", cwd=home)
    document = yaml.safe_load((home / "config.yaml").read_text())
    document["applications"][0]["args"] |= args
    (home / "config.yaml").write_text(yaml.safe_dump(document))
    port = free_port()
    server = Server([paceline, "run", "--port", str(port)], home, port)
    try:
        server.wait_until_ready()
        yield server
    finally:
        server.kill()


def test_the_wheel_serves_with_a_separate_drafter(models, home, plain_text):
    paceline = install(wheel, home)
    with serving_the_starting_config(paceline, home, args_for(models, "separate")) as server:
        eventually(lambda: [d["targets"] for d in server.status()["drafters"]] == [1])
        server.pin(3)

        def drafts_flow():
            assert server.complete("Hi", 300).choices[0].text == plain_text("Hi", 300)
            status = server.status()
            asked = any(drafter["rounds"] for drafter in status["drafters"])
            return asked and status["accepted_tokens"] > before

        before = server.status()["accepted_tokens"]
        eventually(drafts_flow)
        status = server.status()
        assert status["placement"] == "separate"
        assert status["accepted_tokens"] < status["drafted_tokens"]


@pytest.mark.extended
@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_paceline_serves_its_starting_config(source, models, home):
    paceline = install(source, home)
    run(paceline, "init", "recipe.yaml", "--recipe", "qwen3-8b-eagle3", cwd=home)
    assert "eagle3" in (home / "recipe.yaml").read_text()
    args = args_for(models, "draft_model", dtype="bfloat16")
    with serving_the_starting_config(paceline, home, args) as server:
        # In bfloat16 the draft model runs in int8 where it can, and must still be accepted.
        run(paceline, "verify", server.url, "--min-acceptance", 0.4, cwd=home)
        assert "runs without graphs" not in server.ray_logs()
        run(paceline, "bench", server.url, "--concurrency", 2, "--report", "r", cwd=home)
        assert "Throughput against latency" in (home / "r").read_text()
