import pytest
from hypothesis import settings

from ggml_nd.cli.main import main

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where tests/runtime/test_devices.py runs; see `ggml-nd info`")
    parser.addoption("--update-snapshots", action="store_true", help="store the C that is printed now")


@pytest.fixture
def device(request):
    return request.config.getoption("--device")


@pytest.fixture
def cli(capsys):
    """Runs the command in this process, and gives its exit status, output and errors."""

    def run(*words):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def check(cli, tmp_path):
    """Runs `check` on some code, and gives its exit status and all that it printed."""

    def run(code, *words):
        (tmp_path / "port.cpp").write_bytes(code.encode())
        status, output, errors = cli("check", tmp_path / "port.cpp", *words)
        return status, output + errors

    return run
