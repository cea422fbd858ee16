"""Every YAML that Paceline reads is bounded, and a config may lie inside a RayService."""

import json
import textwrap

import pytest
import yaml

from drafting.errors import PacelineError
from serve.cli.plan import plan
from serve.cli.render import Choices, render
from serve.config.file import read_config_file
from serve.config.from_vllm import convert
from serve.http.keys_file import parse_tenants
from tests.servers import ROOT

MANIFEST = (ROOT / "infra/rayservice.yaml").read_text()
SERVICE = next(yaml.safe_load_all(MANIFEST))
CHOICES = ("image", None, None, 8, 0, None, False)


def levels(line: str, first: str = "{x: 1}", count: int = 11) -> str:
    rest = (f"a{n + 1}: &a{n + 1} {line.replace('*', f'*a{n}')}\n" for n in range(count))
    return f"a0: &a0 {first}\n" + "".join(rest)


def in_service(config: str) -> str:
    return "kind: RayService\nspec:\n  serveConfigV2: |\n" + textwrap.indent(config, "    ")


def saved(tmp_path, text, name="c.yaml"):
    (tmp_path / name).write_text(text)
    return tmp_path / name


ENORMOUS = {
    "repeated merges": (levels("{" + "<<: *, " * 9 + "}"), "expands to more than"),
    "a list of merges": (levels("{<<: [" + "*, " * 9 + "]}"), "expands to more than"),
    "aliases": (levels("[" + "*, " * 9 + "]"), "expands to more than"),
    "repeated keys": (levels("{" + "k: *, " * 9 + "}"), "expands to more than"),
    "aliases as keys": (levels("{" + "* : 1, " * 9 + "}"), "expands to more than"),
    "long text": (levels("[" + "*, " * 9 + "]", "x" * 50_000, 4), "expands to more than"),
    "depth": (levels("[*]", count=150), "nested more than"),
    "a list in itself": ("a: &a [*a]\n", "contains itself"),
    "a merge of itself": ("a: &a {<<: *a}\n", "contains itself"),
}
READERS = {
    "config": lambda path: read_config_file(path, load_ray=False),
    "serveConfigV2": lambda path: read_config_file(
        saved(path.parent, in_service(path.read_text())), load_ray=False
    ),
    "keys": lambda path: parse_tenants(path.read_text(), path),
    "--config": lambda path: convert(f"vllm serve m --config {path}", None),
    "--from-vllm": lambda path: convert(str(path), None),
    "llm_configs": lambda path: convert(f"llm_configs: [{path}]", None),
    "--previous": lambda path: render(ROOT / "config.yaml", Choices(*CHOICES, previous=path)),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("kind", ENORMOUS)
def test_yaml_that_would_be_enormous_is_refused_at_its_line(tmp_path, kind, reader):
    text, told = ENORMOUS[kind]
    with pytest.raises(PacelineError, match=rf"line \d+.*{told}"):
        READERS[reader](saved(tmp_path, text))


@pytest.mark.parametrize("value", ["1" + ":1" * 5000, "!!bool 7", "!!timestamp x", "2027-13-01"])
def test_values_that_yaml_cannot_build_are_refused(tmp_path, value):
    with pytest.raises(PacelineError, match="not usable YAML"):
        read_config_file(saved(tmp_path, f"a: {value}"), load_ray=False)


def test_merges_work_and_a_merged_fault_is_at_the_line_that_has_it(tmp_path):
    text = """\
        applications:
          - name: a
            import_path: serve.app:build
            args:
              target: &target
                model: m
                accelerator: cpu
                replicas: none
          - name: b
            route_prefix: /b
            import_path: serve.app:build
            args:
              target: {model: n, <<: *target}
    """
    file = read_config_file(saved(tmp_path, text), load_ray=False)
    assert [app.config.target.model for app in file.apps] == ["m", "n"]
    assert [(fault.key, fault.line) for fault in file.faults] == [("target.replicas", 8)] * 2


FORMS = {
    "as rendered": MANIFEST,
    "after other objects": "---\nkind: Namespace\n---\n# nothing\n---\n" + MANIFEST,
    "kubectl's list": "kind: List\nitems:\n- "
    + textwrap.indent(MANIFEST.partition("\n---")[0], "  ").lstrip(),
    "from Windows": "\ufeff" + MANIFEST.replace("\n", "\r\n"),
    "kubectl's JSON": json.dumps(SERVICE, indent=4),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_ray_service_reads_as_its_config_with_the_files_own_lines(tmp_path, form):
    file = read_config_file(saved(tmp_path, FORMS[form]))
    assert file.faults == []
    assert file.document == yaml.safe_load(SERVICE["spec"]["serveConfigV2"])
    assert file.asks_for_haproxy({})

    wrong = FORMS[form].replace("placement: separate", "placement: apart")
    (fault, *_) = read_config_file(saved(tmp_path, wrong), load_ray=False).faults
    assert fault.key == "drafter.placement"
    assert "placement: apart" in wrong.splitlines()[fault.line - 1]


def test_plan_seats_a_ray_service_as_it_does_its_config(capsys):
    plan(ROOT / "infra/rayservice.yaml", None, 8, None, as_json=True)
    of_service = capsys.readouterr().out
    plan(ROOT / "configs/llama-3.3-70b-separate.yaml", None, 8, None, as_json=True)
    assert json.loads(of_service) == json.loads(capsys.readouterr().out)


def test_commands_that_would_deploy_a_ray_service_refuse_it(monkeypatch):
    from serve.cli import bench, rollout, run

    path = ROOT / "infra/rayservice.yaml"
    for module in (bench, rollout, run):  # the rest of the check asks the hub and vLLM
        monkeypatch.setattr(module, "check_file", lambda path, *_, **__: read_config_file(path))
    for command in (
        lambda: run.run(path, None, False),
        lambda: rollout.rollout(path, "127.0.0.1:1", True, False, True),
        lambda: render(path, Choices(*CHOICES)),
        lambda: bench._compare([path], bench.Peers(None, (), False), None),
    ):
        with pytest.raises(PacelineError, match="is a RayService, which KubeRay"):
            command()


@pytest.mark.parametrize(
    ("text", "told"),
    [
        (in_service("a: 1\n b: 2\n"), "line 5: mapping values"),
        ("kind: RayService\nspec:\n  serveConfigV2:\n    applications: []", r"line 4.*V2: \|"),
        ("kind: RayService\nspec: {}", r"serveConfigV2: \|"),
        (f"{in_service('a: 1')}\n---\n{in_service('a: 1')}", "lines 1 and 6; give one"),
        ("kind: Deployment\n---\nkind: Service", r"no RayService.*\(Deployment, Service\)"),
        ("applications: []\n---\napplications: []", "line 3: a second YAML document"),
        ("applications: [{import_path: 'ray.serve.llm:build_openai_app'}]", "--from-vllm .*c.yaml"),
        (in_service("applications: [{args: {llm_configs: []}}]"), "--from-vllm .*c.yaml"),
        ("model_loading_config: {model_id: m}", "--from-vllm .*c.yaml"),
        ("#!/bin/sh\nvllm serve m", "--from-vllm .*c.yaml"),
    ],
)
def test_a_file_that_holds_no_config_of_ours_gets_one_message(tmp_path, text, told):
    with pytest.raises(PacelineError, match=told):
        read_config_file(saved(tmp_path, text), load_ray=False)
