import socket
import stat

import pytest
from websockets import InvalidStatus

from mocodad_service.settings import Settings
from mocodad_service.tokens import get_required_token
from tests.datasets import make_clip, make_frame, run_cli, write_stgnf
from tests.service.harness import run_server


def test_default_host_is_loopback_without_token(tmp_path):
    settings = Settings(data_dir=tmp_path)
    assert (settings.host, get_required_token(settings)) == ("127.0.0.1", None)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "camera.example"])
def test_non_loopback_host_generates_persistent_private_token(tmp_path, host):
    settings = Settings(data_dir=tmp_path, host=host)
    token = get_required_token(settings)
    assert len(token) == 64
    assert (
        token
        == get_required_token(settings)
        == run_cli("token", "--data-dir", tmp_path).stdout[:-1]
    )
    assert stat.S_IMODE((tmp_path / "token").stat().st_mode) == 0o600


def get_handshake_status(server, **options):
    with pytest.raises(InvalidStatus) as error, server.connect_camera("lobby", **options):
        pass
    return error.value.response.status_code


def test_token_is_required_except_for_health_checks(small_checkpoint_path, tmp_path):
    with run_server(
        tmp_path, "--checkpoint", small_checkpoint_path, MOCODAD_TOKEN="s3cret"
    ) as server:
        for path in ("/healthz", "/readyz"):
            assert server.http.get(path).status_code == 200
        for path in ("/model", "/metrics", "/docs", "/openapi.json"):
            assert server.http.get(path, params={"token": "s3cret"}).status_code == 401
            assert (
                server.http.get(path, headers={"Authorization": b"Bearer \xe9"}).status_code == 401
            )
            assert server.http.get(path, headers={"Authorization": "Bearer s3cret"}).is_success
        assert server.http.post("/score", json={"windows": []}).status_code == 401
        assert get_handshake_status(server, token="s3cret") == 401

        replay_args = (
            "replay",
            write_stgnf(tmp_path, make_clip([make_frame(0)])),
            "--url",
            server.url,
        )
        assert "needs its token" in run_cli(*replay_args).stderr
        assert run_cli(*replay_args, "--token", "s3cret").exit_code == 0
    assert "s3cret" not in server.log.read_text()
    assert "ERROR" not in server.log.read_text()


def test_cross_origin_request_without_token_gets_403(server):
    for headers in (
        {"Origin": "https://page.example"},
        {"Origin": "null"},
        {"Host": "page.example"},
    ):
        assert server.http.get("/model", headers=headers).status_code == 403
    assert get_handshake_status(server, headers={"Origin": "https://page.example"}) == 403
    assert server.http.get("/model", headers={"Origin": server.url}).status_code == 200


@pytest.mark.parametrize(
    "header", ["X-Forwarded-For", "Forwarded", "Via", "X-Real-IP", "X-Forwarded-Host", "Referer"]
)
def test_proxied_request_without_token_gets_403(server, header):
    reply = server.http.get("/incidents", headers={header: "https://page.example/"})
    assert (reply.status_code, "MOCODAD_TOKEN" in reply.text) == (403, True)
    assert get_handshake_status(server, headers={header: "https://page.example/"}) == 403


def test_http_1_0_without_token_gets_403(server):
    url = server.http.base_url
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall(b"GET /incidents HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n")
        assert b" 403 " in connection.recv(100)


def test_link_from_another_site_opens_dashboard(server):
    assert server.http.get("/", headers={"Referer": "https://ntfy.example/"}).status_code == 200
    assert server.http.get("/incidents", headers={"Referer": f"{server.url}/"}).status_code == 200
