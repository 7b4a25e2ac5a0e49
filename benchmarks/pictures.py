"""How far healthy decoders and resizing libraries move SmolVLM-256M, beside faults. It needs the package simplejpeg.

python -m benchmarks.pictures [NAME...]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import simplejpeg
import torch
from PIL import Image

from driftmatrix.chat import Chat
from driftmatrix.picture import Picture
from driftmatrix.prompts import drawn
from tests.cells import audit, session
from tests.rl import write_log
from tests.smolvlm import with_tiles
from tests.vision import Engine


def by_torch(picture):
    """Resized as torchvision does it, in floats. torch has no Lanczos filter, so both sides use bicubic for this."""
    values = torch.from_numpy(np.array(picture.rgb())).permute(2, 0, 1)[None].float()
    return torch.nn.functional.interpolate(values, (512, 512), mode="bicubic", antialias=True)[0].permute(1, 2, 0)


WAYS = {
    "pillow": lambda one: np.asarray(one.rgb()),
    "fast DCT": lambda one: simplejpeg.decode_jpeg(one.data, fastdct=True),
    "plain chroma": lambda one: simplejpeg.decode_jpeg(one.data, fastupsample=True),
    "torch resizes": lambda one: by_torch(one).round().clamp(0, 255).byte().numpy(),
    "bilinear": lambda one: np.asarray(one.rgb()),
    "bgr": lambda one: np.asarray(one.rgb()),
}


def main():
    model = str(with_tiles(1))
    engine, content = Engine(model), [{"type": "image"}, {"type": "text", "text": "Describe the picture in detail."}]
    for name in sys.argv[1:] or WAYS:
        for prompt in drawn.prompts()[:2]:
            picture = Picture.drawn(prompt.name, prompt.pictures[0].rgb(), "JPEG", quality=85)
            engine.fault, shown = name, WAYS[name](picture)
            if name == "torch resizes":
                picture = Picture.drawn(prompt.name, picture.rgb().resize((512, 512), Image.Resampling.BICUBIC))
            ids = session(model).tokenizer.encode_chat(
                Chat.of([{"role": "user", "content": content}], pictures=[picture]), None
            )
            line = {"prompt_ids": ids, "images": [picture.url], **engine.generate([ids], 20, [[shown]])[0]}
            with tempfile.TemporaryDirectory() as folder:
                record = audit(model, file=write_log(Path(folder, "log.jsonl"), [line]), recorded=True)
            (request,) = record["requests"]
            outcome = f"{record['cause'] or record['verdict']:18} {request['ratios'][0]['ratio']:.1f} x the floor"
            print(f"{name:14} {prompt.name:16} {outcome} {request['rounding'] or ''}", flush=True)


if __name__ == "__main__":
    main()
