"""transformers' config for a GGUF file. Its own reader of such files passes over most settings, and is not used."""

import copy
from typing import Any

import transformers

from driftmatrix.checkpoint.locate import Checkpoint


def gguf_config(checkpoint: Checkpoint) -> Any:
    return transformers.AutoConfig.for_model(**copy.deepcopy(checkpoint.config))
