"""The chart's ServiceMonitor, alerts and dashboard, in a real Prometheus."""

import json
import re
import shutil

import pytest
import yaml

from harness import chart, manifests, prometheus
from harness.cluster import REPOSITORY, eventually, run

CASES = REPOSITORY / "e2e/harness/alert_cases.yaml"


def test_each_alert_passes_promtool_and_fires_in_a_case():
    file = chart.CHART / "files/alerts.yaml"
    assert chart.monitoring()["PrometheusRule"]["spec"] == yaml.safe_load(file.read_text())
    run(prometheus.program("promtool"), "check", "rules", "--lint-fatal", str(file))
    run(prometheus.program("promtool"), "test", "rules", str(CASES))
    alerts = set(re.findall(r"- alert: (\w+)", file.read_text()))
    assert alerts == set(re.findall(r'alertname(?:="|: )(\w+)', CASES.read_text()))
    manual = (REPOSITORY / "docs/monitoring.md").read_text()
    assert [alert for alert in alerts if f"`{alert}`" not in manual] == []


def test_monitoring_is_off_by_default_and_takes_labels():
    assert not {each["kind"] for each in chart.render(chart.CHART)} & {"ServiceMonitor", "PrometheusRule"}
    parts = {"serviceMonitor": "ServiceMonitor", "alerts": "PrometheusRule", "dashboard": "ConfigMap"}
    labels = [f"--set=monitoring.{part}.labels.release={kind}" for part, kind in parts.items()]
    objects = chart.monitoring(*labels)
    assert [objects[kind]["metadata"]["labels"]["release"] for kind in parts.values()] == [*parts.values()]
    assert json.dumps(objects) == json.dumps(chart.monitoring(*labels))


def test_the_values_of_a_release_that_knew_no_monitoring_get_the_defaults(tmp_path):
    """`helm upgrade --reuse-values` puts the old release's values in place of values.yaml."""
    old = shutil.copytree(chart.CHART, tmp_path / "roundel")
    values = yaml.safe_load((old / "values.yaml").read_text())
    values.pop("monitoring", None)
    (old / "values.yaml").write_text(yaml.safe_dump(values))
    assert chart.render(old) == chart.render(chart.CHART)
    objects = chart.monitoring(chart=old)
    assert objects == chart.monitoring()
    assert objects["ConfigMap"]["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert objects["ServiceMonitor"]["spec"]["endpoints"][0]["interval"] == "30s"


@pytest.fixture
def objects():
    return chart.monitoring("--set=monitoring.serviceMonitor.interval=1s")


@pytest.fixture
def server(objects, tmp_path):
    with prometheus.running(tmp_path, objects["ServiceMonitor"], objects["PrometheusRule"]) as server:
        yield server


def test_prometheus_finds_all_that_the_alerts_and_the_dashboard_name(
    operator, namespace, submit, elastic, objects, server
):
    def with_volume(job):
        claim = {"claimName": "runs"}
        manifests.pod_spec(job)["volumes"].append({"name": "runs", "persistentVolumeClaim": claim})
        return job

    namespace.apply(manifests.shared_claim("runs"))
    submit(manifests.job("doomed", ["false"], backoffLimit=0))
    # Some metrics appear only after a checkpoint, or a recovery.
    job = elastic(
        2, 1, backoff_limit=1, change=with_volume, checkpoint={"volume": "runs", "intervalSeconds": 1}
    )
    job.signal(1, "KILL")
    job.until("a recovery", lambda status: "lastRecoverySeconds" in status["progress"])
    job.until("a checkpoint", lambda status: "step" in status["checkpoint"])

    ours = f'namespace="{namespace.name}"'
    for name in "last_recovery_seconds", "checkpoint_step":
        eventually(name, lambda name=name: server.query(f"roundel_job_{name}{{{ours}}}"), 30)
    pods = {pod["metadata"]["name"] for pod in operator.get("pods")["items"]}
    eventually(
        "all replicas", lambda: {each["metric"]["pod"] for each in server.query("up == 1")} == pods, 30
    )
    failed = f'ALERTS{{alertname="HorovodJobFailed", alertstate="firing", horovodjob="doomed", {ours}}}'
    eventually("the alert", lambda: server.query(failed), 30)
    assert {rule["health"] for group in server.api("rules")["groups"] for rule in group["rules"]} == {"ok"}

    rules = [rule["expr"] for group in objects["PrometheusRule"]["spec"]["groups"] for rule in group["rules"]]
    dashboard = json.loads(objects["ConfigMap"]["data"]["roundel.json"])
    plots = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", [])]
    variables = [variable["query"] for variable in dashboard["templating"]["list"]]
    named = set(re.findall(r"roundel_\w+", " ".join(rules + plots + variables)))
    assert named - set(server.api("label/__name__/values")) == set()
    choices = {"$namespace": namespace.name, "$horovodjob": job.name, "$__rate_interval": "1m"}
    for plot in plots:
        query = re.sub(r"\$\w+", lambda found: choices[found[0]], plot)
        eventually(query, lambda query=query: server.query(query), 10)
