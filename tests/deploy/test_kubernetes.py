import shutil
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from tests.service.harness import require_program

KUBERNETES_DIRECTORY = Path(__file__).parents[2] / "deploy/kubernetes"


def validate_manifests(text):
    documents = list(yaml.safe_load_all(text))
    assert documents
    for document in documents:
        kubernetes_validate.validate(document, "1.33", strict=True)


@pytest.mark.parametrize(
    "path",
    sorted(path for path in KUBERNETES_DIRECTORY.glob("*/*.yaml") if path.stem != "kustomization"),
    ids=lambda path: path.name,
)
def test_manifest_matches_schema(path):
    validate_manifests(path.read_text())


@pytest.mark.parametrize(
    "directory", sorted(KUBERNETES_DIRECTORY.iterdir()), ids=lambda path: path.name
)
def test_kustomize_output_matches_schema(directory):
    validate_manifests(
        subprocess.check_output([require_program("kubectl"), "kustomize", directory])
    )


@pytest.mark.parametrize(
    ("overridden_layers", "expected_image"),
    [
        (["base"], "mocodad:0.2.0-cuda"),
        (["gpu"], "r.test/gpu:1"),
        (["base", "gpu"], "r.test/gpu:1"),
    ],
)
def test_gpu_overlay_uses_gpu_image_without_surge_or_autoscaler(
    tmp_path, overridden_layers, expected_image
):
    shutil.copytree(KUBERNETES_DIRECTORY, tmp_path, dirs_exist_ok=True)
    for layer in overridden_layers:  # Equivalent to `kustomize edit set image`.
        with (tmp_path / layer / "kustomization.yaml").open("a") as file:
            file.write(f"images: [{{name: mocodad, newName: r.test/{layer}, newTag: '1'}}]\n")
    manifests = subprocess.check_output([require_program("kubectl"), "kustomize", tmp_path / "gpu"])
    spec_by_kind = {
        document["kind"]: document["spec"] for document in yaml.safe_load_all(manifests)
    }
    deployment = spec_by_kind["Deployment"]
    assert deployment["template"]["spec"]["containers"][0]["image"] == expected_image
    assert deployment["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    assert "HorizontalPodAutoscaler" not in spec_by_kind
