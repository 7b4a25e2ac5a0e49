"""The entry point. Each command imports only what it needs, so that the light ones answer at once."""

import argparse
import io
import json
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from driftmatrix.audit.text import visible
from driftmatrix.errors import InputError
from driftmatrix.secret import forget, known_secrets, secrets_in, struck
from driftmatrix.streams import forgiving_streams, quiet_libraries
from driftmatrix.verdict import BAD_INPUT, GATES, HOLDS, SKIP, UNCHECKED

HELP = """\
driftmatrix: is it rounding or a bug, and where?

  driftmatrix [MATRIX] [key=value ...]       run a matrix (default: quick) and print the audit
  driftmatrix -m key=a,b key=c,d ...         run just these axes over the defaults
  driftmatrix plan [MATRIX] [key=value ...]  list and check the cells; loads no weights
  driftmatrix plan --schema                  print the JSON Schema of a matrix file
  driftmatrix audit DIR... [--format F]      merge records: table, md, json, csv, junit, html
  driftmatrix check-model MODEL              can the dense graph serve this model?
  driftmatrix kv FILE... [key=value ...]     audit KV files made elsewhere
  driftmatrix traces FILE... [key=value ...] audit runs recorded elsewhere: trace files and logs
  driftmatrix repro DIR [CELL] [key=value ...]
                                             shrink a failing cell, and write a reproducer to out
                                             (also takes reruns=)
  driftmatrix selftest [key=value ...]       plant faults, and report how many the audit finds
                                             (also takes plant=, healthy=, faults=, kinds=, seed=)

MATRIX is a YAML file, or one of: {matrices}.
engine=FILE.py:NAME makes your own engine the route under test, and server=NAME server.url=URL a server.
A shell value replaces the matrix's axis of that name, and key=a,b makes it an axis.
--verbose prints every cell, key and finding in full.
Hydra's flags work too: --cfg job, --info, --config-dir, --hydra-help, hydra/launcher=joblib.

Exit codes: 0 the gate holds, 1 it does not, 2 bad input, 3 could not check.
With --bisect, for `git bisect run`, 2 and 3 become 125, which skips the commit.

Config groups:
{groups}

Keys and their defaults:
{config}"""


def _help() -> int:
    from driftmatrix.paths import bundled

    def stems(folder: Path) -> str:
        return ", ".join(sorted(path.stem for path in folder.glob("*.yaml")))

    conf = bundled("conf")
    groups = "\n".join(f"  {path.name}: {stems(path)}" for path in sorted(conf.iterdir()) if path.is_dir())
    text = (conf / "config.yaml").read_text(encoding="utf-8")
    keys = text[text.index("\nwidth:") + 1 : text.index("\nhydra:")]
    config = "\n".join(f"  {line}".rstrip() for line in keys.splitlines() if line != "  name: null")
    print(HELP.format(matrices=stems(bundled("matrices")), groups=groups, config=config))
    return HOLDS


def _run(words: Sequence[str]) -> int:
    from driftmatrix.cli.invocation import read_invocation
    from driftmatrix.cli.multirun import start

    invocation = read_invocation(words)
    return start(invocation, invocation.matrix)


def _files(command: str, marks: dict[str, list[bool]], words: Sequence[str]) -> int:
    from driftmatrix.cli.invocation import read_invocation
    from driftmatrix.cli.multirun import start

    invocation = read_invocation(words)
    if not invocation.names:
        raise InputError(f"{command} needs a file. Use: driftmatrix {command} FILE... [key=value ...]")
    return start(invocation, None, {"file": list(invocation.names), **marks})


def _plan(words: Sequence[str]) -> int:
    from driftmatrix.cli.invocation import read_invocation
    from driftmatrix.cli.output import show
    from driftmatrix.cli.planning import plan_and_place
    from driftmatrix.plan.listing import list_cells
    from driftmatrix.plan.matrix import matrix_schema
    from driftmatrix.sweep.run import check_cells
    from driftmatrix.sweep.worker import Worker

    if list(words) == ["--schema"]:
        show(json.dumps(matrix_schema(), indent=1) + "\n")
    else:
        invocation = read_invocation(words)
        plan, scheduled = plan_and_place(invocation, invocation.matrix)
        show(visible(list_cells(plan)))  # at once, since the checks that need transformers take seconds
        try:
            check_cells(plan, list(plan.cells), scheduled, fetches=False)
        finally:
            Worker.dismiss()
    return HOLDS


