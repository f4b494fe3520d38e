import gzip
import json

import pytest

from dbs_hf.cli import main


@pytest.fixture
def run_score(tmp_path, capsys):
    """Run `dbs-hf score` on files given as (name, content). Return its JSON, its table or its error message."""

    def write_file(name, content):
        if not isinstance(content, bytes):
            content = (content if isinstance(content, str) else json.dumps(content, indent=1)).encode()
        (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        return str(tmp_path / name)

    def run_score(results, references, *options, baseline=None, table=False):
        files = [write_file(*file) for file in (results, baseline) if file]
        flags = [*options, *([] if table else ["--json"])]
        status = main(["score", *files, "--references", write_file(*references), *flags])
        out, error = capsys.readouterr()
        assert status in (0, 1), error
        return error if status else out if table else json.loads(out)

    return run_score
