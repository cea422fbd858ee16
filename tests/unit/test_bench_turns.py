"""The decisions of a comparison, and its handling of processes."""

import json
import math
import subprocess
import sys
from collections import Counter

import numpy as np
import psutil
import pytest

from drafting.engine.cpu import environment as cpu
from drafting.engine.cpu.memory import cgroup_memory
from drafting.errors import PacelineError
from serve.bench import arms
from serve.bench.intervals import critical_t, estimate
from serve.bench.machine import cpu_name
from serve.bench.peer_args import read_peer_args
from serve.bench.ports import free_port
from serve.bench.schedule import another_fits, in_order
from serve.bench.server import Launch, NoRoomError, serving
from serve.config.file import read_config_file
from tests.servers import HANG_SECONDS, eventually, write_config

GIB = 1 << 30


@pytest.mark.parametrize(("degrees", "t"), [(1, 12.706), (2, 4.303), (8, 2.306), (1000, 1.962)])
def test_critical_values_match_the_tables(degrees, t):
    assert critical_t(degrees) == pytest.approx(t, abs=1e-3)


def test_an_interval_is_students_t_on_logarithms():
    found = estimate(("chat", math.exp(x)) for x in (0.0, 0.1, 0.2))
    margin = 4.3027 * 0.1 / math.sqrt(3)
    assert found.interval == pytest.approx((math.exp(0.1 - margin), math.exp(0.1 + margin)), 1e-4)
    assert found.text() == "1.11x (0.86 to 1.42, 3 pairs)"
    assert estimate([("chat", 1.07)]).text() == "1.07x (one pair, so no interval)"


def test_intervals_hold_the_truth_95_times_in_100_though_workloads_differ():
    rng, truths = np.random.default_rng(0), {"chat": 1.0, "code": 4.0, "maths": 2.0}
    turns = [*truths] * 2 + ["code"]
    runs = [estimate((w, truths[w] * rng.lognormal(0, 0.1)) for w in turns) for _ in range(2000)]
    held = sum(run.interval[0] < 2 < run.interval[1] for run in runs)
    assert held / len(runs) == pytest.approx(0.95, abs=0.015)


@pytest.mark.parametrize("names", ["a", "ab", "abc", "abcde"])
def test_in_each_phase_every_arm_takes_every_position(names):
    for place in range(4):
        orders = [in_order(names, repeat, place) for repeat in range(len(names))]
        seats = Counter(seat for order in orders for seat in enumerate(order))
        assert seats == {(n, name): 1 for n in range(len(names)) for name in names}


@pytest.mark.parametrize(
    ("taken", "available", "fits"),
    [([9], 13, True), ([9, 8], 5, False), ([12], 11, False), ([11], 11.5, False)],
)
def test_a_peer_joins_if_the_largest_arm_would_fit_again(taken, available, fits):
    assert another_fits([n * GIB for n in taken], available * GIB, 23 * GIB) == fits


@pytest.mark.parametrize(
    ("membership", "folder", "names", "prefix"),
    [
        ("0::/pod/box\n", "pod", ("max", "current"), ""),
        ("4:memory:/pod/box\n0::/\n", "memory/pod", ("limit_in_bytes", "usage_in_bytes"), "total_"),
    ],
)
def test_a_parent_cgroups_limit_counts(tmp_path, membership, folder, names, prefix):
    stat = f"anon 400\n{prefix}active_file 50\n{prefix}inactive_file 150\n"
    for group, limit in ((tmp_path / folder, "1000\n"), (tmp_path / folder / "box", "max\n")):
        group.mkdir(parents=True)
        for name, text in zip((*names, "stat"), (limit, "600\n", stat), strict=True):
            (group / f"memory.{name}").write_text(text)
    assert cgroup_memory(tmp_path, membership) == [(600, 1000)]


def test_the_cpu_is_named_with_its_instruction_sets():
    flags = {"sse2", "avx512_bf16", "avx2", "avx512f"}
    assert cpu_name("AMD EPYC", flags) == "AMD EPYC (AVX2, AVX-512, AVX-512 BF16)"


def test_peer_args_as_people_type_them():
    words = ["dtype=bfloat16", "--enforce-eager=False", "max_num_seqs = 8", 'a={"b": "c=d"}']
    wanted = {"dtype": "bfloat16", "enforce_eager": False, "max_num_seqs": 8, "a": {"b": "c=d"}}
    assert read_peer_args(words) == wanted


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["dtype="], "NAME=VALUE"),
        (["=1"], "NAME=VALUE"),
        (["speculative-config.method=ngram"], "cannot set speculative_config"),
        (["dtype=half", "dtype=float"], "twice"),
        (["compilation_config={mode: 3}"], "not JSON"),
    ],
)
def test_bad_peer_args(words, told):
    with pytest.raises(PacelineError, match=f"--peer-arg.*{told}"):
        read_peer_args(words)


