"""Tells by their names which arrays are a layer's K and V, and which are ids, tables and the like."""

import re
from collections import defaultdict

from driftmatrix.errors import InputError
from driftmatrix.kv.dumps.stored import Contents, StoredArray

IDS = ("input_ids", "token_ids", "prompt_token_ids", "prompt_ids", "ids", "tokens")
TABLE = ("block_table", "block_tables", "block_ids", "page_table", "blocks")
SLOTS = ("slot_mapping", "slots")
MASK = ("attention_mask",)
LENGTH = ("length", "lengths", "valid_length", "seq_len", "seq_lens", "num_tokens")
LAST_LOGITS = ("last_logits",)
LOGITS = ("logits",)
COUNTS = ("tokens", "blocks", "slots")
"""A lone number under one of these names says how many, and is no list of one."""
ROLES = IDS + TABLE + SLOTS + MASK + LENGTH + LAST_LOGITS + LOGITS

StoredLayer = tuple[StoredArray] | tuple[StoredArray, StoredArray]
"""One array that holds both K and V, or one of each."""

_SIDE_WORDS = (
    {"k", "key", "keys", "kcache", "keycache"},
    {"v", "value", "values", "vcache", "valuecache"},
)
_CACHE_WORDS = {"kv", "kvcache", "cache", "caches", "past", "present"}
_NAMING = "Name them like layers.0.key and layers.0.value, or layers.0.kv for an array that holds both."


def role(name: str) -> str | None:
    """One of `ROLES`, by the last part of the name."""
    last = re.split(r"[./]", name.lower())[-1]
    return last if last in ROLES else None


def find(contents: Contents, names: tuple[str, ...]) -> StoredArray | None:
    """The array with the first of `names` that any has."""
    for name in names:
        found = [array for array in contents.arrays if role(array.name) == name and (array.shape or name not in COUNTS)]
        if len(found) > 1:
            raise InputError(f"{contents.path}: both {found[0]} and {found[1]} could be the {name}. Keep one.")
        if found:
            return found[0]
    return None


def find_layers(contents: Contents, count: int) -> list[StoredLayer]:
    """In numerical order. Wherever layers are stacked or nested, the layer comes first."""
    sides: dict[int | None, list[StoredArray]] = defaultdict(list)
    for array in contents.arrays:
        if len(array.shape) >= 2 and not role(array.name):
            sides[side(array.name)].append(array)
    if sides[0] and sides[1]:
        keys, values = (_in_order(contents, _one_series(contents, sides[index]), count) for index in (0, 1))
        return list(zip(keys, values, strict=True))
    if sides[0] or sides[1] or not sides[None]:
        raise InputError(f"{contents.path}: cannot find both K and V among {contents.listing()}. {_NAMING}")
    named = [array for array in sides[None] if _CACHE_WORDS & set(words(array.name))]
    series = _one_series(contents, named or sides[None])
    if _are_pairs(series):
        keys, values = ([array for array in series if _numbers(array)[-1] == index] for index in (0, 1))
        return list(zip(_in_order(contents, keys, count, -2), _in_order(contents, values, count, -2), strict=True))
    return [(array,) for array in _in_order(contents, series, count)]


def words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return re.findall(r"[a-z]+", re.sub(r"keys?[_.]?values?", "kv", spaced))


def side(name: str) -> int | None:
    found = [index for index, known in enumerate(_SIDE_WORDS) if known & set(words(name))]
    return found[0] if len(found) == 1 else None


def _numbers(array: StoredArray) -> list[int]:
    return [int(digits[:18]) for digits in re.findall(r"[0-9]+", array.name)]


def is_of_the_cache(name: str) -> bool:
    return bool(set(words(name)) & (_SIDE_WORDS[0] | _SIDE_WORDS[1] | _CACHE_WORDS))


def _one_series(contents: Contents, arrays: list[StoredArray]) -> list[StoredArray]:
    """`arrays`, whose names must differ in their numbers only."""
    patterns = {re.sub(r"[0-9]+", "0", array.name): array for array in reversed(arrays)}
    if len(patterns) > 1:
        first, second = list(patterns.values())[-2:]
        raise InputError(f"{contents.path}: both {second} and {first} could be the cache. Keep one series. {_NAMING}")
    return arrays


def _are_pairs(series: list[StoredArray]) -> bool:
    """As a list of `(k, v)` leaves them: named 0.0, 0.1, 1.0 and so on."""
    nested = all(re.search(r"(^|[^0-9])[0-9]+[./_][01]$", array.name) for array in series)
    return nested and {_numbers(array)[-1] for array in series} == {0, 1} and _not_layers(series)


def _not_layers(series: list[StoredArray]) -> bool:
    """In `rank0.0` and `rank0.1` the last number may be the layer: a pair needs a layer's number before it."""
    return len({_numbers(array)[-2] for array in series}) > 1 or series[0].name[0].isdigit()


def _in_order(
    contents: Contents, series: list[StoredArray], count: int, column: int | None = None
) -> list[StoredArray]:
    mend = f"the model has {count} layers. Check model=..., and give one request's cache with every layer."
    numbers = [_numbers(array) for array in series]
    if len(series) == 1 and column is None and not (count == 1 and numbers[0]):
        stack = series[0]
        if stack.shape[0] != count:
            raise InputError(f"{contents.path}: {stack} is taken to stack the layers on its first axis, but {mend}")
        return [stack.entry(index) for index in range(count)]
    if column is None:
        varying = [at for at, values in enumerate(zip(*numbers, strict=True)) if len(set(values)) > 1]
        if len(varying) > 1:
            raise InputError(
                f"{contents.path}: more than one number varies in names like {series[0].name[:80]}, so the layer is "
                "unclear. Put the layer first, and name the files of a split cache rank0, rank1 and so on. "
                f"{_NAMING}"
            )
        column = varying[0] if varying else -1
    layers = [row[column] if row else -1 for row in numbers]
    if len(series) != count:
        gap = next((f" (none for layer {layer})" for layer in range(count) if layer not in layers), "")
        raise InputError(f"{contents.path}: holds {len(series)} arrays like {series[0]}{gap}, but {mend}")
    if count > 1 and sorted(layers) not in (list(range(count)), list(range(1, count + 1))):
        raise InputError(f"{contents.path}: its layers are numbered {sorted(layers)}, but {mend}")
    return [series[layers.index(layer)] for layer in sorted(layers)]
