import contextlib
import os
import shutil
import socket
from pathlib import Path

import pytest

from crowdnms import _core

with contextlib.suppress(ImportError):  # the GPU tests run without it
    from hypothesis import HealthCheck, Phase, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=int(os.environ.get("CROWDNMS_EXAMPLES", 100)),
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],  # a scene comes from a seed, which does not shrink
    )
    settings.load_profile("seeded")

try:
    import torch
except ImportError:
    torch = None
else:
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
    if torch.__version__ < "2.10":  # from then on, fullgraph=True implies it
        os.environ["TORCHDYNAMO_CAPTURE_DYNAMIC_OUTPUT_SHAPE_OPS"] = "1"
    if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
        torch.set_num_threads(1)
        os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(params=_core.instruction_sets())
def instruction_set(request):
    _core.use_instruction_set(request.param)
    yield
    _core.use_instruction_set(_core.instruction_sets()[-1])


@pytest.fixture
def tune_kernels(monkeypatch):
    """A function that changes the Triton backend's sizes for this test."""
    pytest.importorskip("triton")
    from crowdnms.kernels import launch

    def change(**changes):
        monkeypatch.setattr(launch, "tuning", launch.Tuning(**changes))

    return change


@pytest.fixture(scope="session")
def real_data():
    """Real labels and detections. Their terms keep them out of the repository."""
    folder = Path(os.environ.get("CROWDNMS_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("CROWDNMS_DATA names no folder of real data")
    return folder


@pytest.fixture
def contained_ultralytics(monkeypatch, tmp_path_factory):
    """It would go online, write settings and replace PIL's `open` for later tests."""
    image, matplotlib = pytest.importorskip("PIL.Image"), pytest.importorskip("matplotlib")
    settings = tmp_path_factory.getbasetemp() / "Ultralytics"  # read once, on import
    settings.mkdir(exist_ok=True)
    font = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    shutil.copy(font, settings / "Arial.ttf")  # or `val` downloads one, even when offline
    monkeypatch.setenv("YOLO_OFFLINE", "true")
    monkeypatch.setenv("YOLO_AUTOINSTALL", "false")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(settings.parent))
    monkeypatch.setattr(image, "open", image.open)

    def refuse(*arguments, **_):  # pytest's failure is no Exception, so nothing swallows it
        pytest.fail(f"a test tried to go online: {arguments}")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
