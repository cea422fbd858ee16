"""What a drafter costs at K=0: `python -m benchmarks.idle_drafter`.

SmolLM2-135M is its own drafter. The peer is Paceline without one, so kernels and Ray are alike.
"""

import tempfile
from pathlib import Path

import yaml

from serve.bench import arms, summary
from serve.bench.comparison import Comparison
from serve.bench.load import Load
from serve.bench.prompts import read_workloads
from serve.config.file import read_config_file

DEFAULT = Path(__file__).parent.parent / "config.yaml"
LOAD = Load(read_workloads([]), [1, 32], max_tokens=32, requests=2, repeats=10)


def main() -> None:
    document = yaml.safe_load(DEFAULT.read_text())
    args = document["applications"][0]["args"]
    args["target"]["model"] = args["drafter"]["model"]
    args["autotune"] = {"lengths": [0]}
    with tempfile.TemporaryDirectory() as folder:

        def arm(name: str) -> arms.Contender:
            (path := Path(folder, f"{name}.yaml")).write_text(yaml.safe_dump(document))
            return arms.paceline(path, read_config_file(path).apps[0], name)

        ours = arm("idle")
        del args["drafter"], args["autotune"]
        run = Comparison(LOAD, lambda _: None, print)
        results = run.of_arms([ours, arm("no drafter")], together=True, hardware={})
    for heading, lines in summary.comparisons(results).items():
        print(f"{heading}: {'; '.join(lines)}")


if __name__ == "__main__":
    main()
