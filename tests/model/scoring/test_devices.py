"""Unusable GPUs. The mocks reproduce torch's warnings and errors on such machines."""

import warnings

import pytest
import torch

from mocodad.errors import MocodadError
from mocodad.scoring import detector, runner
from mocodad.scoring.detector import Detector
from mocodad.scoring.devices import select_device
from tests.datasets import run_cli


def mock_outdated_driver(monkeypatch):
    def is_available():
        warnings.warn("CUDA initialization: The NVIDIA driver is too old.\nMore.", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    return "driver is too old"


def mock_unsupported_gpu(monkeypatch):
    def raise_kernel_error(*_, device):
        raise RuntimeError("CUDA error: no kernel image is available\nFor debugging…")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", raise_kernel_error)
    return "no kernel image"


@pytest.mark.parametrize("mock_gpu", [mock_outdated_driver, mock_unsupported_gpu])
def test_unusable_gpu_warns_with_auto_and_raises_with_cuda(mock_gpu, monkeypatch, caplog):
    reason = mock_gpu(monkeypatch)
    assert select_device("auto").type == "cpu"
    [message] = caplog.messages
    assert reason in message
    with pytest.raises(MocodadError, match=rf"^.*cannot use cuda: .*{reason}.*\Z"):
        select_device("cuda")


def test_auto_without_gpu_logs_nothing(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert (select_device("auto").type, caplog.messages) == ("cpu", [])


def test_gpu_out_of_memory_falls_back_or_exits_with_one_line(
    starter, monkeypatch, caplog, tmp_path
):
    original_runner_class = runner.ModelRunner

    def create_runner(checkpoint, device, *options, **keywords):
        if device.type == "cuda":
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB.\nMore.")
        return original_runner_class(checkpoint, device, *options, **keywords)

    monkeypatch.setattr(detector, "select_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(runner, "has_triton_support", lambda device: device.type == "cuda")
    monkeypatch.setattr(runner, "ModelRunner", create_runner)
    assert Detector(starter).device.type == "cpu"
    assert "out of memory" in caplog.text
    result = run_cli("score", tmp_path, "--device", "cuda")
    [line] = result.stderr.splitlines()
    assert (result.exit_code, "the GPU is out of memory" in line) == (1, True)
