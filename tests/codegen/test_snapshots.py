"""The printed C of six real architectures, held against stored copies.

A change that is meant to alter it rewrites those with `pytest --update-snapshots`, and its diff is then reviewed.
"""

from importlib import metadata

import pytest
from support import TESTS

import ggml_nd as nd
from ggml_nd.shapes import conditions, size

torch = pytest.importorskip("torch")
# Another release of one of these may write the same model in other ops. .ci/run installs exactly these.
LIBRARIES = {"torch": "2.13.0", "transformers": "5.27.1", "timm": "1.0.32", "diffusers": "0.43.0"}
ZOO = pytest.importorskip("zoo").ZOO
# For each model, the axes of each input that stay open.
OPEN_AXES = {
    "swin": [],
    "dit": [],
    "convnext": [(0, 2, 3)],
    "wav2vec2": [(0, 1)],
    "llama_gqa": [(0, 1)],
    "t5": [(0, 1), (0, 1)],
}


@pytest.mark.parametrize("name", OPEN_AXES)
def test_printed_c_is_as_stored(name, tmp_path, request):
    for library, version in LIBRARIES.items():
        pytest.importorskip(library)
        if metadata.version(library).partition("+")[0] != version:
            pytest.skip(f"the snapshots are for {library} {version}")
    # A cached sum keeps the order of terms that an earlier test gave it.
    for cached in (size._multiply_out, size.exact_divide, conditions.joined):
        cached.cache_clear()
    model, example = ZOO[name]()
    shapes = torch.export.ShapesCollection()
    for x, axes in zip(example, OPEN_AXES[name]):
        shapes[x] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    nd.from_torch(model, example, shapes).save(tmp_path, name=name)
    for file in (f"{name}.h", f"{name}.c"):
        printed, stored = (tmp_path / file).read_text(), TESTS / "codegen" / "snapshots" / file
        if request.config.getoption("--update-snapshots"):
            stored.write_text(printed)
        assert printed == stored.read_text()
