import pytest

from tests import tiny_checkpoints


@pytest.fixture(scope="session")
def marian_directory(tmp_path_factory):
    return tiny_checkpoints.save_marian(tmp_path_factory.mktemp("marian"))
