"""The record that one cell leaves. `record.v3.json` is its JSON Schema, and a test holds the two together.

A number that was not finite is stored as null, since JSON has no NaN.
"""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from driftmatrix.plan.names import Precision
from driftmatrix.verdict import Basis, Evidence, Gate, Stage, Verdict

Scalar = str | int | float | bool | None
Value = Scalar | list[str] | list[int]
CellValues = dict[str, Value]
"""Every axis of a cell under its config key, such as `width` or `prefill.device`."""
Parameters = dict[str, Any]
"""What was fitted or measured, for programs to read: `{"base": 10000.0, "model_base": 100000.0}`."""
Extensions = dict[str, Any]
"""Results of plug-ins: any JSON, under each plug-in's name."""


class Output(TypedDict):
    """What one route generated."""

    ids: list[int]  # empty where a server gave text alone
    pieces: list[str]  # each token decoded
    text: str
    eos_at: int | None  # index of the first end token
    asked: int
    returned: int
    prefill_seconds: list[float]  # one per repeat; empty where the route does not show it
    total_seconds: list[float]  # one per repeat: the first, then the warm ones


class Candidate(TypedDict):
    id: int
    piece: str
    value: float | None  # a logit; for a server's own list, a logprob


class Divergence(TypedDict):
    """The first position where live and the reference chose different tokens."""

    index: int
    before_eos: bool
    live_top: list[Candidate]
    reference_top: list[Candidate]
    oracle_top: list[Candidate]
    live_margin_steps: float | None  # how far live's token led the reference's, in steps of the dtype
    reference_margin_steps: float | None
    oracle_prefers: Literal["live", "reference", "neither"]


class RatioRecord(TypedDict):
    """Live's error over the floor. `low` to `high` is the range that chance allows, not a confidence interval."""

    name: Literal["logits", "position", "choice", "layer", "slot", "state"]
    ratio: float | None
    low: float | None
    high: float | None
    bound: float
    where: str


class Errors(TypedDict):
    """Against the oracle: relative RMS as a fraction, and mean KL in nats. Null where not seen."""

    key: float | None
    value: float | None
    last_logits: float | None
    kl: float | None


class KvMap(TypedDict):
    """Where the cache leaves the floor. Null marks values that are not finite."""

    positions: int  # prompt positions first, then any that the decoder wrote
    bin: int  # positions in one column
    sides: list[str]  # what the two tensors of a layer are: K and V, or for latent attention their stand-ins
    by_position: list[list[float | None]]  # [layer][column]: the worst slot ratio
    key_by_head: list[list[float | None]]  # [layer][head]: the layer ratio
    value_by_head: list[list[float | None]]


class StateRecord(TypedDict):
    """A state besides K and V, such as a recurrent one."""

    name: str  # such as `layers.3.recurrent`
    final: bool  # after the output, and not after the prompt
    ratio: float | None


class Repeats(TypedDict):
    count: int
    bit_equal: bool
    tokens_equal: bool


class Readback(TypedDict):
    """Imported tensors (a layer's K, or its V) whose every slot read back as it was sent."""

    exact: int
    total: int


class Served(TypedDict):
    """What a server said about a request."""

    retries: int
    prompt_tokens: int | None
    cached_tokens: int | None


class Cause(TypedDict):
    name: str  # a cause's name, or `unexplained`
    detail: str  # what was fitted, or where the error starts
    also: list[str]  # other causes that fit
    parameters: Parameters


class Operator(TypedDict):
    """A module whose output is wrong on live's own inputs."""

    path: str  # as transformers names it, such as `model.layers.11.mlp`; empty for the model as a whole
    ratio: float | None
    detail: str
    parameters: Parameters


class Match(TypedDict):
    """Where one of live's tensors was found to belong. `{n}` stands for a layer's number."""

    name: str  # live's own
    site: str  # a module's path, alone for its output or with a port such as `:input`
    by: dict[str, int]  # how many tensors were placed by `map`, `name`, `value`, `pattern` or `effect`


class Unmatched(TypedDict):
    name: str
    count: int
    reason: str


class ModuleReading(TypedDict):
    role: int  # an index into `roles`
    layer: int | None  # null outside the layers
    ratio: float | None  # over the local floor: at a typical wrong token, or if there is none, at a typical token
    wrong: bool


class Modules(TypedDict):
    """Each tensor that live showed inside the model, judged on live's own inputs."""

    layers: int
    roles: list[str]  # the sites' names, with `{n}` for the layer
    readings: list[ModuleReading]
    matched: list[Match]
    unmatched: list[Unmatched]


class PictureRecord(TypedDict):
    name: str
    width: int
    height: int
    preview: str  # a data URL of a small copy
    data: str | None  # a data URL of the file itself, in a cell that does not pass


