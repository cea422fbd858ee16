from benchmarks import sweeps
from serve.cli.init import init, list_recipes
from serve.config.file import read_config_file
from tests.servers import paceline


def test_there_is_a_recipe_for_each_published_pair_with_its_k():
    published = {}
    for sweep in sweeps.load():
        target, method, _ = sweep.name.split()
        by_rate = max(sweep.lengths, key=lambda k, s=sweep: s.rate(k, sweeps.Phase(1, 32)))
        k = by_rate if method in ("dflash", "dspark") else sweep.lengths[-1]
        published.setdefault((target, "mtp" if "mtp" in method else method), set()).add(k)
    configs = [read_config_file(path).apps[0].config for path in list_recipes().values()]
    on_gpus = {
        (c.target.model, c.drafter.method): c
        for c in configs
        if not c.accelerator.is_cpu and not c.drafter_spec()
    }
    assert len(on_gpus) == 21
    assert on_gpus.keys() == published.keys()
    for pair, config in on_gpus.items():
        assert config.target.accelerator == "MI355X"
        assert config.drafter.max_k == max(published[pair]), pair


def test_a_recipe_moves_to_mi300x_in_one_line(tmp_path):
    init(tmp_path / "c.yaml", "Qwen3-8B-DFlash", None, "mi300x", force=False)
    original = list_recipes()["qwen3-8b-dflash"].read_text().splitlines()
    changed = set((tmp_path / "c.yaml").read_text().splitlines()) - set(original)
    assert [line.strip() for line in changed] == ["accelerator: MI300X"]


def test_init_overwrites_nothing_and_suggests_recipes(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    for words, told in ((["init"], "--force"), (["init", "--recipe", "qwen3-8b-dflsh"], "dflash'")):
        done = paceline(*words, cwd=tmp_path)
        assert done.returncode == 1
        assert told in done.stderr
        assert "Traceback" not in done.stderr
    assert (tmp_path / "config.yaml").read_text() == "mine"
