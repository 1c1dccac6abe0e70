import gc
import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

# Each of the many processes that the tests start would otherwise compile all of our modules again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True, scope="session")
def private_compile_cache(tmp_path_factory):
    """One for the whole run. Each of xdist's workers has its own folder within the run's."""
    own = tmp_path_factory.getbasetemp()
    run = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AUTODEPLOY_CACHE", str(run / "compile-cache"))
        yield


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """What outlives a test file is mostly imported modules. Unless it is frozen, every full collection walks it."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a tiny checkpoint and its transformers model. Both are shared: change neither."""
    from tests.helpers import save_tiny

    made = {}

    def checkpoint(model_type, **overrides):
        key = repr((model_type, overrides))
        if key not in made:
            folder = tmp_path_factory.mktemp(model_type)
            made[key] = folder, save_tiny(folder, model_type, **overrides)
        return made[key]

    return checkpoint
