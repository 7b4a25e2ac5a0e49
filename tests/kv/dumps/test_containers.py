import io
import json
import random
import re
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from driftmatrix.errors import InputError
from driftmatrix.kv.dumps import numpy_files
from tests.kv.dumps.known_cache import IDS, SHAPE, TRUE, assert_true, named, opened, refusal


def arrays(tensors):
    return {name: tensor.numpy() for name, tensor in tensors.items()}


WRITERS = {
    "stack.npy": lambda path: np.save(path, TRUE.numpy()),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(TRUE.numpy())),
    "big-endian.npy": lambda path: np.save(path, TRUE.numpy().astype(">f4")),
    "named.npz": lambda path: np.savez(path, **arrays(named(TRUE, "k{}", "v{}")), note="x", other=np.array([{}])),
    "unnamed.npz": lambda path: np.savez(path, *TRUE.numpy()),
    "stacks.npz": lambda path: np.savez(path, K=TRUE[:, 0].numpy(), V=TRUE[:, 1].numpy()),
    "deflated.npz": lambda path: np.savez_compressed(path, **arrays(named(TRUE))),
    "deflated-stack.npz": lambda path: np.savez_compressed(path, kv=TRUE.numpy()),
    "deflated-fortran.npz": lambda path: np.savez_compressed(path, kv=np.asfortranarray(TRUE.numpy())),
    "onnx.safetensors": lambda path: save_file(named(TRUE, "past_key_values.{}.key", "past_key_values.{}.value"), path),
    "numbers.safetensors": lambda path: save_file(
        named(TRUE, "fp32.rank0.cache_k_l{}", "fp32.rank0.cache_v_l{}"), path
    ),
    "stack.safetensors": lambda path: save_file({"kv_cache": TRUE, "hidden": torch.zeros(7, 30)}, path),
    "stack.pt": lambda path: torch.save(torch.nn.Parameter(TRUE), path),
    "pairs.pt": lambda path: torch.save(tuple((key, value, None) for key, value in TRUE), path),
    "list.pt": lambda path: torch.save(list(TRUE), path),
    "nested.pt": lambda path: torch.save({"past_key_values": [[key, value] for key, value in TRUE], "step": 1}, path),
    "dicts.pt": lambda path: torch.save({n + 1: {"v": layer[1], "k": layer[0]} for n, layer in enumerate(TRUE)}, path),
    "lists.pt": lambda path: torch.save({"key_cache": list(TRUE[:, 0]), "value_cache": list(TRUE[:, 1])}, path),
}


@pytest.fixture
def dense(tmp_path):
    (tmp_path / "ids.txt").write_text(" ".join(map(str, IDS)))
    return {"layout": "dense", "ids": str(tmp_path / "ids.txt")}


@pytest.mark.parametrize("name", WRITERS)
def test_each_container_and_naming_gives_the_same_cache(tmp_path, dense, name):
    WRITERS[name](tmp_path / name)
    dump = opened((tmp_path / name).rename(tmp_path / "덤프 1.bin"), **dense)
    assert torch.equal(dump.kv[9][1], TRUE[9, 1])
    dump.kv[2][0].zero_()  # a copy: neither the file nor a later read changes
    assert_true(dump)
    if Path("/proc/self/maps").exists():
        kept = dump.kv[0]
        assert str(tmp_path) not in Path("/proc/self/maps").read_text(), kept


@pytest.mark.parametrize("name", ["stack.npy", "named.npz", "deflated-stack.npz", "onnx.safetensors", "pairs.pt"])
def test_a_damaged_file_raises_nothing_but_a_refusal(tmp_path, dense, name):
    WRITERS[name](path := tmp_path / name)
    whole, chance = path.read_bytes(), random.Random(0)
    for kept in (0, 5, 60, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:kept])
        assert str(path) in refusal(path, **dense)
    for _ in range(20):
        data = bytearray(whole)
        data[chance.randrange(-300, 300)] = chance.randrange(256)
        path.write_bytes(data)
        try:
            opened(path, **dense).kv[-1]
        except InputError as error:
            assert str(path) in str(error)


def test_a_folder_of_arrays_may_hold_its_own_ids(tmp_path):
    for name, array in arrays(named(TRUE, "layer_{}_k", "layer_{}_v") | {"input_ids": torch.tensor(IDS)}).items():
        np.save(tmp_path / name, array)
    assert_true(opened(tmp_path, layout="dense"))


def test_a_folder_of_whole_caches_is_not_taken_for_one(tmp_path):
    for name in ("a", "b"):
        save_file(named(TRUE) | {"input_ids": torch.tensor(IDS)}, tmp_path / f"{name}.safetensors")
    assert "/*.safetensors" in refusal(tmp_path)


@pytest.mark.parametrize("layers", [1, 2])
def test_the_layer_comes_first_even_where_there_are_two(tmp_path, dense, layers):
    for held in (TRUE[:layers], [tuple(layer) for layer in TRUE[:layers]], list(TRUE[:layers]), named(TRUE[:layers])):
        torch.save(held, tmp_path / "kv.pt")
        assert_true(opened(tmp_path / "kv.pt", replace(SHAPE, layers=layers), **dense), true=TRUE[:layers])


@pytest.mark.parametrize("raw", ["uint16", "int16", "V2"])
@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_raw_bits_need_their_dtype_said(tmp_path, dense, raw, name, dtype):
    np.save(path := tmp_path / "kv.npy", TRUE.to(dtype).view(torch.int16).numpy().view(raw))
    assert "kv.dtype=bf16 or kv.dtype=fp16" in refusal(path, **dense)
    assert_true(opened(path, dtype=name, **dense), true=TRUE.to(dtype))


