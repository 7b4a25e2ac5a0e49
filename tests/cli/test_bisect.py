import subprocess

import pytest

from tests.cells import COMMAND, ROOT, cli


@pytest.mark.slow(inline=True)
def test_only_what_could_not_be_checked_is_skipped(tiny, tmp_path):
    keys = ["-m", f"model={tiny()}", "input=8", "output=2", "requests=1", "out=run"]
    (tmp_path / "broken.py").write_text("raise ImportError('no driver')")
    for more, codes in (([], (0, 0)), (["engine=broken.py:Engine"], (3, 125)), (["engine=gone.py:Engine"], (2, 125))):
        runs = [cli(*keys, *more, *flag, cwd=tmp_path) for flag in ([], ["--bisect"])]
        assert tuple(run.returncode for run in runs) == codes and "Resuming" not in runs[1].stderr


@pytest.mark.slow
def test_git_finds_the_faulty_commit_past_one_that_cannot_be_checked(tiny, tmp_path):
    def git(*words):
        settings = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.run(
            ["git", *settings, *words], cwd=tmp_path, capture_output=True, text=True, check=True
        ).stdout

    healthy = (ROOT / "examples" / "engine.py").read_text()
    wrong = healthy + "\nown = Engine.generate\n"
    wrong += "Engine.generate = lambda self, prompts, steps: own(self, [ids[::-1] for ids in prompts], steps)\n"
    git("init", "-q")
    for name, text in {
        "first": healthy,
        "tidy": healthy,
        "broken": "import a_driver",
        "mended": healthy,
        "fault": wrong,
    }.items():
        (tmp_path / "engine.py").write_text(f"{text}\n# {name}\n")
        git("add", "engine.py")
        git("commit", "-qm", name)
    git("bisect", "start", "HEAD", "HEAD~4")
    keys = [f"model={tiny()}", "engine=engine.py:Engine", "input=16", "requests=1", "probes=[]", "activations=false"]
    git("bisect", "run", *COMMAND, "-m", "--bisect", *keys)
    assert git("log", "-1", "--format=%s", "refs/bisect/bad").strip() == "fault" and "skip" in git("bisect", "log")
