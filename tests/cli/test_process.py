"""Exit statuses, standard streams and signals of the command."""

import io
import json
import os
import signal
import subprocess
import sys
import threading

import pytest

from dbs_hf.cli import generate, main
from dbs_hf.errors import DataError


def run_python(*arguments, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], stderr=subprocess.PIPE, text=True, **options)


def test_help_does_not_import_torch():
    result = run_python("-X", "importtime", "-m", "dbs_hf", "generate", "--help", stdout=subprocess.PIPE, check=True)
    assert "--num-beams" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "dbs_hf.cli" in imported
    assert not imported & {"torch", "transformers", "numpy"}


def test_broken_pipe_leaves_stderr_empty(checkpoint_paths):
    reader, writer = os.pipe()
    os.close(reader)
    result = run_python(
        "-m", "dbs_hf", "generate", "a dog", "--model", checkpoint_paths["marian"], "--max-new-tokens=3", stdout=writer
    )
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, "")


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (KeyboardInterrupt(), 130, ""),
        (DataError("two\n  lines"), 1, "dbs-hf: error: two lines\n"),
        (
            ModuleNotFoundError("No module named 'av'", name="av"),
            1,
            f"dbs-hf: error: No module named 'av'. To read this file, install it: {sys.executable} -m pip install av\n",
        ),
        (
            ModuleNotFoundError("No module named 'datasets'", name="datasets"),
            1,
            "dbs-hf: error: No module named 'datasets'. "
            'The evaluation commands need the eval extra: pip install ".[eval]"\n',
        ),
    ],
)
def test_failures_end_without_a_traceback(run_command, monkeypatch, error, status, message):
    def raise_error(_):
        raise error

    monkeypatch.setattr(generate, "run", raise_error)
    assert run_command("text", "--model", "any") == (status, "", message)


@pytest.mark.parametrize(("package", "flag", "name"), [("av", "--audio", "a.wav"), ("pyarrow", "--input", "a.parquet")])
def test_missing_optional_reader_is_named(package, flag, name, tmp_path):
    (file := tmp_path / name).write_bytes(b"any")
    program = f"import sys; sys.modules[{package!r}] = None; from dbs_hf.cli import main; sys.exit(main())"
    result = run_python("-c", program, "generate", flag, file, "--model", "any")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert result.stderr.endswith(f"pip install {package}\n")


def test_a_bug_is_not_reported_as_bad_input(run_command, monkeypatch):
    monkeypatch.setattr("dbs_hf.cli.search_flags.DIVERSITY_OPTIONS", map(int, "x"))  # fails inside this package
    status, _, err = run_command("text", "--model", "any")
    assert (status, err.startswith("Traceback"), "dbs-hf: error" in err) == (70, True, False)


def test_value_error_in_the_forward_pass_is_an_internal_error(run_command, checkpoint_paths, monkeypatch):
    def raise_value_error(*args, **kwargs):
        raise ValueError("shape mismatch")

    monkeypatch.setattr("torch.nn.Embedding.forward", raise_value_error)
    status, _, err = run_command("text", "--model", checkpoint_paths["gpt2"])
    assert (status, err.splitlines()[-1]) == (70, "ValueError: shape mismatch")


def test_traceback_flag_prints_the_traceback_of_a_usage_error(run_command):
    status, _, err = run_command("text", "--model", "any", "--top-k", 2, "--traceback")
    assert (status, err.startswith("Traceback")) == (1, True)
    assert err.splitlines()[-1] == "dbs-hf: error: --top-k has no effect without --do-sample"


def test_a_legacy_code_page_gets_escapes_in_text_and_utf8_in_json(checkpoint_paths, monkeypatch):
    def capture_stdout(*arguments):
        monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="cp1252"))
        assert (
            main(["generate", "é猫", "--model", str(checkpoint_paths["gpt2"]), "--max-new-tokens=2", *arguments]) == 0
        )
        return sys.stdout.buffer.getvalue()

    assert capture_stdout().startswith(b"\xe9\\u732b")
    assert '"input": "é猫"'.encode() in capture_stdout("--json")
    monkeypatch.setattr(generate, "run", lambda _: print("λ"))  # as any other subcommand prints
    assert capture_stdout().strip() == b"\\u03bb"


def test_standard_input_is_streamed_and_continues_after_a_rejected_line(checkpoint_paths):
    arguments = [
        "generate",
        "--input",
        "-",
        "--json",
        "--model",
        checkpoint_paths["gpt2"],
        "-n",
        "2",
        "--max-new-tokens=3",
    ]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    # A shell starts a background job, as these tests may be, with Ctrl-C ignored, and children inherit that.
    pipes["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen([sys.executable, "-m", "dbs_hf", *arguments], encoding="utf-8", **pipes) as process:
        watchdog = threading.Timer(300, process.kill)
        watchdog.start()
        responses = []
        for line in ("a dog", "", "x" * 70, "a dog"):
            print(line, file=process.stdin, flush=True)
            responses.append(json.loads(process.stdout.readline()))
        process.send_signal(signal.SIGINT)  # while it waits for the next line
        status = process.wait()
        watchdog.cancel()
    assert [(each["line"], len(each["candidates"])) for each in responses] == [(1, 2), (2, 0), (3, 0), (4, 2)]
    assert "standard input, line 3 has 70 tokens" in responses[2]["error"]
    assert status == 130
