import io
import subprocess
import zipfile
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import pytest

from mocodad_service.bench.launch import MOCODAD_COMMAND
from mocodad_service.store import backup as backup_module
from mocodad_service.store.connection import StoreUnavailableError
from tests.datasets import run_cli
from tests.service.harness import (
    get_incident_changes,
    make_messages,
    read_stored_events,
    run_server,
)

CAMERA = "café {1}: east"


class SavedBackup(NamedTuple):
    path: Path
    data_dir: Path
    incidents: list[dict]
    settings_by_camera: dict[str, dict]


def fetch_incidents_and_settings(server):
    incidents = server.http.get("/incidents", params={"camera": CAMERA}).json()
    assert incidents == server.http.get("/incidents").json()
    details = [server.http.get(f"/incidents/{incident['id']}").json() for incident in incidents]
    cameras = server.http.get("/cameras").json()
    return details, {camera["camera"]: camera["settings"] for camera in cameras}


@pytest.fixture(scope="module")
def backup(tmp_path_factory, small_checkpoint_path, runner_clip):
    """A backup of a running embedded store, with one ended and one open incident."""
    directory = tmp_path_factory.mktemp("backup")
    backup_path, data_dir = directory / "backup.zip", directory / "my data"
    data_dir.mkdir()
    (data_dir / "model.safetensors").write_bytes(small_checkpoint_path.read_bytes())
    run_cli("token", "--data-dir", data_dir)
    with run_server(directory) as server, server.connect_camera(CAMERA) as camera:
        replies = camera.request_replies(make_messages(runner_clip, flush=True))
        incident_id = get_incident_changes(replies)[0]["id"]
        camera.request_replies(make_messages(runner_clip))
        server.http.patch(f"/incidents/{incident_id}", json={"verdict": "abnormal"})
        server.http.patch("/cameras/not yet/settings", json={"sensitivity": 2})
        result = run_cli("backup", backup_path, "--data-dir", data_dir)
        assert result.stderr == "Saved 2 cameras and 2 incidents\n"
        return SavedBackup(backup_path, data_dir, *fetch_incidents_and_settings(server))


def test_restore_into_external_store(backup, tmp_path, redis_url):
    assert backup.path.stat().st_mode & 0o077 == 0
    data_dir = tmp_path / "my data"
    data_dir.mkdir()
    (data_dir / "token").write_text("newer")
    options = "--data-dir", data_dir, "--redis-url", redis_url
    command = [*MOCODAD_COMMAND, "restore", "-", *options]
    subprocess.run(command, input=backup.path.read_bytes(), check=True)
    for name in ("token", "model.safetensors"):
        assert (data_dir / name).read_bytes() == (backup.data_dir / name).read_bytes()
    assert (data_dir / "token.replaced").read_text() == "newer"

    with run_server(tmp_path, "--redis-url", redis_url) as server:
        (interrupted, ended), settings = fetch_incidents_and_settings(server)
        assert (ended, settings) == (backup.incidents[1], backup.settings_by_camera)
        assert interrupted["id"] == backup.incidents[0]["id"]
        assert interrupted["end_reason"] == "restarted"
        assert not read_stored_events(redis_url, CAMERA)

        server.http.patch(f"/incidents/{ended['id']}", json={"verdict": "normal"})
        server.http.patch("/cameras/not yet/settings", json={"sensitivity": 1})
        result = run_cli("restore", backup.path, *options)
        assert result.stderr.startswith("Restored 2 cameras and 0 incidents")
        (_, ended), settings = fetch_incidents_and_settings(server)
        assert (ended["verdict"], settings) == ("normal", backup.settings_by_camera)


def test_round_trip_through_stopped_embedded_store(backup, tmp_path):
    run_cli("restore", backup.path, "--data-dir", tmp_path)
    content = subprocess.check_output([*MOCODAD_COMMAND, "backup", "-", "--data-dir", tmp_path])
    expected_names = zipfile.ZipFile(backup.path).namelist()
    assert zipfile.ZipFile(io.BytesIO(content)).namelist() == expected_names


@pytest.mark.parametrize(
    ("corrupt_content", "expected_error"),
    [
        (lambda content: content[:-100], "truncated"),
        (lambda content: content.replace(b"abnormal", b"abnormaL"), "corrupt in entry incidents/"),
        (lambda _: b"REDIS0011", "not from `mocodad backup`"),
    ],
)
def test_corrupt_backup_restores_nothing(backup, tmp_path, corrupt_content, expected_error):
    path = tmp_path / "corrupt.zip"
    path.write_bytes(corrupt_content(backup.path.read_bytes()))
    result = run_cli("restore", path, "--data-dir", tmp_path / "data")
    assert result.exit_code == 1
    assert expected_error in result.stderr
    assert not (tmp_path / "data").exists()


def test_missing_or_empty_store_does_not_overwrite_backup(tmp_path, redis_url):
    path = tmp_path / "backup.zip"
    path.write_text("previous backup")
    for options, expected_error in (((), "has no store"), (("--redis-url", redis_url), "is empty")):
        result = run_cli("backup", path, "--data-dir", tmp_path / "missing", *options)
        assert result.exit_code == 1
        assert expected_error in result.stderr
    assert path.read_text() == "previous backup"
    assert not (tmp_path / "missing").exists()


def test_restore_resets_settings_that_were_default(backup, tmp_path):
    with run_server(tmp_path) as server:
        server.http.patch(
            f"/cameras/{quote(CAMERA)}/settings", json={"kinds": []}
        ).raise_for_status()
        run_cli("restore", backup.path, "--data-dir", tmp_path / "my data")
        assert fetch_incidents_and_settings(server)[1] == backup.settings_by_camera


def test_backup_that_store_failure_cuts_short_is_rejected(backup, tmp_path, monkeypatch):
    async def fail_after_first_incident(connection, index):
        async for item in iter_hashes(connection, index):
            yield item
            if index == "incidents":
                raise StoreUnavailableError

    iter_hashes = backup_module._iter_hashes
    monkeypatch.setattr(backup_module, "_iter_hashes", fail_after_first_incident)
    result = run_cli("backup", "-", "--data-dir", backup.data_dir)
    (path := tmp_path / "short.zip").write_bytes(result.stdout_bytes)
    assert (result.exit_code, "incidents/0" in zipfile.ZipFile(path).namelist()) == (1, True)
    result = run_cli("restore", path, "--data-dir", tmp_path / "data")
    assert (result.exit_code, "truncated" in result.stderr) == (1, True)
