"""The example must agree with the server that it starts."""

import yaml

from autodeploy.configs.layers import load_config
from autodeploy.server.exchange import PROBES
from tests.server.running import ROOT


def test_the_examples_settings_fit_its_ports_probes_and_grace_period(tmp_path):
    objects = {each["kind"]: each for each in yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())}
    (tmp_path / "deploy.yaml").write_text(objects["ConfigMap"]["data"]["deploy.yaml"])
    server = load_config(None, tmp_path / "deploy.yaml").server
    pod = objects["Deployment"]["spec"]["template"]["spec"]
    [container] = pod["containers"]
    assert (server.host, server.port) == ("0.0.0.0", container["ports"][0]["containerPort"])
    assert {value["httpGet"]["path"] for key, value in container.items() if key.endswith("Probe")} <= set(PROBES)
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] > pause + server.shutdown_timeout
