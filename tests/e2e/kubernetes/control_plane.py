"""A real etcd, API server and disruption controller on loopback. There is no kubelet or KubeRay."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess

import psutil
import pytest
import yaml

from serve.bench.ports import free_port
from tests.kuberay import CRD, require_crd
from tests.servers import eventually

START_SECONDS = 180


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(
            f"PATH has no {' or '.join(missing)}; `make test-kubernetes` has micromamba install "
            "conda-forge's kubernetes-server, kubernetes-client, etcd and redis-server"
        )


class ControlPlane:
    def __init__(self, folder, stack):
        self._folder, self._stack, self._processes = folder, stack, []
        self.env = {"PATH": os.environ["PATH"], "HOME": str(folder)}
        self.env["KUBECONFIG"] = str(folder / "kubeconfig")

    def start(self):
        folder, token, port = self._folder, secrets.token_hex(16), free_port()
        client, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._spawn(
            "etcd",
            data_dir=folder / "etcd",
            listen_client_urls=client,
            advertise_client_urls=client,
            listen_peer_urls=peer,
            initial_advertise_peer_urls=peer,
            initial_cluster=f"default={peer}",
        )
        key, certificate = folder / "key.pem", folder / "certificate.pem"
        openssl = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=tests -addext"
        files = ["subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
        subprocess.run([*openssl.split(), *files], check=True, capture_output=True)
        (folder / "tokens.csv").write_text(f"{token},tester,1,system:masters\n")
        self._spawn(
            "kube-apiserver",
            etcd_servers=client,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",  # it would refuse a loopback address
            secure_port=port,
            tls_cert_file=certificate,
            tls_private_key_file=key,
            token_auth_file=folder / "tokens.csv",
            anonymous_auth="false",
            service_account_issuer="https://127.0.0.1",
            service_account_key_file=key,
            service_account_signing_key_file=key,
            service_cluster_ip_range="10.96.0.0/24",
        )
        server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(certificate)}
        config = {
            "clusters": [{"name": "it", "cluster": server}],
            "users": [{"name": "it", "user": {"token": token}}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "current-context": "it",
        }
        (folder / "kubeconfig").write_text(yaml.safe_dump(config))
        self._wait_for("get", "--raw", "/readyz")
        self._spawn(
            "kube-controller-manager",
            kubeconfig=self.env["KUBECONFIG"],
            controllers="disruption,serviceaccount",
            leader_elect="false",
            secure_port=0,
        )
        self.kubectl("create", "-f", "-", input=CRD.read_text())
        self._wait_for("get", "rayservices")

    def kubectl(self, *words, input=None, check=True):
        """`input` is text, or objects."""
        if isinstance(input, list):
            input = "\n".join(map(json.dumps, input))
        done = subprocess.run(
            ["kubectl", *words], input=input, env=self.env, capture_output=True, text=True
        )
        assert not check or done.returncode == 0, done.stderr
        return done

    def get(self, *words):
        return json.loads(self.kubectl("get", *words, "-o", "json").stdout)

    def add_namespace(self, name):
        self.kubectl("create", "namespace", name)
        self._wait_for("get", "-n", name, "serviceaccount", "default")

    def addresses(self):
        """Those that its sockets listen on or are connected to."""
        found = (psutil.Process(p.pid).net_connections() for p in self._processes)
        return {end.ip for some in found for c in some for end in (c.laddr, c.raddr) if end}

    def _spawn(self, program, **flags):
        command = [program, *(f"--{k.replace('_', '-')}={v}" for k, v in flags.items())]
        log = self._stack.enter_context((self._folder / f"{program}.log").open("w"))
        process = subprocess.Popen(command, env=self.env, stdout=log, stderr=log)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        self._processes.append(process)

    def _wait_for(self, *words):
        def answers():
            for process in self._processes:
                log = self._folder / f"{process.args[0]}.log"
                assert process.poll() is None, log.read_text()[-2000:]
            return self.kubectl(*words, check=False).returncode == 0

        eventually(answers, START_SECONDS, every=0.5)


@contextlib.contextmanager
def control_plane(folder):
    require_crd()
    require("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "openssl")
    with contextlib.ExitStack() as stack:
        plane = ControlPlane(folder, stack)
        plane.start()
        yield plane
