"""Load batches of images from device memory if the dataset fits there, and otherwise from the cache."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from fourierdg.data.cache import DecodedImages
from fourierdg.training.device import get_cuda_stream
from fourierdg.training.splits import Indices

_PREFETCH_COUNT = 3


class BatchLoader:
    """Yields uint8 batches `[n, H, W, 3]` on a device. They are the same whether or not the images are resident."""

    def __init__(self, pixels: DecodedImages, device: torch.device, resident: bool) -> None:
        self.images = pixels.images
        self.device = device
        self.copy_stream = get_cuda_stream("copies", device) if device.type == "cuda" else None
        self.resident_images = None
        if resident:
            self.resident_images = torch.empty(self.images.shape, dtype=torch.uint8, device=device)
            for start in range(0, len(self.images), 512):
                self.resident_images[start : start + 512] = torch.tensor(self.images[start : start + 512])

    def _fetch_batch(self, indices: Indices) -> Tensor:
        shape = (len(indices), *self.images.shape[1:])
        batch = torch.empty(shape, dtype=torch.uint8, pin_memory=self.copy_stream is not None)
        np.take(self.images, indices, axis=0, out=batch.numpy(), mode="clip")  # "clip" avoids a temporary buffer
        if self.copy_stream is None:
            return batch.to(self.device)
        with torch.cuda.stream(self.copy_stream):
            return batch.to(self.device)  # blocks only this thread

    def iterate_batches(self, batches: Iterable[Indices]) -> Iterator[Tensor]:
        """Yield the images for each array of indices."""
        pending = deque(batches)
        if self.resident_images is not None and pending:
            all_indices = torch.from_numpy(np.concatenate(list(pending))).to(self.device)  # in a single copy
            for indices in all_indices.split([len(batch) for batch in pending]):
                yield self.resident_images[indices]
            return
        with ThreadPoolExecutor(2) as pool:
            futures: deque[Future[Tensor]] = deque()
            while pending or futures:
                while pending and len(futures) <= _PREFETCH_COUNT:
                    futures.append(pool.submit(self._fetch_batch, pending.popleft()))
                images = futures.popleft().result()
                if self.copy_stream is not None:
                    images.record_stream(torch.cuda.current_stream(self.device))
                yield images


def fits_on_device(device: torch.device, pixels: DecodedImages) -> bool:
    """Return whether `device` is a GPU, and the images take under a third of its memory."""
    return device.type == "cuda" and pixels.images.nbytes < torch.cuda.mem_get_info(device)[1] / 3
