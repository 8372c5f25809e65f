"""Utilities for the notebooks: sample images, a network that trains in seconds, and plots. No study uses them."""

import functools
import inspect
import io
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ipywidgets
import numpy as np
import torch
from IPython import display
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_images
from torch import Tensor, nn
from torch.nn import functional as F

from fourierdg.data.dataset import load_data
from fourierdg.validation import validate_choice


def _to_float_images(pixels: NDArray[np.uint8]) -> Tensor:
    """Convert uint8 images `[N, H, W, 3]` to floats `[N, 3, H, W]` in 0..1."""
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255


def load_photographs(size: int) -> Tensor:
    """Return scikit-learn's temple and flower, `[2, 3, size, size]`: by danielbuechele and vultilion, CC BY 2.0."""
    crops = [ImageOps.fit(Image.fromarray(photo), (size, size)) for photo in load_sample_images().images]
    return _to_float_images(np.stack([np.asarray(crop) for crop in crops]))


class Digits(NamedTuple):
    """Images `[N, 3, 32, 32]` in 0..1, with their labels `[N]` and their domain indices `[N]`."""

    x: Tensor
    y: Tensor
    domain: Tensor

    def take(self, indices: Tensor) -> "Digits":
        """Return the subset selected by `indices`, an index tensor or a boolean mask."""
        return Digits(self.x[indices], self.y[indices], self.domain[indices])


@functools.cache
def _load_demo() -> tuple[Digits, list[str], Tensor]:
    """Return the demo's digits, its domain names, and the mask of its validation split."""
    demo = load_data("demo")
    images = _to_float_images(np.array(demo.pixels(32).images))
    digits = Digits(images, torch.tensor(demo.labels), torch.tensor(demo.domain_ids))
    return digits, list(demo.domains), torch.tensor([sample.split == "val" for sample in demo.samples])


def demo_batch(per_class: int) -> Digits:
    """Return the first `per_class` images of each of the demo's classes, in each domain."""
    digits, _, _ = _load_demo()
    group_ids = 10 * digits.domain + digits.y
    return digits.take(torch.cat([torch.where(group_ids == group)[0][:per_class] for group in group_ids.unique()]))


def demo_fold(target: str) -> tuple[Digits, Digits, Digits]:
    """Return the sources' training split, the sources' validation split, and all of the domain `target`."""
    digits, domains, is_validation = _load_demo()
    is_target = digits.domain == domains.index(validate_choice("domain", target, domains))
    return digits.take(~is_target & ~is_validation), digits.take(~is_target & is_validation), digits.take(is_target)


def create_small_network(seed: int = 0, batch_norm: bool = True) -> nn.Sequential:
    """Seed torch, and create a narrow version of the papers' digit ConvNet: `.body` (128 features) and `.head`."""
    torch.manual_seed(seed)
    layers: list[nn.Module] = []
    for in_channels, out_channels in [(3, 16), (16, 32), (32, 32), (32, 32)]:
        convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=not batch_norm)
        nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
        norm = nn.BatchNorm2d(out_channels) if batch_norm else nn.Identity()
        layers += [convolution, norm, nn.MaxPool2d(2), nn.ReLU()]
    network = nn.Sequential(OrderedDict(body=nn.Sequential(*layers, nn.Flatten()), head=nn.Linear(128, 10)))
    return network.to(memory_format=torch.channels_last)  # pooling is much faster in this layout


def shuffled_batches(digits: Digits, epochs: int = 4, seed: int = 0) -> list[Digits]:
    """Return the full batches of 32 images for `epochs` epochs, in an order that depends only on `seed`."""
    generator = torch.Generator().manual_seed(seed)
    orders = [torch.randperm(len(digits.y), generator=generator) for _ in range(epochs)]
    return [digits.take(indices) for order in orders for indices in order.split(32) if len(indices) == 32]


