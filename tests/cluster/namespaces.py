"""A namespace in the test cluster, with an administrator and a user with the manual's Role."""

import json
import re
import socket
import threading
import time
import uuid
from contextlib import suppress

from git_speculate.sandboxes.kubernetes.pod_runtime.rpc import HUB_PORT
from support import OUTER_ENVIRONMENT, ROOT, run_command, wait_until

API_HOST = "10.99.0.1"
IMAGE = "localhost/work:latest"
PYTHON_IMAGE = "localhost/python:latest"
ROLE = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.DOTALL)[1]


def run_cluster_script(*arguments):
    return run_command(ROOT / "scripts/cluster", *arguments, env=OUTER_ENVIRONMENT).stdout


def enforce_policies():
    run_cluster_script("confine", str(HUB_PORT))


class ApiProxy:
    """The coordinator's TCP proxy to the API server, which counts bytes and injects faults."""

    def __init__(self):
        self.byte_counts = {"sent": 0, "received": 0}
        self.is_accepting = True
        self._connections = []
        self._dropped_connections = set()
        self._server = socket.create_server((API_HOST, 0))
        self.port = self._server.getsockname()[1]
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def close_connections(self):
        """Shut down every connection, as a load balancer may."""
        for connection in list(self._connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def drop_packets(self):
        """Discard all data on the existing connections, without closing them."""
        self._dropped_connections.update(self._connections)

    def close(self):
        self.close_connections()
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()
        for connection in list(self._connections):
            connection.close()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client, _ = self._server.accept()
                if not self.is_accepting:
                    client.close()
                    continue
                upstream = socket.create_connection((API_HOST, 6443))
                self._connections += [client, upstream]
                for arguments in ((client, upstream, "sent"), (upstream, client, "received")):
                    arguments[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._relay_data, args=arguments, daemon=True).start()

    def _relay_data(self, source, target, direction):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if source not in self._dropped_connections:
                    self.byte_counts[direction] += len(data)
                    target.sendall(data)
        if source not in self._dropped_connections:
            with suppress(OSError):
                target.shutdown(socket.SHUT_RDWR)


class Namespace:
    """A namespace that enforces the `restricted` Pod Security Standard."""

    def __init__(self):
        self.name = f"test-{uuid.uuid4().hex[:8]}"
        self.proxy = ApiProxy()
        self.run_kubectl("create", "namespace", self.name)
        self.run_kubectl(
            "label", "namespace", self.name, "pod-security.kubernetes.io/enforce=restricted"
        )
        self.apply_manifest(ROLE)
        self.run_kubectl("create", "serviceaccount", "user")
        account = f"--serviceaccount={self.name}:user"
        self.run_kubectl("create", "rolebinding", "user", "--role=git-speculate", account)

    def run_kubectl(self, *arguments, **options):
        command = ["kubectl", f"--namespace={self.name}", *arguments]
        return run_command(*command, env=OUTER_ENVIRONMENT, **options).stdout

    def apply_manifest(self, manifest):
        self.run_kubectl("apply", "--filename=-", input=manifest)

    def write_kubeconfig(self, path):
        server = {
            "server": f"https://{API_HOST}:{self.proxy.port}",
            "certificate-authority": f"{OUTER_ENVIRONMENT['CLUSTER_STATE']}/cert.pem",
        }
        token = self.run_kubectl("create", "token", "user", "--duration=12h").strip()
        context = {"cluster": "test", "user": "user", "namespace": self.name}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": context}],
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "user", "user": {"token": token}}],
        }
        path.write_text(json.dumps(config))

    def list_resources(self, kinds="pods,jobs,networkpolicies"):
        return json.loads(self.run_kubectl("get", kinds, "--output=json"))["items"]

    def find_pod(self, pattern):
        """Return the only pod whose name matches `pattern`."""
        (pod,) = [
            pod
            for pod in self.list_resources("pods")
            if re.search(pattern, pod["metadata"]["name"])
        ]
        return pod

    def get_candidate_pod(self, key):
        """Return the pod of the first attempt of the candidate `key`."""
        return self.find_pod(rf"-{key}-1-[0-9a-f]{{8}}$")

    def run_in_sandbox(self, key, command):
        name = self.get_candidate_pod(key)["metadata"]["name"]
        # If `command` makes the agent exit, the supervisor kills `command` too.
        self.run_kubectl(
            "exec", name, "--container=sandbox", "--", "sh", "-c", command, status=None
        )

    def wait_until_empty(self, timeout=120):
        deadline = time.monotonic() + timeout
        while remaining_names := [
            resource["metadata"]["name"] for resource in self.list_resources()
        ]:
            assert time.monotonic() < deadline, remaining_names
            time.sleep(1)

    def set_quota(self, limits):
        self.run_kubectl("create", "quota", "quota", f"--hard={limits}")
        wait_until(lambda: self.list_resources("quota")[0]["status"].get("used"))

    def close(self):
        self.proxy.close()
        self.run_kubectl("delete", "jobs,pods", "--all", "--force", "--wait=false")
        self.run_kubectl("delete", "namespace", self.name, "--wait=false")
