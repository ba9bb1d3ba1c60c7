"""The manifests on a real kube-apiserver. No operator or kubelet runs, so we make the pods."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import trustme

from tests.deploy.conftest import free_port, listening
from tests.deploy.test_kubernetes import FOLDER, OVERLAYS, groups, prefixed, render
from tests.support.waiting import wait_until

pytestmark = pytest.mark.skipif(
    not all(
        [*map(shutil.which, ("kubectl", "kube-apiserver", "etcd")), os.getenv("RAYCLUSTER_SCHEMA")]
    ),
    reason="it needs kubectl, kube-apiserver, etcd and RAYCLUSTER_SCHEMA",
)


def definition():
    schema = json.loads(Path(os.environ["RAYCLUSTER_SCHEMA"]).read_text())
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    names = {"kind": "RayCluster", "plural": "rayclusters"}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "rayclusters.ray.io"},
        "spec": {"group": "ray.io", "scope": "Namespaced", "names": names, "versions": [version]},
    }


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder, (port, store, peer) = tmp_path_factory.mktemp("api"), (free_port() for _ in range(3))
    authority, key = trustme.CA(), folder / "key.pem"
    authority.cert_pem.write_to_path(folder / "authority.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(key)
    (folder / "tokens").write_text("secret,admin,1,system:masters\n")
    store_url, peer_url = f"http://127.0.0.1:{store}", f"http://127.0.0.1:{peer}"
    etcd = [
        *(f"--data-dir={folder}/etcd", f"--initial-cluster=default={peer_url}"),
        *(f"--listen-client-urls={store_url}", f"--advertise-client-urls={store_url}"),
        *(f"--listen-peer-urls={peer_url}", f"--initial-advertise-peer-urls={peer_url}"),
    ]
    api = [
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={port}"),
        *(f"--etcd-servers={store_url}", "--endpoint-reconciler-type=none"),
        *(f"--tls-cert-file={key}", f"--tls-private-key-file={key}"),
        *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
        *("--service-account-issuer=https://127.0.0.1", f"--token-auth-file={folder}/tokens"),
        *("--service-cluster-ip-range=10.96.0.0/24", "--disable-admission-plugins=ServiceAccount"),
    ]
    own = [
        *(f"--server=https://127.0.0.1:{port}", "--token=secret", f"--cache-dir={folder}/cache"),
        *(f"--certificate-authority={folder}/authority.pem", f"--kubeconfig={os.devnull}"),
    ]

    def run(*words, given=None, check=True):
        command = ["kubectl", *own, *map(str, words)]
        done = subprocess.run(command, input=json.dumps(given), capture_output=True, text=True)
        assert not (check and (done.returncode or "Warning" in done.stderr)), done.stderr
        return done

    with listening(store, "etcd", *etcd), listening(port, "kube-apiserver", *api):
        wait_until(lambda: run("get", "--raw", "/readyz", check=False).returncode == 0)
        run("create", "-f", "-", given=definition())
        wait_until(lambda: run("get", "rayclusters", check=False).returncode == 0)
        yield run


def namespace(kubectl, name, level="restricted"):
    kubectl("create", "namespace", name)
    kubectl("label", "namespace", name, f"pod-security.kubernetes.io/enforce={level}")
    return lambda *words, **options: kubectl("-n", name, *words, **options)


def apply(kubectl, overlay):
    """With a pod of each group, labelled as KubeRay would."""
    kubectl("apply", "--validate=strict", "-k", FOLDER / overlay)
    cluster = render(overlay)[0]["metadata"]["name"]
    for group in groups(overlay):
        name = group.get("groupName", "headgroup")
        labels = {"ray.io/cluster": cluster, "ray.io/group": name}
        metadata = {"name": f"{cluster}-{name}", "labels": labels}
        pod = {"apiVersion": "v1", "kind": "Pod", **group["template"], "metadata": metadata}
        kubectl("create", "--validate=strict", "-f", "-", given=pod)


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_an_overlay_and_its_pods_are_admitted_at_the_restricted_level(kubectl, overlay):
    own = namespace(kubectl, overlay.replace("/", "-"))
    apply(own, overlay)
    cluster = render(overlay)[0]
    misspelt = cluster | {"spec": cluster["spec"] | {"upgradeStrategi": {}}}
    refused = own("apply", "--validate=strict", "-f", "-", given=misspelt, check=False)
    assert "unknown field" in refused.stderr


def test_rdma_needs_the_privileged_level(kubectl, tmp_path):
    overlay = prefixed(tmp_path / "own", "", "gpu/pd", "components/rdma")
    apply(namespace(kubectl, "privileged", "privileged"), overlay)
    with pytest.raises(AssertionError, match="IPC_LOCK"):
        apply(namespace(kubectl, "baseline", "baseline"), overlay)


def test_an_upgrade_and_its_rollback_move_one_service_between_two_deployments(kubectl, tmp_path):
    own = namespace(kubectl, "upgrade")

    def selected(service):
        found = json.loads(own("get", "service", service, "-o", "json").stdout)["spec"]["selector"]
        labels = ",".join(map("=".join, found.items()))
        return own("get", "pods", "-l", labels, "-o", "name").stdout.split()

    for colour in ("blue", "green"):
        apply(own, prefixed(tmp_path / colour, f"{colour}-", "cpu/pd"))
    own("expose", "service", "blue-dynamo-mm", "--name", "llm")
    assert selected("llm") == ["pod/blue-dynamo-mm-frontends"]
    for name in ("green-dynamo-mm", "blue-dynamo-mm"):
        own("set", "selector", "service", "llm", f"ray.io/cluster={name},ray.io/group=frontends")
        assert selected("llm") == selected(name) == [f"pod/{name}-frontends"]
