"""Live's cache goes through a KV file and both importers into the same decoder. Did it arrive intact?"""

import tempfile
from pathlib import Path

from driftmatrix.judge.judgement import same_trace
from driftmatrix.kv.file import read_kv_file, write_kv_file
from driftmatrix.kv.lanes import read_back
from driftmatrix.probes.subject import Answer, Subject
from driftmatrix.records.types import Readback
from driftmatrix.routes.decoder import Job
from driftmatrix.trace import Prefilled


def probe(subject: Subject) -> Answer:
    route, request, produced = subject.built_in.varied(subject.cell.alone()), subject.request, subject.produced
    with tempfile.TemporaryDirectory(dir=route.workshop.out, prefix=".importers-") as folder:
        path = Path(folder, "kv.safetensors")
        write_kv_file(path, produced.kv, request.ids, produced.logits, route.cell.model)
        dump = read_kv_file(path, route.workshop.weights.shape, route.cell.model)
        job = Job(request, Prefilled(dump.kv, dump.last_logits))
        direct, paged = (dict(route.decoder([request], direct=kind).run([job]))[request] for kind in (True, False))
        counts = [read_back(produced.kv, trace.kv or []) for trace in (direct, paged)]
        equal, tried = same_trace(direct, paged), subject.tried("paged", paged, direct)
    readback: Readback = {"exact": sum(c["exact"] for c in counts), "total": sum(c["total"] for c in counts)}
    text = (
        f"Decode logits are {'' if equal else 'not '}bit-equal between the direct and the paged importer, "
        f"and {readback['exact']}/{readback['total']} readbacks of the request are exact."
    )
    intact = readback["exact"] == readback["total"]
    verdict = "exact" if intact and equal else tried.verdict if intact and tried.verdict != "exact" else "drift"
    return Answer(text, verdict, not equal, readback=readback)
