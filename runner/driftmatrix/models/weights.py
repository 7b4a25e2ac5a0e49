"""One checkpoint's weights, loaded once for each dtype and device that a cell needs."""

import copy
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from torch.nn.utils import parametrize

from driftmatrix.checkpoint.adapter import Adapter
from driftmatrix.checkpoint.locate import Checkpoint
from driftmatrix.kv.shape import Shape
from driftmatrix.models.adapting import merged_weights, placed_in, with_adapter
from driftmatrix.models.attention import live_twin, with_kernel
from driftmatrix.models.carrier import Carrier
from driftmatrix.models.continuation import masks_left_pads
from driftmatrix.models.loading import Loader
from driftmatrix.models.matmul import with_native_matmul, with_running_totals, with_widened_matmul
from driftmatrix.models.model import Model
from driftmatrix.models.numerics import NUMERICS
from driftmatrix.models.quantized.emulation import Quantization, WeightGrid, emulated
from driftmatrix.models.size import Size, fits
from driftmatrix.models.streaming import changed, is_streamed
from driftmatrix.models.upcast import Upcast
from driftmatrix.plan.cell import Cell
from driftmatrix.plan.names import Precision

_SMALL = 2**28  # parameters: an FP32 copy of this many takes 1 GiB
_NONE = Quantization()
_MATMULS: dict[str, Callable[[Model], Model]] = {"widened": with_widened_matmul, "native": with_native_matmul}


