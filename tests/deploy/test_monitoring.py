import json
import re
import urllib.request
from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.asking import ask, question
from tests.support.local import local_deployment

FOLDER = Path(__file__).parents[2] / "deploy/monitoring"


def queries():
    for panel in json.loads((FOLDER / "dashboard.json").read_text())["panels"]:
        yield from (target["expr"] for target in panel["targets"])
    for group in yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"]:
        yield from (rule["expr"] for rule in group["rules"])


def test_every_metric_and_label_that_a_query_names_is_exported(checkpoint):
    with local_deployment(checkpoint("smolvlm"), "split") as served:
        ask(served.client, question("Hi", 1))
        served.wait_drained()
        text = urllib.request.urlopen(f"{served.url}/metrics").read().decode()
    families = text_string_to_metric_families(text)
    labels = {sample.name: set(sample.labels) for family in families for sample in family.samples}
    for query in queries():
        names = set(re.findall(r"dynamo_\w+", query))
        assert names and names <= labels.keys(), query
        grouped = ", ".join(re.findall(r"by \((.*?)\)", query))
        used = {*re.findall(r"\w+", grouped), *re.findall(r'(\w+)="', query)}
        assert used <= set().union(*(labels[name] for name in names)), query