def _audit(words: Sequence[str]) -> int:
    from driftmatrix.audit.formats import FORMATS, render
    from driftmatrix.audit.merge import load_audit
    from driftmatrix.cli.output import has_colour, show
    from driftmatrix.paths import local

    parser = argparse.ArgumentParser("driftmatrix audit", description="Merge the records of one or many runs.")
    parser.add_argument("folders", metavar="DIR", nargs="+", type=local, help="a run's out folder")
    parser.add_argument("--format", choices=FORMATS, default="table", type=str.lower)
    parser.add_argument("--gate", choices=GATES, help="default: the strictest that any of the runs had")
    parser.add_argument("--baseline", metavar="OLD", type=local, help="list what changed since this run")
    parser.add_argument("--verbose", action="store_true", help="in the table: every cell, key and finding in full")
    options = ("gate=", "format=", "baseline=")  # spelt as the other commands' keys are
    given = parser.parse_intermixed_args([f"--{word}" if word.startswith(options) else word for word in words])
    audit = load_audit(given.folders, given.gate)
    if given.baseline:
        from driftmatrix.audit.baseline import compare, render_changes

        show(
            render_changes(compare(audit, load_audit([given.baseline], audit.gate)), given.format, colour=has_colour())
        )
    else:
        show(render(audit, given.format, colour=has_colour(), verbose=given.verbose))
    return audit.exit_code


def _check_model(words: Sequence[str]) -> int:
    from driftmatrix.checkpoint.dense import dense_spec
    from driftmatrix.checkpoint.locate import locate
    from driftmatrix.paths import bundled
    from driftmatrix.plan.plain_yaml import read_yaml

    parser = argparse.ArgumentParser("driftmatrix check-model", description="Can the dense graph serve this model?")
    parser.add_argument("model", metavar="MODEL", help="a preset, a Hugging Face id, a folder or its config.json")
    model = parser.parse_args(words).model.removeprefix("model=")
    presets = {path.stem: path for path in bundled("conf").glob("model/*.yaml")}
    model = read_yaml(presets[model]).plain()["id"] if model in presets else model
    spec = dense_spec(locate(model))
    extras = ", QKV bias" * spec.qkv_bias + ", Q and K norms" * spec.qk_norm
    print(
        f"The dense graph can serve {visible(model)}:\n"
        f"  {spec.family}, {spec.layers} layers, hidden size {spec.hidden}, "
        f"{spec.heads} query and {spec.kv_heads} KV heads of {spec.head_dim}, {spec.rope['rope_type']} RoPE{extras}"
    )
    return HOLDS


def _selftest(words: Sequence[str]) -> int:
    from driftmatrix.cli.selftest import selftest

    return selftest(words)


def _repro(words: Sequence[str]) -> int:
    from driftmatrix.cli.repro import repro

    return repro(words)


COMMANDS: dict[str, Callable[[Sequence[str]], int]] = {
    "plan": _plan,
    "audit": _audit,
    "check-model": _check_model,
    "kv": partial(_files, "kv", {}),
    "traces": partial(_files, "traces", {"recorded": [True]}),
    "repro": _repro,
    "selftest": _selftest,
}


def main(argv: Sequence[str] | None = None) -> int:
    try:
        with forgiving_streams(), quiet_libraries():
            words = list(sys.argv[1:] if argv is None else argv)
            return _bisecting(words) if "--bisect" in words else _dispatch(words)
    finally:
        forget()


def _bisecting(words: list[str]) -> int:
    """git reads every code from 1 to 127 as a bad commit, except the one that skips it.

    No cell is taken over from an earlier run, since a commit may change a library that no fingerprint covers.
    """
    from driftmatrix.sweep.fingerprint import AFRESH

    os.environ[AFRESH] = os.urandom(8).hex()
    try:
        code = _dispatch([word for word in words if word != "--bisect"])
    finally:
        del os.environ[AFRESH]
    return SKIP if code in (BAD_INPUT, UNCHECKED) else code


def _dispatch(words: list[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a redirected audit is UTF-8 whatever the locale
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    command = COMMANDS[words.pop(0)] if words and words[0] in COMMANDS else _run
    try:
        if ({"--help", "-h"} & {*words} or words == ["help"]) and command not in (_audit, _check_model):
            return _help()
        if words == ["--version"]:
            from importlib.metadata import version

            print(f"driftmatrix {version('driftmatrix')}")
            return HOLDS
        return command(words)
    except InputError as error:
        _fail(f"driftmatrix: {error}", words)
        return BAD_INPUT
    except OSError as error:  # a full disk, above all. Exit code 1 would claim that the gate failed
        _fail(f"driftmatrix: {error}", words)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
    except Exception:
        import traceback

        _fail(traceback.format_exc(), words)
    return UNCHECKED


def _fail(message: str, words: list[str]) -> None:
    """A message may quote a word of the command line that was refused before its secret was sealed."""
    typed = [secret for word in words for secret in secrets_in(*word.partition("=")[::2])]
    print(visible(struck(message, [*typed, *secrets_in("", words), *known_secrets()])), file=sys.stderr)
