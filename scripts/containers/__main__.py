"""End-to-end checks of the compose stack. They run in order, and share its state."""

import secrets
import signal
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import numpy as np
import typer

from mocodad.cli.terminal import print_status, report_errors
from mocodad.errors import MocodadError
from mocodad.poses.readers import read_clips
from mocodad.poses.simulator import simulate_person
from mocodad_service.client import Camera
from mocodad_service.demo import CAMERA_NAMES, RECORDINGS_DIRECTORY
from mocodad_service.signals import register_stop_handler
from scripts.containers.engine import open_engine
from scripts.containers.stack import REPOSITORY_ROOT, ComposeStack, wait_until
from scripts.containers.substitute_images import build_substitute_images
from scripts.stub_estimator import write_network, write_video


def assert_condition(description: str, condition: object) -> None:
    if not condition:
        raise MocodadError(f"expected {description}")


def _start_stack(stack: ComposeStack) -> None:
    stack.run_documented_command("docker compose up", "--detach --wait --wait-timeout 300")
    wait_until("the service", lambda: httpx.get(f"{stack.url}/readyz", trust_env=False).is_success)


def _read_persistent_state(stack: ComposeStack) -> object:
    """Return the state that must survive a restart, and a backup and restore."""
    incident_ids = [incident["id"] for incident in stack.request_json("/incidents")]
    incidents = [stack.request_json(f"/incidents/{incident_id}") for incident_id in incident_ids]
    settings = [camera["settings"] for camera in stack.request_json("/cameras")]
    return incidents, settings, stack.request_json("/model")["id"]


def check_startup(stack: ComposeStack) -> None:
    """The image builds, and the stack starts."""
    stack.run_command("docker compose build")
    _start_stack(stack)


def check_token(stack: ComposeStack) -> None:
    """A token is generated and needed, and Prometheus scrapes with it."""
    stack.token = stack.run_documented_command("docker compose exec mocodad mocodad token")
    response = httpx.get(f"{stack.url}/metrics", trust_env=False)
    assert_condition("401 without the token", response.status_code == 401)
    query_url = f"{stack.prometheus_url}/api/v1/query?query=mocodad_model_up"
    wait_until(
        "a scrape",
        lambda: httpx.get(query_url, trust_env=False).raise_for_status().json()["data"]["result"],
    )


def check_incident(stack: ComposeStack) -> None:
    """A clip that is streamed to the published port raises an incident."""
    [clip] = read_clips(RECORDINGS_DIRECTORY / f"{CAMERA_NAMES[0]}.jsonl.gz")
    with Camera(stack.url, "lobby", fps=clip.fps, token=stack.token, wait=True) as camera:
        for frame in clip:
            camera.send(frame.keypoints, frame.track_ids)
    incidents = stack.request_json("/incidents")
    assert_condition("at least one incident", incidents)
    stack.request_json(f"/incidents/{incidents[0]['id']}", "PATCH", {"verdict": "abnormal"})
    stack.request_json("/cameras/lobby/settings", "PATCH", {"sensitivity": 2})


def check_persistence(stack: ComposeStack) -> None:
    """The incident, the settings and the token survive `down` and `up`."""
    expected_state = _read_persistent_state(stack)
    stack.run_command("docker compose down")
    _start_stack(stack)
    assert_condition("unchanged state", _read_persistent_state(stack) == expected_state)


def check_cameras_profile(stack: ComposeStack) -> None:
    """The cameras profile detects a fall in a video, with stub estimator weights."""
    video_directory = stack.directory / "video"
    video_directory.mkdir()
    poses = simulate_person(np.random.default_rng(5), np.arange(90) / 25, "falls", 1.4)
    write_video(video_directory / "hall.mp4", range(1, len(poses) + 1))
    write_network(video_directory / "rtmo.onnx", poses)
    (stack.directory / "cameras.toml").write_text('[cameras.hall]\nsource = "/video/hall.mp4"\n')
    arguments = "/cameras.toml --url http://mocodad:8000 --weights /video/rtmo.onnx"
    stack.run_command("chmod -R a+rX video cameras.toml")
    volume = f"{video_directory}:/video"
    stack.run_command(f"docker compose run --rm --volume {volume} cameras {arguments}")
    assert_condition("a fall", stack.request_json("/incidents?camera=hall&kind=fall"))


