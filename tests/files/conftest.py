import gzip

import pytest


@pytest.fixture
def write_file(tmp_path):
    def write(name, content, encoding="utf-8"):
        data = content.encode(encoding) if isinstance(content, str) else content
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        return tmp_path / name

    return write
