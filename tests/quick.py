"""`pytest --quick`: the search, `generate` and the tree on tiny models, with no download."""

from pathlib import Path

TESTS = Path(__file__).parent
QUICK = [
    TESTS / name
    for name in (
        "search",
        "constraints",
        "files",
        "tree/test_drawing.py",
        "test_trie.py",
        "runner/test_factory.py",
        "generation/test_constraints.py",
        "generation/test_inputs_and_outputs.py",
        "generation/test_options.py",
        "generation/test_processors.py",
        "generation/test_dispatch.py",
        "generation/test_texts.py",
    )
]
#: The fixtures that download a checkpoint.
DOWNLOADS = {"t5_small", "distilgpt2"}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the core tests, which need no network")


def pytest_ignore_collect(collection_path, config):
    is_selected = any(collection_path.is_relative_to(path) or path.is_relative_to(collection_path) for path in QUICK)
    return True if config.getoption("quick") and not is_selected else None


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        config.hook.pytest_deselected(items=[item for item in items if DOWNLOADS.intersection(item.fixturenames)])
        items[:] = [item for item in items if not DOWNLOADS.intersection(item.fixturenames)]
