"""Time a first start against plain vLLM's: `python -m benchmarks.start [PAIRS]`.

The weights are on disk, and every start has empty caches. Plain vLLM is eager, in float32, and has
no drafter.
"""

import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from serve.bench import arms
from serve.bench.intervals import estimate
from serve.bench.schedule import in_order
from serve.bench.server import serving
from serve.config.file import read_config_file

CONFIG = Path(__file__).parent.parent / "config.yaml"
CACHES = ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR")


def seconds_to_start(arm: arms.Contender) -> float:
    with tempfile.TemporaryDirectory() as empty:
        launch, began = arm.launch(), time.monotonic()
        with serving(replace(launch, env={**launch.env, **dict.fromkeys(CACHES, empty)})) as server:
            seconds = time.monotonic() - began
            print(f"{arm.name}: {seconds:.0f} s, {server.memory_bytes() / 2**30:.1f} GiB")
    return seconds


def main() -> None:
    (app,) = read_config_file(CONFIG).apps
    ours = arms.paceline(CONFIG, app)
    plain = arms.plain(app, 0, {"dtype": "float32", "enforce_eager": True})
    ratios = []
    for repeat in range(int(sys.argv[1]) if len(sys.argv) > 1 else 3):
        took = {arm.name: seconds_to_start(arm) for arm in in_order([ours, plain], repeat, 0)}
        ratios.append(("start", took[ours.name] / took[plain.name]))
    print(f"Paceline takes {estimate(ratios).text()} as long")


if __name__ == "__main__":
    main()
