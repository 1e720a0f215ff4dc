import subprocess
import sys
import tarfile
import zipfile

import pytest
from support import ROOT, run, tool


@pytest.mark.slow
def test_a_portable_wheel_from_the_sdist_works_outside_the_checkout(tmp_path):
    options = ["--outdir", tmp_path, "-Ccmake.define.GGML_ND_PORTABLE=ON"]
    options += [f"-Ccmake.define.CMAKE_{language}_FLAGS_RELEASE=-DNDEBUG" for language in ("C", "CXX")]  # builds sooner
    run([sys.executable, "-m", "build", "--sdist", *options, ROOT])
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as sdist:
        assert not any("ggml-cuda/" in name for name in sdist.getnames())
        sdist.extractall(tmp_path / "source", filter="data")
    (source,) = (tmp_path / "source").iterdir()
    (source / "vendor" / "ggml" / "fetch.cmake").unlink()  # so that it cannot download
    run([sys.executable, "-m", "build", "--wheel", *options, source])

    (wheel,) = tmp_path.glob("*-py3-none-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert b"MIT License" in archive.read("ggml_nd/runtime/lib/LICENSE.ggml")
    run([sys.executable, "-m", "venv", tmp_path / "venv"])
    run([tmp_path / "venv" / "bin" / "pip", "install", wheel])
    command = tmp_path / "venv" / "bin" / "ggml-nd"
    info = run([command, "info"], cwd=tmp_path)
    assert str(tmp_path / "venv") in info and "AVX" not in info
    assert "checked against NumPy" in run([command, "explain", "a (b c) d e -> e c a d b", "--native"], cwd=tmp_path)
    assert "ggml_nd_permute" in run([command, "header"], cwd=tmp_path)
    done = subprocess.run([command, "check", "-", "a -> a"], input="ggml_cont(c, x);", capture_output=True, text=True)
    assert done.returncode == 2 and ".[check]" in done.stderr


@pytest.mark.parametrize(
    ("option", "advice"),
    [("-DCMAKE_C_COMPILER=NOTFOUND", "apt install build-essential"), ("-DGGML_ND_SOURCE=/absent", "a ggml checkout")],
)
def test_the_build_says_what_is_missing(tmp_path, option, advice):
    done = subprocess.run([tool("cmake"), "-S", ROOT, "-B", tmp_path, option], capture_output=True, text=True)
    assert done.returncode != 0 and advice in " ".join(done.stderr.split())