def config_file(folder, dtype, **drafter):
    engine_args = {"dtype": dtype, "enforce_eager": True}
    args = {
        "target": {"model": "org/big", "accelerator": "cpu", "engine_args": engine_args},
        "drafter": {"method": "draft_model", "model": "org/small", **drafter},
        "autotune": {"lengths": [0, 2]},
    }
    return read_config_file(write_config(folder, args))


@pytest.mark.parametrize(
    ("dtype", "flags", "told"),
    [
        ("bfloat16", {"avx512_bf16"}, "int8"),
        ("bfloat16", {"avx2"}, "not int8"),
        ("float32", {"avx512_bf16"}, "not int8"),
    ],
)
def test_each_arm_states_what_it_has(tmp_path, monkeypatch, dtype, flags, told):
    monkeypatch.setattr(cpu, "instructions", lambda: flags)
    (app,) = config_file(tmp_path, dtype).apps
    ours, fixed = arms.paceline(tmp_path, app).has, arms.plain(app, 3, {}).has
    assert ours[:4] == [dtype, "eager", f"drafter draft_model small ({told})", "K tuned among 0/2"]
    assert fixed[:4] == [dtype, "eager", "drafter draft_model small (not int8)", "K fixed at 3"]
    assert "recorded drafter passes" in ours
    assert any("16-bit weights" in text for text in ours) == (told != "int8")
    assert not any("16-bit" in text or "recorded" in text for text in fixed)


def test_an_ngram_peer_has_neither_the_configs_drafter_nor_its_lookups(tmp_path):
    (app,) = config_file(tmp_path, "float32").apps
    peer = arms.plain(app, 11, {}, ngram=True)
    assert peer.name == "vLLM n-gram K=11"
    speculation = json.loads(peer.launch().command[-1])["speculative_config"]
    assert (speculation["method"], speculation["num_speculative_tokens"]) == ("ngram", 11)
    assert "model" not in speculation
    assert "lookups, history salted" in set(arms.paceline(tmp_path, app).has) - set(peer.has)


def test_peer_args_reach_plain_vllm(tmp_path):
    (app,) = config_file(tmp_path, "float32").apps
    peer = arms.plain(app, 0, {"dtype": "bfloat16", "enforce_eager": False, "block_size": 32})
    assert peer.has[:3] == ["bfloat16", "compiled", "no drafter"]
    assert "block_size=32" in peer.has
    assert '"dtype": "bfloat16"' in peer.launch().command[-1]
    assert "TORCH_COMPILE_DISABLE" not in peer.launch().env


def test_the_variants_of_a_separate_drafter(tmp_path):
    file = config_file(tmp_path, "float32", placement="separate")
    with arms.variants(file, file.apps[0]) as (serial, colocated, never):
        assert "separate, overlap off" in serial.has
        assert "separate" not in " ".join(colocated.has)
        assert "K fixed at 0" in never.has


def test_ctrl_c_ends_a_paused_server_and_the_children_that_left_its_session(tmp_path):
    (tmp_path / "health").touch()
    port = free_port()
    script = f'setsid sleep 600 & exec "$0" -m http.server -b 127.0.0.1 -d "$1" {port}'
    launch = Launch(["sh", "-c", script, sys.executable, tmp_path], {}, f"http://127.0.0.1:{port}")
    processes = []

    def interrupted():
        with serving(launch) as server:
            processes.extend(server.processes())
            server.pause()
            eventually(lambda: [p.status() for p in processes] == [psutil.STATUS_STOPPED] * 2)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert not [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize(("script", "no_room"), [("kill -9 $$", True), ("exit 1", False)])
def test_a_start_that_fails_tells_whether_memory_ran_out(script, no_room):
    launch = Launch(["sh", "-c", f"echo oh; {script}"], {}, f"http://127.0.0.1:{free_port()}")
    with pytest.raises(PacelineError, match="last words:\noh") as caught, serving(launch):
        pass
    assert isinstance(caught.value, NoRoomError) == no_room


SIGNALLED = """
import asyncio, os, signal, sys
from serve.bench.interrupts import interrupts

def signal_twice():
    for number in (signal.SIGTERM, signal.SIGHUP):
        os.kill(os.getpid(), number)

def signalling(owner, name):
    real = getattr(owner, name)
    setattr(owner, name, lambda *args: (signal_twice(), real(*args))[1])

if sys.argv[1] == "sleep":
    async def work():
        signal_twice()
        await asyncio.Event().wait()
else:
    signalling(asyncio.SelectorEventLoop, sys.argv[1])
    work = lambda: asyncio.sleep(0)

interrupts.listen()
try:
    interrupts.run(work())
except KeyboardInterrupt:
    print(interrupts.run(asyncio.sleep(0, "tidied")))
"""


@pytest.mark.parametrize("moment", ["_make_self_pipe", "sleep", "close"])
def test_signals_end_a_benchmark_in_good_order_at_any_moment_of_a_loop(moment):
    command = [sys.executable, "-c", SIGNALLED, moment]
    done = subprocess.run(command, capture_output=True, text=True, timeout=HANG_SECONDS)
    assert (done.stdout, done.stderr) == ("tidied\n", "")
