import functools
from unittest.mock import patch

import pytest
import ray
from ray.serve.schema import ServeDeploySchema

from cluster import ray_internals
from cluster.live.controller import start_serve
from serve.config.validation import read_args
from serve.deployments.cpu_slots import claim_cpu_share
from tests.clusters import ray_cluster, replicas
from tests.servers import eventually


@pytest.mark.extended
def test_applications_on_one_machine_divide_its_cores():
    counts = {"chat": 2, "code": 1}
    apps = [
        {
            "name": name,
            "route_prefix": f"/{name}",
            "import_path": "tests.e2e.sitters:build",
            "args": {"target": {"model": "m", "accelerator": "cpu", "replicas": count}},
        }
        for name, count in counts.items()
    ]

    def share(_replica, args):
        with patch("serve.config.file.IMPORT_PATH", "tests.e2e.sitters:build"):
            return tuple(claim_cpu_share(read_args(args)[0]))

    with ray_cluster() as nodes:
        nodes.add()
        start_serve(schema := ServeDeploySchema(applications=apps, proxy_location="Disabled"), [])
        ray_internals.deploy(schema)
        eventually(lambda: {name: len(replicas(name)) for name in counts} == counts, 180)
        asked = [
            ray_internals.call_in_actor(
                ray.get_actor(replica["actor_name"]), functools.partial(share, args=app["args"])
            )
            for app in apps
            for replica in replicas(app["name"])
        ]
        assert sorted(ray.get(asked)) == [(0, 3), (1, 3), (2, 3)]
