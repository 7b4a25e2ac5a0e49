"""The runs whose output the manual shows, on SmolLM2."""

import pytest

from tests.cells import ROOT
from tests.docs.pages import blocks, commands, run, shows
from tests.llama_server import serving


@pytest.mark.llama
def test_the_readmes_bug_is_found_in_a_real_server(tmp_path):
    with serving("f16", flags=["--rope-freq-base", 10000]) as url:
        done = run(commands("README.md")[0], tmp_path, {"http://127.0.0.1:8080": url})
    assert shows(done.stdout, blocks("README.md", "")[0]), done.stdout


@pytest.mark.engines
def test_the_readmes_first_run_passes(tmp_path):
    (command,) = [line for line in commands("README.md") if line.startswith("make run")]
    assert run(f"ARGS=out={tmp_path} {command}", ROOT).stdout.count("PASSED") == 1


@pytest.mark.engines
def test_the_walkthrough_finds_the_module_and_proves_the_fix(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    _, found, _, tested, *_, compared = [run(line, tmp_path) for line in commands("docs/walkthrough.md")]
    assert shows(found.stdout, blocks("docs/walkthrough.md", "")[0]), found.stdout
    assert "times the tolerance" in tested.stderr and "1 better" in compared.stdout
