"""The rendered manifests: their schemas, and their containers' commands on hosts of our own."""

import argparse
import json
import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import yaml
from huggingface_hub.constants import HF_HOME

from dynamo_mm.cli import head as head_command
from dynamo_mm.cli import join
from dynamo_mm.cli import serve as serve_command
from dynamo_mm.cli.check import says
from dynamo_mm.cli.flags import read_node
from dynamo_mm.config.deployment import DEFAULT_MODEL
from dynamo_mm.config.flags import read_deployment
from dynamo_mm.models.download import fetch_model
from tests.control.hosts.network import TOKEN, isolated_network
from tests.support.local import TOPOLOGIES
from tests.support.waiting import wait_until

FOLDER = Path(__file__).parents[2] / "deploy/kubernetes"
ROLES = {"aggregated": "aggregated", "pd": "split", "epd": "epd"}
OVERLAYS = [f"{device}/{topology}" for device in ("cpu", "gpu") for topology in ROLES]
SECRETS = {"ray-token": TOKEN, "api-key": "the-api-key", "hf-token": ""}
KUBERNETES = "1.33"

pytestmark = pytest.mark.skipif(not shutil.which("kubectl"), reason="kubectl is not installed")


@cache
def render(overlay):
    """The RayCluster, and the other objects."""
    text = subprocess.check_output(["kubectl", "kustomize", FOLDER / overlay], text=True)
    objects = list(yaml.safe_load_all(text))
    (cluster,) = [each for each in objects if each["kind"] == "RayCluster"]
    return cluster, [each for each in objects if each is not cluster]


def groups(overlay):
    spec = render(overlay)[0]["spec"]
    return [spec["headGroupSpec"], *spec["workerGroupSpecs"]]


def container(group):
    return group["template"]["spec"]["containers"][0]


def as_started(group, pod_ip, head_ip):
    """The command and the variables that a kubelet and KubeRay would give it."""
    variables = {"RAY_ADDRESS": f"{head_ip}:6379"}
    for entry in container(group)["env"]:
        match entry:
            case {"value": value}:
                variables[entry["name"]] = value
            case {"valueFrom": {"secretKeyRef": {"key": key}}}:
                variables[entry["name"]] = SECRETS[key]
            case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                variables[entry["name"]] = pod_ip
    words = container(group)["command"] + container(group)["args"]
    return [re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], w) for w in words], variables


def parse(module, words):
    parser = argparse.ArgumentParser()
    module.add_arguments(parser)
    return parser.parse_args(words[2:])


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_objects_and_pods_fit_the_kubernetes_schemas(overlay):
    pods = [{"apiVersion": "v1", "kind": "Pod"} | group["template"] for group in groups(overlay)]
    objects = [*render(overlay)[1], *pods]
    assert len(objects) == 10
    for each in objects:
        named = each | {"metadata": {"name": "pod"} | each.get("metadata", {})}
        kubernetes_validate.validate(named, KUBERNETES, strict=True)


@pytest.mark.skipif("RAYCLUSTER_SCHEMA" not in os.environ, reason="RAYCLUSTER_SCHEMA is not set")
@pytest.mark.parametrize("overlay", [*OVERLAYS, "gpu/pd-mixed"])
def test_the_cluster_fits_kuberays_schema(overlay):
    schema = json.loads(Path(os.environ["RAYCLUSTER_SCHEMA"]).read_text())
    jsonschema.validate(render(overlay)[0], schema)


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_every_actor_has_a_pod_that_fits_it(overlay):
    commands = [as_started(group, "10.77.0.2", "10.77.0.1")[0] for group in groups(overlay)]
    serve = parse(head_command, commands[0]).program
    config = read_deployment(vars(parse(serve_command, serve)))
    worker, frontend = (read_node(parse(join, each), "") for each in commands[1:])
    counts = {name: role.count for name, role in config.roles.items()}
    assert counts == TOPOLOGIES[ROLES[overlay.partition("/")[2]]]
    assert [g["replicas"] for g in groups(overlay)[1:]] == [sum(counts.values()), config.frontends]
    budgets = [each for each in render(overlay)[1] if each["kind"] == "PodDisruptionBudget"]
    assert [each["spec"]["minAvailable"] for each in budgets] == [1, sum(counts.values()) - 1]
    assert config.frontend_labels == frontend.labels
    for role in config.roles.values():
        assert (role.labels, role.threads, role.gpus) == (worker.labels, worker.cpus, worker.gpus)


def prefixed(folder, prefix, overlay, *components):
    """An overlay of a user's own."""
    folder.mkdir()
    paths = [os.path.relpath(FOLDER / each, folder) for each in (overlay, *components)]
    text = yaml.dump({"namePrefix": prefix, "resources": paths[:1], "components": paths[1:]})
    (folder / "kustomization.yaml").write_text(text)
    return folder


