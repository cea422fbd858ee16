import contextlib
import os
import select
import subprocess
import sys

import psutil
import pytest
from ray.serve.schema import ServeDeploySchema

from drafting.environment import OWNER
from serve.cli.run import _print_welcome
from serve.config.file import read_config_file
from tests.servers import HANG_SECONDS, ROOT

REPLICA = """
import contextlib, logging.config, sys, ray
from ray.serve._private.logging_utils import configure_component_logger
from ray.serve.schema import LoggingConfig
from serve.deployments.startup import starting

ray.util.get_node_ip_address = lambda: "127.0.0.1"
for name, start in (("plain", contextlib.nullcontext), ("started", starting)):
    for disable in (False, True):
        logging.getLogger("ray.serve").disabled = False
        config = LoggingConfig(logs_dir=sys.argv[1])
        configure_component_logger(
            component_name=name, component_id=str(disable), logging_config=config,
            max_bytes=0, backup_count=0,
        )
        with start():
            logging.config.dictConfig({"version": 1, "disable_existing_loggers": False})
        logging.config.dictConfig({"version": 1, "disable_existing_loggers": disable})
        logging.getLogger("ray.serve").info("still here")
"""


def test_serves_log_outlives_a_librarys_logging_set_up_only_in_a_started_replica(tmp_path):
    subprocess.run([sys.executable, "-c", REPLICA, tmp_path], check=True)
    kept = {path.stem: "still here" in path.read_text() for path in tmp_path.iterdir()}
    assert kept == {f"{n}_{d}": n == "started" for n in ("plain", "started") for d in (False, True)}


LAUNCHER = """
import subprocess, sys
from cluster.live.local import leaving_no_process

ORPHAN = '''
import os, signal, setproctitle
if os.fork() == 0:
    os.setsid()
    setproctitle.setproctitle("an agent")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    print(os.getpid(), flush=True)
    signal.pause()
'''
with leaving_no_process():
    subprocess.run([sys.executable, "-c", ORPHAN])
    sys.stdin.read()
"""


@pytest.mark.parametrize("end", [subprocess.Popen.kill, lambda launcher: launcher.stdin.close()])
def test_a_stubborn_orphan_ends_with_its_launcher_and_another_launchers_does_not(end):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen(["cat"], env=os.environ | {OWNER: "another"}, **pipes) as stranger,
        subprocess.Popen([sys.executable, "-c", LAUNCHER], **pipes) as launcher,
    ):
        orphan = psutil.Process(int(launcher.stdout.readline()))
        try:
            end(launcher)
            # The output ends once the orphan and the reaper, which share it, have both gone.
            assert select.select([launcher.stdout], [], [], HANG_SECONDS)[0]
            assert launcher.stdout.read() == b""
            assert stranger.poll() is None
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                orphan.kill()


@pytest.mark.parametrize("key", ["", "sesame"])
def test_the_curl_to_try_names_a_key_only_where_one_is_needed(key, monkeypatch, capsys):
    monkeypatch.setenv("PACELINE_API_KEY", key)
    file = read_config_file(ROOT / "config.yaml")
    _print_welcome(file, ServeDeploySchema.model_validate(file.document))
    told = capsys.readouterr().out
    assert ('-H "Authorization: Bearer $PACELINE_API_KEY" \\\n' in told) == bool(key)
    assert "sesame" not in told
