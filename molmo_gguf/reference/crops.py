"""The geometry that all Molmos share: overlapping square crops, stitched into one grid and pooled."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL.Image import Image
from torch.nn import functional


def pixels(image: Image) -> torch.Tensor:
    """[1, 3, height, width], from 0 to 255."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)[None].contiguous().float()


def normalise(image: torch.Tensor, mean: list[float], std: list[float]) -> torch.Tensor:
    return (image - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)


@dataclass(frozen=True)
class Cropping:
    size: int  # of a crop, in pixels
    patch: int
    margins: tuple[int, int]  # in patches: what a crop leaves to the neighbour before it, and after it
    max_crops: int

    @property
    def side(self) -> int:
        return self.size // self.patch

    @property
    def overlap(self) -> int:
        return sum(self.margins) * self.patch

    @property
    def stride(self) -> int:
        return self.size - self.overlap

    def tiling(self, height: int, width: int) -> tuple[int, int]:
        """The grid of crops that enlarges the image least or, if none holds it, shrinks it least."""
        most = self.max_crops
        grids = [(rows, columns) for rows in range(1, most + 1) for columns in range(1, most // rows + 1)]
        grids.sort(key=lambda grid: (grid[0] * grid[1], grid[0]))
        inner = torch.tensor([height, width], dtype=torch.float32) - self.overlap
        scales = (torch.tensor(grids) * self.stride / inner).amin(1)
        best = scales.argmax() if (scales < 1).all() else scales.where(scales >= 1, 1e10).argmin()
        return grids[int(best)]

    def canvas(self, tiling: tuple[int, int]) -> tuple[int, int]:
        return tiling[0] * self.stride + self.overlap, tiling[1] * self.stride + self.overlap

    def patches(self, canvas: torch.Tensor) -> torch.Tensor:
        """[1, channels, height, width] to [crops, patches, values], the values ordered y, x, channel."""
        crops = canvas[0].unfold(1, self.size, self.stride).unfold(2, self.size, self.stride)
        crops = crops.reshape(canvas.shape[1], -1, self.side, self.patch, self.side, self.patch)
        return crops.permute(1, 2, 4, 3, 5, 0).reshape(crops.shape[1], self.side**2, -1)

    def grids(self, tiling: tuple[int, int]) -> tuple[torch.Tensor, torch.Tensor]:
        """Patch numbers of the overview (crop 0), and of the other crops stitched without inner margins."""
        step = self.stride // self.patch

        def along(count: int) -> tuple[torch.Tensor, torch.Tensor]:
            position = torch.arange(count * step + sum(self.margins))
            crop = ((position - self.margins[0]) // step).clamp(0, count - 1)
            return crop, position - crop * step

        (row, y), (column, x) = along(tiling[0]), along(tiling[1])
        crop = 1 + row[:, None] * tiling[1] + column
        return torch.arange(self.side**2).view(self.side, -1), (crop * self.side + y[:, None]) * self.side + x


def windows(grid: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """A grid of patch numbers as [rows, columns, slots] of pooling windows; -1 is an empty slot."""
    more_y, more_x = -grid.shape[0] % height, -grid.shape[1] % width
    grid = functional.pad(grid, (more_x // 2, (more_x + 1) // 2, more_y // 2, (more_y + 1) // 2), value=-1)
    return grid.unfold(0, height, height).unfold(1, width, width).flatten(2)