def check_training_profile(stack: ComposeStack) -> None:
    """The training profile's model is served after a reload."""
    starter_id = stack.request_json("/model")["id"]
    for path in RECORDINGS_DIRECTORY.glob("*.jsonl.gz"):
        copy_path = stack.directory / "footage" / path.name
        copy_path.write_bytes(path.read_bytes())
        copy_path.chmod(0o644)
    options = "--steps 20 --distil-steps 0 --max-poses 2000"
    stack.run_documented_command("docker compose run --rm train", options)
    stack.run_documented_command("docker compose exec mocodad sh -c 'kill -HUP 1'")
    wait_until("the new model", lambda: stack.request_json("/model")["id"] != starter_id)
    assert_condition("the trained model", stack.request_json("/model")["recipe"]["steps"] == 20)


def check_restart_after_reload(stack: ComposeStack) -> None:
    """After that reload, a service that exits is still restarted."""

    def get_start_time() -> str:
        headers = {"Authorization": f"Bearer {stack.token}"}
        metrics = httpx.get(f"{stack.url}/metrics", headers=headers, trust_env=False).text
        return metrics.partition("\nprocess_start_time_seconds ")[2].partition("\n")[0]

    previous_start_time = get_start_time()
    stack.run_command("docker compose exec mocodad sh -c 'kill -TERM 1'")
    wait_until("a restart", lambda: get_start_time() not in (previous_start_time, ""))


def check_backup_restore(stack: ComposeStack) -> None:
    """A backup restores into empty volumes: the incident, the settings, the token and the model."""
    expected_state = _read_persistent_state(stack)
    stack.run_documented_command("docker compose exec -T mocodad mocodad backup - > backup.zip")
    stack.run_command("docker compose down --volumes")
    _start_stack(stack)
    stack.run_documented_command("docker compose exec -T mocodad mocodad restore - < backup.zip")
    stack.run_documented_command("docker compose restart mocodad")
    restored_state = wait_until("the restored token", lambda: _read_persistent_state(stack))
    assert_condition("the restored state to equal the backup", restored_state == expected_state)


CHECKS: list[Callable[[ComposeStack], None]] = [
    check_startup,
    check_token,
    check_incident,
    check_persistence,
    check_cameras_profile,
    check_training_profile,
    check_restart_after_reload,
    check_backup_restore,
]


@report_errors
def main() -> None:
    register_stop_handler(signal.default_int_handler)  # Unwinding removes the stack.
    project_name = f"mocodad-check-{secrets.token_hex(3)}"
    with ExitStack() as exit_stack:
        # A Unix socket's path must be short, and the images may not fit in a tmpfs.
        directory = Path(
            exit_stack.enter_context(TemporaryDirectory(prefix="mocodad-", dir="/var/tmp"))
        )
        (directory / "footage").mkdir()
        (directory / "footage").chmod(0o755)
        engine = exit_stack.enter_context(open_engine(directory))
        options = []
        print_status(f"Container engine: {engine.command[0]}")
        if engine.run("pull", "docker.io/library/redis:7.4-alpine", check=False).returncode:
            print_status(
                "Image pull failed: building substitute Python, Redis and Prometheus images"
            )
            options = exit_stack.enter_context(
                build_substitute_images(engine, project_name, REPOSITORY_ROOT, directory)
            )
        stack = ComposeStack(engine, project_name, directory, options)
        image_names = (f"{project_name}-{service}" for service in ("mocodad", "train", "cameras"))
        exit_stack.callback(engine.run, "rmi", *image_names, check=False)
        exit_stack.callback(stack.run_command, "docker compose --profile '*' down --volumes")
        for check in CHECKS:
            try:
                check(stack)
            except (MocodadError, httpx.HTTPError) as error:
                print_status(stack.run_command("docker compose logs --tail 20"))
                raise MocodadError(f"{check.__name__} failed: {error}") from None
            print_status(f"ok: {check.__doc__}")


if __name__ == "__main__":
    typer.run(main)
