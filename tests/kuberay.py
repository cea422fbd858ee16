"""KubeRay's definition of a RayService, which is not Paceline's to distribute."""

import os
from pathlib import Path

import pytest

from tests.servers import ROOT

_BESIDE = ROOT.parent / "shared/data/kuberay/ray.io_rayservices.yaml"
CRD = Path(os.environ.get("KUBERAY_CRD", _BESIDE))


def require_crd():
    if not CRD.exists():
        pytest.skip("set KUBERAY_CRD to the path of KubeRay 1.7's ray.io_rayservices.yaml")
