"""What runs a Serve config on Kubernetes."""

from cluster.kuberay.objects import manifests
from cluster.kuberay.service import MANAGED_LABEL, SERVE_PORT, Group, Service

__all__ = ["MANAGED_LABEL", "SERVE_PORT", "Group", "Service", "manifests"]
