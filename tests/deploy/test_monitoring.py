import json
import math
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from mocodad_service.bench.launch import MOCODAD_COMMAND
from tests.service.harness import find_free_port, require_program, run_process, wait_until

DEPLOY_DIRECTORY = Path(__file__).parents[2] / "deploy"


def test_alert_rules_pass_promtool():
    cases_path = Path(__file__).with_name("rules_test.yml")
    rules_path = DEPLOY_DIRECTORY / "prometheus/rules.yml"
    for command in (["check", "rules", rules_path], ["test", "rules", cases_path]):
        result = subprocess.run(
            [require_program("promtool"), *command], capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
def test_demo_raises_incident_and_populates_every_panel(tmp_path):
    prometheus, port = require_program("prometheus"), find_free_port()
    with run_process(
        [*MOCODAD_COMMAND, "demo", "--port", 0], stdout=subprocess.PIPE, text=True
    ) as demo:
        address = re.search(r"dashboard is at http://(\S+)/ ", demo.stdout.readline())[1]
        config = (DEPLOY_DIRECTORY / "prometheus/prometheus.yml").read_text()
        for original, replacement in (
            ("mocodad:8000", address),
            ("/mocodad/token", "/dev/null"),
            ("rules.yml", str(DEPLOY_DIRECTORY / "prometheus/rules.yml")),
            ("scrape_interval: 5s", "scrape_interval: 1s"),
        ):
            config = config.replace(original, replacement)
        (tmp_path / "prometheus.yml").write_text(config)
        options = f"--web.listen-address=127.0.0.1:{port}", f"--storage.tsdb.path={tmp_path}"
        dashboard = json.loads((DEPLOY_DIRECTORY / "grafana/dashboards/mocodad.json").read_text())
        queries = {target["expr"] for panel in dashboard["panels"] for target in panel["targets"]}

        def has_finite_values(query):
            with suppress(httpx.HTTPError, ValueError):
                response = http.get(
                    f"http://127.0.0.1:{port}/api/v1/query", params={"query": query}
                )
                values = [float(series["value"][1]) for series in response.json()["data"]["result"]]
                return values and all(map(math.isfinite, values))

        with (
            run_process([prometheus, "--config.file=prometheus.yml", *options], cwd=tmp_path),
            httpx.Client(trust_env=False) as http,
        ):
            assert wait_until(lambda: has_finite_values("mocodad_acknowledgement_seconds_count"))
            [fall, *_] = wait_until(
                lambda: http.get(f"http://{address}/incidents?kind=fall").json()
            )
            http.patch(f"http://{address}/incidents/{fall['id']}", json={"acknowledged": True})
            for query in queries:
                assert wait_until(lambda query=query: has_finite_values(query)), query
