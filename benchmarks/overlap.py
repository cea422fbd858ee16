"""What drafting ahead gains: `python -m benchmarks.overlap [PROMPTS] [PAIRS]`.

`cpu-separate` takes turns with itself under `overlap: false`, a request at a time. Their caches are
small, so that both fit in 20 GiB.
"""

import sys
import tempfile
from pathlib import Path

import yaml

from serve.bench import arms, summary
from serve.bench.comparison import Comparison
from serve.bench.load import Load
from serve.bench.prompts import read_workloads
from serve.config.file import read_config_file

RECIPE = Path(__file__).parent.parent / "configs" / "cpu-separate.yaml"


def arm(folder: str, overlap: bool) -> arms.Contender:
    document = yaml.safe_load(RECIPE.read_text())
    args = document["applications"][0]["args"]
    args["target"]["engine_args"] |= {"max_model_len": 1024, "kv_cache_memory_bytes": 512 << 20}
    own = {"max_model_len": 1024, "kv_cache_memory_bytes": 128 << 20}
    args["drafter"] |= {"overlap": overlap, "engine_args": own}
    name = "overlap on" if overlap else "overlap off"
    (path := Path(folder, f"{name}.yaml")).write_text(yaml.safe_dump(document))
    return arms.paceline(path, read_config_file(path).apps[0], name)


def main(prompts: str = "", pairs: str = "12") -> None:
    workloads = read_workloads([Path(prompts)] if prompts else [])
    run = Comparison(Load(workloads, [1], requests=1, repeats=int(pairs)), lambda _: None, print)
    with tempfile.TemporaryDirectory() as folder:
        results = run.of_arms([arm(folder, True), arm(folder, False)], together=True, hardware={})
    for row in summary.rows(results)[0]:
        speed, first = row.output_tokens_per_second, row.ttft_ms
        print(f"{row.arm}: {speed:.2f} tok/s, {first:.0f} + {row.time_per_token_ms:.0f} ms a token")
    for heading, lines in summary.comparisons(results).items():
        print(f"{heading}: {'; '.join(lines)}")
    print("\n".join(summary.caveats(results)))


if __name__ == "__main__":
    main(*sys.argv[1:])