class Weights:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.loader, self.claim = checkpoint, Loader(checkpoint), _NONE
        self.adapter, self.streamed = checkpoint.adapter, False
        self._models: dict[tuple[Hashable, torch.dtype, Quantization], Model] = {}
        self._too_large: dict[Hashable, bool] = {}
        matmul = torch.backends.cuda.matmul  # each of these would widen the floor, and the first spoil the oracle
        matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = matmul.allow_fp16_accumulation = False
        matmul.allow_bf16_reduced_precision_reduction = matmul.allow_fp16_reduced_precision_reduction = False

    def under(self, claim: Quantization) -> "Weights":
        """The same weights, whose reference and live models quantize as claimed."""
        view = copy.copy(self)
        view.claim = claim
        return view

    def adapted(self, adapter: Adapter | None) -> "Weights":
        """The same model with another adapter, or with none."""
        view = copy.copy(self)
        view.adapter = adapter
        return view

    def check_adapter(self) -> None:
        """Raises InputError unless the adapter fits the model. No weights of the model are needed."""
        if self.adapter:
            placed_in(self.loader.skeleton(torch.float32), self.adapter)

    def merged(self) -> dict[str, torch.Tensor]:
        """The weights that the adapter changes, for a program that cannot apply it beside them."""
        return merged_weights(self.stored("cpu"), self.adapter) if self.adapter else {}

    def claimed_by(self, cell: Cell) -> "Weights":
        quant, stated = cell.quant, self.loader.scheme
        kv = quant.kv if quant.kv != "auto" else stated.kv if stated else None
        activations = quant.activations if quant.activations != "auto" else stated.activations if stated else None
        view = self.under(Quantization(WeightGrid.of(quant.weights) if quant.weights else None, kv, activations))
        view.streamed = self._would_not_fit(cell) if cell.reference_stream == "auto" else cell.reference_stream
        return view

    def bytes_whole(self, cell: Cell, stored: torch.dtype | None = None) -> int:
        """The bytes of the stored weights and of the copies that the cell needs."""
        dtype, stored = NUMERICS[cell.precision].compute, stored or self.loader.expected_dtype
        return self.size.total * (stored.itemsize + dtype.itemsize * ((dtype != stored) + bool(cell.quant.weights)))

    def _would_not_fit(self, cell: Cell) -> bool:
        """Whether the weights would not fit in memory. The files are fetched only if their dtype decides that.

        It is decided once, since loading them takes the memory that was free.
        """
        if (key := (cell.precision, cell.reference_device, cell.quant.weights)) not in self._too_large:
            held = sum({id(one): one.nbytes for one in self._parameters() if not is_streamed(one)}.values())

            def room(stored: torch.dtype) -> bool:
                return fits(self.bytes_whole(cell, stored) - held, cell.reference_device)

            self._too_large[key] = not room(torch.float32) and self.loader.can_stream and not room(self.stored_dtype)
        return self._too_large[key]

    def _parameters(self) -> Iterator[torch.Tensor]:
        return (weight for model in self._models.values() for weight in model.module.parameters())

    @property
    def size(self) -> Size:
        return self.loader.size

    @property
    def carrier(self) -> Carrier:
        return self.loader.carrier

    @property
    def shape(self) -> Shape:
        return self.carrier.shape

    @property
    def shards(self) -> list[Path]:
        return self.loader.shards

    @property
    def stored_dtype(self) -> torch.dtype:
        return self.loader.stored_dtype

    def masks_left_pads(self, device: str) -> bool:
        """Whether a model without states masks pads on the left. Finding out costs a few short passes, once."""
        if self.carrier.masks_left_pads is None:
            self.carrier.masks_left_pads = masks_left_pads(self.under(_NONE).oracle(torch.float32, device))
        return self.carrier.masks_left_pads

    def stored(self, device: str) -> Model:
        return self._loaded(self.stored_dtype, device)

    def reference(
        self, precision: Precision, device: str, kernel: str | None = None, matmul: str | None = None
    ) -> Model:
        """Unmodified transformers, with its own choice of attention kernel or `kernel`; for `head_fp32`, with its
        output head in FP32; and with any quantization that is claimed."""
        plain = loaded = self._loaded(NUMERICS[precision].compute, device)
        if self.claim:
            plain = self._once(("quantized", device), loaded.dtype, lambda: emulated(loaded, self.claim))
        if matmul:
            own, change = self.reference(precision, device, kernel), _MATMULS[matmul]
            return self._once((precision, device, kernel, matmul), plain.dtype, lambda: change(own))
        if kernel:
            own = self.reference(precision, device)
            return self._once((precision, device, kernel), plain.dtype, lambda: with_kernel(own, kernel))
        if precision != "head_fp32":
            return plain
        return self._once((precision, device), plain.dtype, lambda: _with_fp32_head(plain))

    def resummed(self, precision: Precision, device: str, kernel: str | None = None) -> Model:
        """The reference, with its sums taken in another order."""
        plain = self.reference(precision, device, kernel)

        def make() -> Model:
            return with_running_totals(plain) if precision == "fp32" else with_widened_matmul(plain, least_rows=0)

        return self._once(("resummed", precision, device, kernel), plain.dtype, make)

    def live(self, precision: Precision, device: str, kernel: str | None = None, matmul: str | None = None) -> Model:
        plain = self.reference(precision, device)

        def make() -> Model:
            return live_twin(_MATMULS[matmul](plain) if matmul else plain, kernel)

        return self._once(("live", precision, device, kernel, matmul), plain.dtype, make)

    def oracle(self, dtype: torch.dtype, device: str) -> Model:
        base, grid = self.adapted(None).stored(device), self.claim.weights if self.claim.settled else None

        def make() -> Model:
            return Upcast(with_adapter(base, self.adapter, exact=True) if self.adapter else base, dtype, grid)

        return (self if grid else self.under(_NONE))._once(("oracle", dtype, device), base.dtype, make)

    def stepwise(self, precision: Precision, device: str, kernel: str | None = None) -> Model:
        """As `reference`, for a probe that leaves the cell's precision. A large model is not copied into FP32."""
        if precision == "fp32" and self.size.total > _SMALL:
            return self.oracle(torch.float32, device)
        return self.reference(precision, device, kernel)

    @property
    def stays_wide(self) -> bool:
        return self.size.total <= _SMALL and not self.streamed

    def staying_wide(self) -> AbstractContextManager[None]:
        """A context for many passes of the oracle in a row, in which a small model's weights are widened only once."""
        return parametrize.cached() if self.stays_wide else nullcontext()

    def keep_only(self, *precisions: Precision) -> None:
        """Lets go of copies in other dtypes, and under other claims."""
        if self._models:
            wanted = {self.stored_dtype, *(NUMERICS[precision].compute for precision in precisions)}
            for key in [key for key in self._models if key[1] not in wanted or key[2] not in (_NONE, self.claim)]:
                del self._models[key]

    def forget_all(self) -> None:
        self._models.clear()
        self._too_large.clear()

    def forget_claim(self) -> None:
        """Lets go of the models that were made for this claim."""
        for key in [key for key in self._models if key[2] == self.claim != _NONE]:
            del self._models[key]

    def _once(self, name: Hashable, dtype: torch.dtype, make: Callable[[], Model]) -> Model:
        if (key := ((name, self.streamed, self.adapter), dtype, self.claim)) not in self._models:
            self._models[key] = make()
        return self._models[key]

    def _loaded(self, dtype: torch.dtype, device: str) -> Model:
        def load() -> Model:
            if self.adapter:
                return with_adapter(self.adapted(None)._loaded(dtype, device), self.adapter)
            if self.streamed:
                return self.loader.streamed(dtype, device)
            dequantized = self.loader.scheme and dtype != self.stored_dtype
            return self.loader.load(dtype, device, self.stored(device) if dequantized else None)

        return self.under(_NONE)._once(device, dtype, load)


def _with_fp32_head(model: Model) -> Model:
    module = model.twin()
    head = module.get_output_embeddings()
    for name, weight in list(head.named_parameters(recurse=False)):
        setattr(head, name, changed(weight, torch.Tensor.float, torch.float32))
    head.register_forward_pre_hook(lambda _head, inputs: (inputs[0].float(),))
    return Model(module, model.dtype)
