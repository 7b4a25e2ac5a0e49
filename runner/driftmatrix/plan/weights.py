"""Which weights a cell means: its model, its adapter, and the earlier ones of the same training run."""

from collections.abc import Callable
from dataclasses import replace

from driftmatrix.checkpoint.adapter import Adapter, locate_adapter
from driftmatrix.checkpoint.locate import Checkpoint, IsAdapterError, locate
from driftmatrix.errors import InputError
from driftmatrix.paths import HELD, local
from driftmatrix.plan.cell import Cell
from driftmatrix.plan.matrix import Point
from driftmatrix.plan.names import PRESETS

Find = Callable[[str, str | None], Checkpoint]


def checkpoint_of(cell: Cell) -> Checkpoint:
    return as_run_by(cell, locate(cell.model, cell.model_revision, cell.adapter))


def as_run_by(cell: Cell, checkpoint: Checkpoint) -> Checkpoint:
    """The cell's own checkpoint, with the code that is to run it, and any weights that a model object gave."""
    saved = local(f"{HELD}weights")
    return replace(
        with_code_of(cell, checkpoint), dequantized=saved if cell.engine.is_held and saved.is_dir() else None
    )


def with_code_of(cell: Cell, checkpoint: Checkpoint) -> Checkpoint:
    if cell.reference.server:
        return replace(checkpoint, runs_with=None)
    return replace(checkpoint, runs_with="own code") if cell.model_remote_code else checkpoint


def with_base(values: Point, find: Find, trained_on: str | None) -> Point:
    """`values` with a whole model as `model`. If they name an adapter there, it becomes their `adapter`.

    `trained_on` names an adapter whose base is meant, since the user chose no model.
    """
    if trained_on and (adapter := locate_adapter(trained_on)).base:
        return values | _base_of(adapter, find)
    try:
        find(values["model"], values["model.revision"])
    except IsAdapterError as found:
        if values["adapter"]:
            raise InputError(f"model={values['model']} is an adapter, and so is adapter=. Give one.") from None
        return values | _base_of(found.adapter, find) | {"adapter": values["model"]}
    return values


def _base_of(adapter: Adapter, find: Find) -> Point:
    mend = f"Give both: model=BASE adapter={adapter.name}."
    if not adapter.base:
        raise InputError(f"the adapter {adapter.name} does not name its base. {mend}")
    try:
        find(adapter.base, revision := adapter.config.get("revision"))
    except InputError:
        raise InputError(
            f"the adapter {adapter.name} names the base {adapter.base}, which was not found. {mend}"
        ) from None
    return {"model": adapter.base, "model.revision": revision}


def earlier_of(cell: Cell, own: Checkpoint) -> dict[str, Checkpoint]:
    """Each member of `earlier`. An adapter lies on the cell's model, and a whole checkpoint stands alone."""

    def found(name: str) -> Checkpoint:
        try:
            return with_code_of(cell, locate(PRESETS.get(name, name)))
        except IsAdapterError as error:
            return replace(own, adapter=error.adapter)
        except InputError as error:
            raise InputError(str(error).replace("model=", "earlier=", 1)) from None

    return {name: found(name) for name in cell.earlier}
