import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from mocodad.files import write_atomically
from tests.datasets import run_cli, write_stgnf

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs pipes and symbolic links")


@pytest.mark.parametrize(
    ("command", "expected_prefix"), [("score", b"clip,frame"), ("convert", b'{"camera"')]
)
@pytest.mark.parametrize("is_symlink", [False, True])
def test_output_pipe_is_not_replaced(scene, tmp_path, command, expected_prefix, is_symlink):
    pose_path, pipe = write_stgnf(tmp_path, scene.clip), tmp_path / "pipe"
    os.mkfifo(pipe)
    (tmp_path / "link").symlink_to(pipe)
    output_path = tmp_path / "link" if is_symlink else pipe
    with ThreadPoolExecutor() as pool:
        read_future = pool.submit(pipe.read_bytes)
        assert run_cli(command, pose_path, "-o", output_path).exit_code == 0
        assert read_future.result().startswith(expected_prefix)
    assert pipe.is_fifo()
    assert (tmp_path / "link").is_symlink()


@pytest.mark.parametrize("has_target", [False, True])
def test_atomic_write_replaces_symlink_target(tmp_path, has_target):
    (tmp_path / "models").mkdir()
    link, target = tmp_path / "current", tmp_path / "models" / "model"
    link.symlink_to(target)
    if has_target:
        target.write_text("old")
    write_atomically(link, b"new")
    assert (link.is_symlink(), target.read_text()) == (True, "new")


def test_output_symlink_loop_is_rejected(scene, tmp_path):
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    result = run_cli("score", write_stgnf(tmp_path, scene.clip), "-o", tmp_path / "loop")
    assert "symbolic links" in result.stderr
    assert (tmp_path / "loop").is_symlink()