def test_a_prefix_reaches_every_name(tmp_path):
    own = prefixed(tmp_path / "own", "green-", "gpu/pd", "components/monitoring", "components/rdma")
    cluster, others = render(own)
    for each in (cluster, *others):
        if each["kind"] != "PrometheusRule":
            names = re.findall(r'"(?:name|claimName|ray.io/cluster)": "(.*?)"', json.dumps(each))
            assert not [name for name in names if name.startswith("dynamo-mm")]
    assert "PodMonitor" in {each["kind"] for each in others}
    worker = container(groups(own)[1])
    assert len(worker["resources"]["limits"]) == 3
    assert "IPC_LOCK" in worker["securityContext"]["capabilities"]["add"]


def started(overlay, folder):
    """The settings of `serve`, with the head's mounted files put in the folder, and the nodes."""
    head, *others = (as_started(group, "10.77.0.2", "10.77.0.1")[0] for group in groups(overlay))
    serve = [word.replace("=/etc/", f"={folder}/") for word in parse(head_command, head).program]
    return read_deployment(vars(serve_command.parse(serve[2:]))), [
        read_node(parse(join, each), "") for each in others
    ]


def test_each_role_finds_only_its_own_hardware(tmp_path):
    config, nodes = started("gpu/pd-mixed", tmp_path)
    fitting = {
        name: [
            number
            for number, node in enumerate(nodes)
            if role.labels.items() <= node.labels.items()
        ]
        for name, role in config.roles.items()
    }
    assert fitting == {"prefill": [0], "decode": [2]}
    assert [node.labels for node in nodes] == [g["labels"] for g in groups("gpu/pd-mixed")[1:]]


def test_components_give_ranks_an_engine_file_and_keys(tmp_path):
    parts = [f"components/{name}" for name in ("tensor-parallel", "engine-files", "team-keys")]
    own = prefixed(tmp_path / "own", "green-", "gpu/pd", *parts)
    (files,) = (each for each in render(own)[1] if each["kind"] == "ConfigMap")
    for name, text in {"engine": files["data"]["engine.yaml"], "keys": "keys:"}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{name}.yaml").write_text(text)
    config, (worker, _) = started(own, tmp_path)
    assert config.frontend.api_keys
    for role in config.roles.values():
        assert role.engine.max_num_tokens == 4096
        assert (role.ranks, role.gpus, worker.gpus, worker.cpus) == (2, 2, 2, 2 * role.threads)
    head, _, frontend = (
        {v["name"]: v for v in g["template"]["spec"]["volumes"]} for g in groups(own)
    )
    assert head["engine"]["configMap"]["name"] == files["metadata"]["name"]
    assert head["state"]["persistentVolumeClaim"]["claimName"] == "green-dynamo-mm-state"
    mounts = {each["name"]: each["mountPath"] for each in container(groups(own)[0])["volumeMounts"]}
    assert str(config.state_dir.parent) == mounts["state"] and "state" not in frontend
    assert head["keys"] == frontend["keys"]
    assert head["keys"]["secret"]["secretName"] == "green-dynamo-mm"
    for group in groups(own):
        assert "HF_TOKEN" in {each["name"] for each in container(group)["env"]}
        pod = {"apiVersion": "v1", "kind": "Pod", **group["template"], "metadata": {"name": "pod"}}
        kubernetes_validate.validate(pod, KUBERNETES, strict=True)


def test_the_containers_commands_serve_pass_their_probes_and_stop(tmp_path):
    def passes(probe, host):
        variables = os.environ | {"DYNAMO_MM_READY_FILE": str(tmp_path / host.ip)}
        return subprocess.run(probe["exec"]["command"], env=variables).returncode == 0

    fetch_model(DEFAULT_MODEL)
    with isolated_network() as network:
        pods = []
        for group in groups("cpu/pd"):
            for _ in range(group.get("replicas", 1)):
                host = network.add_host()
                command, variables = as_started(group, host.ip, (pods[0][1] if pods else host).ip)
                if "DYNAMO_MM_READY_FILE" in variables:  # these hosts share one disk
                    variables["DYNAMO_MM_READY_FILE"] = str(tmp_path / host.ip)
                command = [word.replace("=/state/", f"={tmp_path}/") for word in command]
                pods.append((group, host, host.start(*command, HF_HOME=HF_HOME, **variables)))
                if len(pods) == 1:
                    pods[0][2].wait_to_say("The head is at")
        (_, client, head), (_, frontend, _) = pods[0], pods[-1]
        head.wait_to_say("Ready in")
        for group, host, _ in pods:
            for kind in ("startup", "liveness", "readiness"):
                probe = container(group)[f"{kind}Probe"]
                if "httpGet" in probe:
                    assert client.http(host.ip, f"GET {probe['httpGet']['path']}")[0] == 200
                elif "exec" in probe:
                    assert passes(probe, host)
                else:
                    assert probe["tcpSocket"]["port"] in host.listening_ports()
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        body = {"messages": messages, "temperature": 0, "max_tokens": 16}
        route = "POST /v1/chat/completions"
        assert client.http(frontend.ip, route, body)[0] == 401
        assert says("Paris", client.http(frontend.ip, route, body, key=SECRETS["api-key"])[1])
        head.terminate()
        assert head.finish() == 0
        group, host, _ = pods[1]
        wait_until(lambda: not passes(container(group)["readinessProbe"], host))
