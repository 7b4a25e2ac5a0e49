"""Servers with LoRA adapters: a real llama-server, and fakes of the dialects that list adapters as models."""

from pathlib import Path

import pytest

from driftmatrix.checkpoint.locate import locate
from tests import rl
from tests.cells import SMOLLM2, audit, plain_pass
from tests.llama_server import serving
from tests.routes.tiny_server import audited, tiny_server


@pytest.mark.parametrize(("dialect", "field"), [("vllm", "model"), ("sglang", "lora_path")])
@pytest.mark.slow(inline=True)
def test_each_cell_asks_for_its_own_adapter_and_a_shared_cache_is_named(tiny, tmp_path, dialect, field):
    folders = {name: rl.save_adapter(tiny(), tmp_path / name, 0.02, seed) for seed, name in enumerate(("sql", "chat"))}
    models = {name: rl.adapted(tiny(), folder).get_base_model() for name, folder in folders.items()}
    with tiny_server(tiny(), dialect, adapters=list(folders)) as server:
        base, first = server.engine, {}

        def engine(ids, shares_its_cache=False):
            name = server.requests[-1].get(field)
            name = first.setdefault(tuple(ids[:16]), name) if shares_its_cache else name
            return plain_pass(models[name], ids)[0][-1].float().tolist() if name in models else base(ids)

        server.engine, keys = engine, {"workload": "prefix", "output": 16, "requests": 1, "input": 24}
        assert audited(tiny, server)["verdict"] == "noise"
        record = audited(tiny, server, adapter=folders["chat"], **keys)
        assert record["verdict"] == "noise" and "under the adapter sql first" in record["finding"]
        assert audited(tiny, server, adapter=folders["chat"], server_model="sql")["verdict"] == "drift"

        # The fake then answers a hit with the adapter that first saw the prompt.
        server.caches.clear()
        server.warm_engine = lambda ids: engine(ids, True)
        server.engine = lambda ids: engine(ids, True) and engine(ids)
        record = audited(tiny, server, adapter=folders["chat"], **keys)
        assert record["cause"] == "adapter" and "shared between adapters" in record["finding"]

        Path(folders["chat"]).rename(tmp_path / "latest")
        assert "Say which is adapter=" in audited(tiny, server, adapter=str(tmp_path / "latest"))["finding"]


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder, config = tmp_path_factory.mktemp("adapters"), locate(SMOLLM2).config
    made = {"first": {}, "second": {"seed": 1, "use_rslora": True, "lora_alpha": 8}}
    saved = {name: rl.save_adapter(SMOLLM2, folder / name, 0.02, **options) for name, options in made.items()}
    return {name: (own, rl.write_gguf_adapter(own, f"{own}.gguf", config)) for name, own in saved.items()}


def on_llama(url, **keys):
    return audit(SMOLLM2, server="llamacpp", server_url=url, **{"input": 32, "output": 16, "requests": 2, **keys})


@pytest.mark.llama
@pytest.mark.parametrize(("scale", "said"), [(1, None), (0, "without the adapter"), (0.6, "0.6 times its scale")])
def test_llama_cpp_with_one_adapter_is_tested_as_it_was_started(real, scale, said):
    adapter, file = real["first"]
    with serving("f16", flags=["--lora-scaled", f"{file}:{scale}"]) as url:
        record = on_llama(url, adapter=adapter)
        assert (record["verdict"], record["cause"]) == (("drift", "adapter") if said else ("noise", None)), record[
            "finding"
        ]
        assert not said or said in record["finding"]


@pytest.mark.llama
def test_llama_cpp_with_two_adapters_alternates_them_and_scales_rslora_as_plain_lora(real):
    with serving("f16", flags=["--lora", ",".join(file for _, file in real.values())]) as url:
        record = on_llama(url, adapter=real["first"][0], workload="prefix", requests=1)
        assert record["verdict"] == "noise" and "under the adapter second first" in record["finding"], record["finding"]
        record = on_llama(url, adapter=real["second"][0])
        assert record["cause"] == "adapter" and "alpha / r" in record["finding"], record["finding"]