def create_sgd_step(network: nn.Module, total_steps: int) -> Callable[[Tensor], None]:
    """Return a function that takes one SGD step on a loss. The learning rate decays to zero over `total_steps`."""
    optimizer = torch.optim.SGD(network.parameters(), lr=0.03, momentum=0.9, weight_decay=5e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total_steps)

    def sgd_step(loss: Tensor) -> None:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()

    return sgd_step


def train_baseline(train: Digits, seed: int = 0) -> nn.Sequential:
    """Train the first lesson's ERM baseline: cross-entropy on the pooled sources."""
    network = create_small_network(seed)
    batches = shuffled_batches(train, seed=seed)
    sgd_step = create_sgd_step(network, len(batches))
    for x, y, _ in batches:
        sgd_step(F.cross_entropy(network(x), y))
    return network.eval()


@torch.no_grad()
def compute_accuracy(network: nn.Module, x: Tensor, y: Tensor) -> float:
    """Return the accuracy in percent. `network` is left in evaluation mode."""
    predicted: Tensor = network.eval()(x).argmax(1)
    return 100 * (predicted == y).float().mean().item()


def plot_images(images: Sequence[Tensor], titles: Sequence[str] = (), columns: int = 0) -> Figure:
    """Plot images `[C, H, W]` in 0..1 in a grid with `columns` columns, or in one row by default."""
    columns = columns or len(images)
    rows = int(np.ceil(len(images) / columns))
    image_inches = min(1.7, 8.5 / columns)
    title_height = 0.22 * max((title.count("\n") + 1 for title in titles), default=0)
    figure = Figure((image_inches * columns, (image_inches + title_height) * rows), dpi=90, layout="constrained")
    for index, image in enumerate(images):
        axis = figure.add_subplot(rows, columns, index + 1)
        axis.imshow(image.detach().expand(3, -1, -1).permute(1, 2, 0).clamp(0, 1).numpy())
        axis.set_title(titles[index] if titles else "", size=9)
        axis.set_axis_off()
    return figure


def create_axes(columns: int = 1, width: float = 6.0, height: float = 2.8) -> tuple[Figure, Any]:
    """Return a figure and its axes, like `plt.subplots(1, columns)`. Display it with `render_figure`."""
    figure = Figure((width, height), dpi=90, layout="constrained")
    axes = figure.subplots(1, columns)
    for axis in figure.axes:
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def render_figure(figure: Figure) -> display.Image:
    """Encode `figure` as a cell output: JPEG if it contains images, which keeps notebooks small, and otherwise PNG."""
    buffer = io.BytesIO()
    if any(axis.images for axis in figure.axes):
        figure.savefig(buffer, format="jpeg", pil_kwargs={"quality": 82})
    else:
        figure.savefig(buffer, format="png")
    return display.Image(buffer.getvalue())


def show(images: Sequence[Tensor], titles: Sequence[str] = (), columns: int = 0) -> None:
    """Display images `[C, H, W]` in 0..1 in a grid with `columns` columns, or in one row by default."""
    display.display(render_figure(plot_images(images, titles, columns)))


def show_sliders(plot: Callable[..., Figure], **choices: Sequence[Any]) -> None:
    """Display `plot()`, with a slider for each parameter in `choices`, starting at the parameter's default."""
    parameters = inspect.signature(plot).parameters
    sliders = {
        name: ipywidgets.SelectionSlider(
            options=list(values), value=parameters[name].default, description=name, continuous_update=False
        )
        for name, values in choices.items()
    }
    handle = display.DisplayHandle()  # a plain output, not a widget, so a saved notebook keeps a static image

    def update_figure(_: object) -> None:
        handle.update(render_figure(plot(**{name: widget.value for name, widget in sliders.items()})))

    for widget in sliders.values():
        widget.observe(update_figure, names="value")
    box = ipywidgets.VBox(list(sliders.values()))
    hint = f"Run the notebook to change {' and '.join(sliders)} with a slider."  # for viewers without widgets
    display.display(box._repr_mimebundle_() | {"text/plain": hint}, raw=True)
    handle.display(render_figure(plot()))
