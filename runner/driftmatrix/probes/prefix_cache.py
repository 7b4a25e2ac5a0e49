"""The request alone, cold and then on a warm prefix cache. Does a cache hit change the answer?"""

from dataclasses import replace

from driftmatrix.probes.subject import Answer, Subject


def probe(subject: Subject) -> Answer:
    caching = replace(subject.server, use_cache=True)
    # The second call fills the cache, and the third hits it.
    cold, _, warm = (
        dict(route.serve([subject.request]))[subject.request] for route in (subject.server, caching, caching)
    )
    tried = subject.tried("a warm cache", warm, cold)
    before, hit = (trace.served["cached_tokens"] if trace.served else None for trace in (cold, warm))
    if before or hit == 0:
        state = f"The cold request already had {before} cached tokens" if before else "The server reported no cache hit"
        return replace(tried.answer(f"{state}, so this is no evidence."), verdict="inconclusive")
    cached = "The server does not say whether its cache was hit" if hit is None else f"{hit} tokens came from the cache"
    if not tried.control.changed_bits:
        return tried.answer(f"{cached}; warm and cold are bit-equal.")
    effect = (
        "has the cold one's tokens"
        if (warm.tokens, warm.text) == (cold.tokens, cold.text)
        else "has other tokens than the cold one"
    )
    size = (
        "is beyond the floor"
        if tried.control.drifts
        else "is within the floor"
        if tried.verdict == "noise"
        else "cannot be judged"
    )
    return tried.answer(f"{cached}; the warm request {effect}, and {size}.")
