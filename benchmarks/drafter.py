"""Paceline with a drafter against Paceline without one: `python -m benchmarks.drafter CASE`.

Both have the same kernels and the same Ray, so the ratio is the drafter's doing alone.

- `idle`: SmolLM2-135M as its own drafter, held at K=0.
- `tuned`: the default config, on one stream.
"""

import sys
import tempfile
from pathlib import Path

import yaml

from serve.bench import arms, summary
from serve.bench.comparison import Comparison
from serve.bench.load import Load
from serve.bench.prompts import read_workloads
from serve.config_file import read_config_file

DEFAULT = Path(__file__).parent.parent / "config.yaml"
LOADS = {
    "idle": Load(read_workloads([]), [1, 32], max_tokens=32, requests=2, repeats=10),
    "tuned": Load(read_workloads([]), [1], max_tokens=64, requests=1, repeats=6),
}


def main(case: str) -> None:
    document = yaml.safe_load(DEFAULT.read_text())
    args = document["applications"][0]["args"]
    if case == "idle":
        args["target"]["model"] = args["drafter"]["model"]
        args["autotune"] = {"lengths": [0]}
    with tempfile.TemporaryDirectory() as folder:

        def arm(name: str) -> arms.Contender:
            (path := Path(folder, f"{name}.yaml")).write_text(yaml.safe_dump(document))
            return arms.paceline(path, read_config_file(path).apps[0], name)

        ours = arm(case)
        del args["drafter"], args["autotune"]
        run = Comparison(LOADS[case], lambda _: None, print)
        results = run.of_arms([ours, arm("no drafter")], together=True, hardware={})
    for heading, lines in summary.comparisons(results).items():
        print(f"{heading}: {'; '.join(lines)}")


if __name__ == "__main__":
    if sys.argv[1:] not in ([case] for case in LOADS):
        sys.exit(__doc__)
    main(sys.argv[1])