@pytest.mark.parametrize(
    ("held", "said"),
    [
        (named(TRUE[:10]), r"holds 10 arrays .*none for layer 10.*the model has 11 layers"),
        (TRUE.transpose(0, 1), "stack the layers on its first axis"),
        ({2 * number: layer for number, layer in enumerate(TRUE)}, r"numbered \[0, 2, 4"),
        (list(TRUE.flatten(0, 1)), "holds 22 arrays"),
        ((list(TRUE[:, 0]), list(TRUE[:, 1])), "Put the layer first"),
        ({"keys": TRUE[:, 0]}, "cannot find both K and V"),
        (named(TRUE) | named(TRUE, "before_rope.{}.k", "x{}"), "could be the cache"),
        ({"kv": TRUE, "a": {"ids": IDS}, "b": {"ids": IDS}}, "could be the ids"),
        ({"kv": TRUE[:, :, :, :1].expand(-1, -1, -1, 10**9, -1)}, "more than the file's"),
        ({"kv": TRUE, "path": Path("x")}, "holds pathlib.*a pickle can run code"),
        ([[[[[[[[[TRUE]]]]]]]]], "limit of 8 levels"),
        ("text", "among no arrays"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_contents_that_are_unclear_are_refused(tmp_path, dense, held, said):
    torch.save(held, tmp_path / "kv.pt")
    assert re.search(said, refusal(tmp_path / "kv.pt", **dense))


def test_a_numpy_headers_size_is_not_believed(tmp_path, dense):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (11, 2, 3, 10**12, 10)}
    )
    (tmp_path / "kv.npy").write_bytes(header.getvalue() + bytes(64))
    with zipfile.ZipFile(tmp_path / "kv.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(tmp_path / "kv.npy", "kv.npy")
    for name in ("kv.npy", "kv.npz"):
        assert "2,640,000,000,000,000 bytes, and 64 follow" in refusal(tmp_path / name, **dense)


def test_a_compressed_layer_is_inflated_only_within_the_limit(tmp_path, dense, monkeypatch):
    WRITERS["deflated-stack.npz"](path := tmp_path / "kv.npz")
    monkeypatch.setattr(numpy_files, "MAX_INFLATED_BYTES", TRUE[0].nbytes)
    assert_true(opened(path, **dense))
    monkeypatch.setattr(numpy_files, "MAX_INFLATED_BYTES", TRUE[0].nbytes - 1)
    assert "uncompressed" in refusal(path, **dense)


def test_a_changed_value_fails_an_archives_checksum(tmp_path, dense):
    WRITERS["stacks.npz"](path := tmp_path / "kv.npz")
    path.write_bytes(path.read_bytes().replace(TRUE[10, 1, 2, 5].numpy().tobytes(), bytes(40)))
    assert "CRC" in refusal(path, **dense)


def test_a_pt_that_was_zipped_again_is_not_mapped_as_garbage(tmp_path, dense):
    torch.save(TRUE, tmp_path / "kv.pt")
    with zipfile.ZipFile(tmp_path / "kv.pt") as old, zipfile.ZipFile(tmp_path / "new.pt", "w", 8) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert "was compressed" in refusal(tmp_path / "new.pt", **dense)


def test_a_pt_from_before_torch_1_6_is_refused(tmp_path, dense):
    torch.save(list(TRUE), tmp_path / "kv.pt", _use_new_zipfile_serialization=False)
    assert "before torch 1.6" in refusal(tmp_path / "kv.pt", **dense)


ID_FILES = {
    "list.json": lambda path: path.write_text(json.dumps([IDS]), "utf-16"),
    "object.json": lambda path: path.write_text(json.dumps({"Input_IDs": IDS, "text": "x"}), "utf-8-sig"),
    "commas.txt": lambda path: path.write_text(", ".join(map(str, IDS)) + "\r\n\r\n"),
    "savetxt.txt": lambda path: np.savetxt(path, IDS),
    "ids.npy": lambda path: np.save(path, np.array([IDS], np.uint16)),
    "tensor.pt": lambda path: torch.save(torch.tensor(IDS, dtype=torch.int32), path),
    "list.pt": lambda path: torch.save(list(IDS), path),
    "ids.safetensors": lambda path: save_file({"input_ids": torch.tensor(IDS), "other": torch.tensor([1])}, path),
}


@pytest.mark.parametrize("name", ID_FILES)
def test_token_ids_come_from_a_file_of_any_kind(tmp_path, name):
    np.save(tmp_path / "kv.npy", TRUE.numpy())
    ID_FILES[name](tmp_path / name)
    assert opened(tmp_path / "kv.npy", layout="dense", ids=str(tmp_path / name)).ids == IDS


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("1\n2\nthree", "line 3: 'three' is not a whole number"),
        ("0,9\n1,0\n", "could be one list, a batch or a table"),
        ("[1, 2.5]", "2.5 is not a whole number"),
        ("[[1], [2]]", "kv.row"),
        ('{"output": [1]}', "no input_ids among the keys"),
        ("[" * 100_000, "not JSON"),
        ("", "empty"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_id_file_is_named(tmp_path, text, said):
    np.save(tmp_path / "kv.npy", TRUE.numpy())
    (tmp_path / "ids.txt").write_text(text)
    message = refusal(tmp_path / "kv.npy", layout="dense", ids=str(tmp_path / "ids.txt"))
    assert "ids.txt" in message
    assert said in message
