import subprocess
import sys
import textwrap

import pytest

# These run under horovodrun, started by test_on_ranks.py.
collect_ignore = ["on_ranks"]


@pytest.fixture
def launch(tmp_path):
    """Starts a Python script under horovodrun, with stderr merged into stdout."""
    started = []

    def launch(ranks, source, **options):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(source))
        command = ["horovodrun", "-np", str(ranks), sys.executable, str(script)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        started.append(
            subprocess.Popen(command, text=True, errors="replace", cwd=tmp_path, **pipes, **options)
        )
        return started[-1]

    yield launch
    for process in started:
        process.kill()
        process.wait()
        process.stdout.close()


@pytest.fixture
def run(launch):
    def run(ranks, source, **options):
        process = launch(ranks, source, **options)
        output, _ = process.communicate()
        return process.returncode, output

    return run
