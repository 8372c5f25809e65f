"""torch and Hugging Face datasets as domains."""

import io
import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import fourierdg as fdg

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 20, 6, 8, 3), dtype=np.uint8)


def create_domains(create_item):
    return {
        name: [create_item(image, index % 2) for index, image in enumerate(PIXELS[d])]
        for d, name in enumerate(["ink", "neon"])
    }


def convert_to_tensor(image):
    return torch.from_numpy(image).permute(2, 0, 1)


def encode_image(image):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "PNG")
    return {"bytes": file.getvalue(), "path": None}


@pytest.mark.parametrize(
    "create_item",
    [
        lambda x, y: (Image.fromarray(x), str(y)),
        lambda x, y: (convert_to_tensor(x), torch.tensor(y), "more"),
        lambda x, y: (convert_to_tensor(x) / 255, np.array([y])),
        lambda x, y: (x.astype(np.float32), float(y)),
        lambda x, y: (x.transpose(2, 0, 1).astype(np.uint16) * 257, np.int8(y)),
        lambda x, y: {"img": Image.fromarray(x).convert("RGBA"), "label": y, "id": 3},
        lambda x, y: {"image": encode_image(x), "labels": y},
    ],
)
def test_every_item_format_gives_the_same_dataset(create_item):
    dataset = fdg.load_data(create_domains(create_item))
    reference = fdg.load_data(create_domains(lambda x, y: (x, y)))
    assert dataset.fingerprint == reference.fingerprint
    assert (dataset.name, dataset.location) == ("ink-neon", "")
    assert dataset.classes == ["0", "1"]
    assert len(dataset.get_indices("ink", "val")) == 2
    first = PIXELS[0, int(dataset.samples[0].path[4:-1])]
    expected = np.asarray(Image.fromarray(first).resize((16, 16), Image.Resampling.BILINEAR))
    assert np.array_equal(dataset.pixels(16).images[0], expected)
    assert np.array_equal(dataset.load_image(0, 16)[0], expected)


def test_fingerprint_depends_on_content_and_not_order():
    data = create_domains(lambda x, y: (x.copy(), y))
    first = fdg.load_data(data)
    assert fdg.load_data({name: items[::-1] for name, items in data.items()}).fingerprint == first.fingerprint
    data["ink"][3][0][0, 0, 0] ^= 1
    assert fdg.load_data(data).fingerprint != first.fingerprint
    with pytest.raises(fdg.InputError, match=r"ink\[3\] was changed"):
        first.pixels(5)


def test_classes_are_matched_by_name(mutable_dataset_directory):
    (mutable_dataset_directory / "b/cat").rename(mutable_dataset_directory / "b-cat")
    a, b, c = (ImageFolder(mutable_dataset_directory / name) for name in "abc")
    dataset = fdg.load_data({"a": ConcatDataset([a, c]), "b": Subset(b, range(10))})
    assert {sample.label for sample in dataset.samples if sample.domain == "b"} == {"dog"}
    for mixed in ({"a": ConcatDataset([a, b]), "c": c}, {"a": a, "b": b, "c": list(c)}):
        with pytest.raises(fdg.InputError, match="dog has index 1 in one dataset and 0 in another"):
            fdg.load_data(mixed)


def test_hugging_face_class_names_splits_and_unlabelled_rows():
    class FakeHuggingFaceDataset(list):
        features = {"label": SimpleNamespace(names=["tea", "coffee"])}  # noqa: RUF012

    rows = create_domains(lambda x, y: {"image": x, "label": y})
    rows["ink"][0]["label"] = -1
    dataset = fdg.load_data(
        {
            d: {"train": FakeHuggingFaceDataset(r[:16]), "validation": FakeHuggingFaceDataset(r[16:])}
            for d, r in rows.items()
        }
    )
    assert (dataset.classes, dataset.split, len(dataset.get_indices("ink", "val"))) == (["coffee", "tea"], "given", 4)
    assert dataset.notes == ["images without a label, skipped (1): ink/train[0]"]


@pytest.mark.parametrize(
    ("message", "data"),
    [
        ("normalised", create_domains(lambda x, y: (convert_to_tensor(x) / 127.5 - 1, y))),
        ("normalised", create_domains(lambda x, y: (convert_to_tensor(x) / 60, y))),
        ("one class, by name or number", create_domains(lambda x, y: (x, np.eye(2)[y]))),
        ("one class, by name or number", create_domains(lambda x, y: (x, y + 0.5))),
        ("expected one image", create_domains(lambda x, y: (x[None], y))),
        (r"expected \(image, label\)", create_domains(lambda x, y: x)),
        ("columns photo, label", create_domains(lambda x, y: {"photo": x, "label": y})),
        ("got a DataLoader", {"ink": DataLoader([1])}),
        ("ink contains no image", {"ink": []}),
        ("names of splits", dict(zip(["train", "test"], create_domains(lambda x, y: (x, y)).values(), strict=True))),
        ("share no class", create_domains(lambda x, y: (x, y)) | {"oil": [(PIXELS[0, 0], "cat")]}),
        ("copies of training", {d: {"train": r, "val": r} for d, r in create_domains(lambda x, y: (x, y)).items()}),
        ("expected a name, a path or", TensorDataset(torch.zeros(1))),
    ],
)
def test_invalid_datasets_are_rejected(message, data):
    with pytest.raises(fdg.InputError, match=message):
        fdg.load_data(data)


def test_random_transforms_are_rejected(tiny_dataset_directory):
    torch.manual_seed(0)
    with pytest.raises(fdg.InputError, match="random transforms"):
        fdg.load_data({"a": ImageFolder(tiny_dataset_directory / "a", transforms.RandomHorizontalFlip())})
    read_counter = itertools.count()
    rarely_random = ImageFolder(
        tiny_dataset_directory / "a", lambda image: image.rotate(90) if next(read_counter) == 70 else image
    )
    with pytest.raises(fdg.InputError, match="random transforms"):
        fdg.load_data({"a": rarely_random}).pixels(7)
