"""Maps where timm's ResNet-18 sees a class in a large photograph, in tiles and in patches."""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import timm
import torch
import torchax
from matplotlib.figure import Figure
from tqdm import tqdm

import jaxpad
import photos
from compare import require_match

TILE, PATCH, STRIDE = 512, 224, 32


class ClassMap(torch.nn.Module):
    """The classifier, at each position of the last features."""

    def __init__(self) -> None:
        super().__init__()
        self.net = timm.create_model("resnet18.a1_in1k", pretrained=True)

    def forward(self, picture: torch.Tensor) -> torch.Tensor:
        return self.net.fc(self.net.forward_features(picture).movedim(1, -1)).movedim(-1, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", type=Path, default=photos.bundled("chelsea.png"))
    parser.add_argument("--side", type=int, default=2048, help="the longer one is resized to this")
    parser.add_argument("--output", type=Path, default=Path("class_map.png"))
    arguments = parser.parse_args()
    if arguments.side < PATCH:
        raise SystemExit(f"--side must be at least {PATCH}, got {arguments.side}")

    model, photo = ClassMap().eval(), photos.read(arguments.photo)
    scale = arguments.side / max(photo.shape[:2])
    size = [max(round(n * scale / STRIDE), 1) * STRIDE for n in photo.shape[:2]]
    photo = np.asarray(jaxpad.resize(photo, size, antialias=True))
    mean, deviation = (np.float32(model.net.pretrained_cfg[name]) for name in ("mean", "std"))
    x = np.moveaxis((photo - mean) / deviation, -1, 0)[None]
    with torch.no_grad():
        whole = model(torch.tensor(x)).numpy()

    weights, run = torchax.extract_jax(model)
    f = jax.jit(lambda x: run(weights, (x,)))
    exact = jaxpad.tiling.apply(f, x, TILE, progress=tqdm, channels_first=True)
    require_match("the tiles", exact, whole, 1e-4)
    patches = jaxpad.tiling.blend(f, x, PATCH, overlap=3 / 7, progress=tqdm, channels_first=True)

    # The model was trained on small pictures, so it names the subject at that size.
    small = jaxpad.resize(x, (PATCH, PATCH), antialias=True, channels_first=True)
    best = int(jnp.argmax(f(small).mean((0, 2, 3))))
    name = timm.data.ImageNetInfo().index_to_description(best).split(",")[0]
    ours, theirs = exact[0, best], patches[0, best]
    error = float(abs(theirs - ours).max() / np.ptp(ours))
    panels = {f"{name}, in exact tiles": ours, f"in overlapping patches: {error:.0%} off": theirs}
    figure = Figure(figsize=(12, 3.2), layout="constrained")
    first, *others = figure.subplots(1, 3, subplot_kw={"xticks": [], "yticks": []})
    first.imshow(photo.clip(0, 1))
    for axes, (title, scores) in zip(others, panels.items()):
        axes.imshow(scores, vmin=ours.min(), vmax=ours.max())
        axes.set_title(title)
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(arguments.output, dpi=80)
    print(f"The maps are in {arguments.output}.")


if __name__ == "__main__":
    main()