class RequestRecord(TypedDict):
    name: str
    prompt_ids: list[int]
    prompt_text: str
    expect: str | None
    verdict: Verdict
    finding: str
    evidence: list[Evidence]
    first_difference: int | None
    tokens_equal: bool | None  # null where nothing was compared
    stage: Stage | None
    other_stages: list[Stage]
    cause: Cause | None
    live: Output
    reference: Output
    oracle_first_token: int | None
    divergence: Divergence | None
    ratios: list[RatioRecord]
    errors: Errors
    floor: Errors
    step_error: list[float | None]  # RMS logit (or logprob) error at each output position
    step_floor: list[float | None]
    kv_map: KvMap | None
    states: list[StateRecord]
    repeats: Repeats
    timings_comparable: bool  # false where the two routes generated different tokens
    readback: Readback | None
    served: Served | None
    kv_file: str | None  # relative to the run's folder
    rounding: str | None  # the other stock way to compute the model that set the floor, if the reference's did not
    statements: list[Parameters]  # the finding as data: each has its `kind` and its values
    first_logprobs: list[dict[str, float]]  # a server's best few at its first steps, by token id, to know it again
    sampler: Parameters | None  # null for greedy decoding
    trace_files: list[str]  # relative to the run's folder
    operators: list[Operator]
    modules: Modules | None  # null unless this request's activations were judged
    pictures: NotRequired[list[PictureRecord]]
    chat: NotRequired[Parameters]  # for a chat with pictures or tools: its messages, tools and options
    extensions: Extensions


class ProbeAnswer(TypedDict):
    """One probe's answer for one request."""

    request: str
    verdict: Verdict
    answer: str
    first_difference: int | None
    changed_bits: bool | None
    table: list[list[Scalar]]  # the figures behind the answer: a header row, then rows; or empty
    readback: Readback | None
    parameters: Parameters


class ProbeRecord(TypedDict):
    probe: str
    verdict: Verdict
    first_difference: int | None
    answer: str
    requests: list[ProbeAnswer]


class Provenance(TypedDict):
    revision: str | None
    packages: dict[str, str]
    python: str
    system: str
    cpu: str
    devices: dict[str, str]  # by role: producer, decoder, reference
    threads: int | None
    precision: dict[str, str]  # effective, by role: producer, decoder, reference, floor, oracle
    server: dict[str, str]


class Seconds(TypedDict):
    total: float
    live: float


class Judged(TypedDict):
    """The precision whose rounding live was allowed, and how that was known."""

    precision: Precision
    basis: Basis


class Sharpness(TypedDict):
    """The smallest fault of a standard kind that the evidence of a pass would have shown."""

    fault: Literal["attention_scale", "logit_scale"]  # all attention scores, or the logits, times 1 + `size`
    size: float


class EdgeRecord(TypedDict):
    """A length past which the model computes in another way."""

    name: str  # its key in config.json, where it has one
    length: int  # in tokens
    reached: bool


class BatchShare(TypedDict):
    """A part of a batch of rollouts. Its figures are means of absolute values over its scored tokens, in nats."""

    by: str  # `all`, `position` in the output, `length`, `step` or `version`
    label: str
    tokens: int
    error: float | None  # of this side's logprobs, against the oracle
    floor: float | None
    mismatch: float | None  # between the two sides; null if the file has only one


class MismatchFigure(TypedDict):
    """A figure that an RL framework prints for the mismatch between the two sides."""

    name: str
    framework: str
    limit: float | None  # the framework's own
    measured: float | None
    rounding: dict[str, float | None]  # what rounding alone would give, by precision


class BatchRecord(TypedDict):
    """One side of a batch of RL rollouts."""

    temperature: float  # with `top_k` and `top_p`, the settings that its logprobs come after
    top_k: int | None
    top_p: float
    shares: list[BatchShare]
    figures: list[MismatchFigure]


class Heading(TypedDict):
    schema_version: Literal[3]
    id: str  # a hash of `cell`
    fingerprint: str  # a hash of the weights, prompts and files that the cell read
    finished: str  # UTC, ISO 8601
    cell: CellValues
    rerun: str  # the shell command that runs just this cell


class Record(Heading):
    not_applied: list[str]  # keys of `cell` that this route cannot honour, and so were not tested
    verdict: Verdict
    finding: str  # for `error`, the reason
    brief: str  # the finding without its details, for a terminal
    leader: int | None  # the index in `requests` of the one that the finding is about
    evidence: list[Evidence]
    weak: bool  # ids or text alone
    first_difference: int | None
    tokens_equal: bool | None
    stage: Stage | None
    other_stages: list[Stage]
    cause: str | None
    operator: str | None  # the path of the smallest module that the evidence convicts
    suspects: NotRequired[list[str]]  # the paths that the evidence points to, the likeliest first
    judged: Judged | None  # null where nothing was compared, and in a record from before version 3
    sharpness: Sharpness | None
    edges: list[EdgeRecord]
    requests_read: int  # of a large log, `requests` has only the worst
    requests: list[RequestRecord]
    probes: list[ProbeRecord]
    provenance: Provenance
    seconds: Seconds
    extensions: Extensions
    batch: NotRequired[BatchRecord | None]
    saw_pictures: NotRequired[bool | None]  # whether any request had a picture; null for a model that takes none


class PlannedCell(TypedDict):
    id: str
    fingerprint: str
    cell: CellValues


class PlanFile(TypedDict):
    """`plan.json`, written before any cell runs, so that a cell without a record is known to be missing."""

    schema_version: Literal[2]
    name: str
    gate: Gate
    cells: list[PlannedCell]
    reused: list[str]  # ids of the cells whose records the latest run took over from an earlier one
