"""The Fourier neural operator (Li et al., 2021), which drives the paper's couplings."""

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, pad


class FourierOperator(nn.Module):
    """Maps ``(batch, inputs, *grid)`` to ``(batch, outputs, *grid)``, on even grids of any size.

    Its output starts at zero.

    :param axes: How many the grid has.
    :param modes: The frequencies kept along each axis.
    :param padding: The share of each axis that is added as zeros, so that its ends do not meet.
    """

    tag = "fourier operator"

    def __init__(
        self,
        inputs: int,
        outputs: int,
        axes: int,
        width: int,
        modes: int,
        depth: int = 4,
        padding: float = 0.0,
    ) -> None:
        super().__init__()
        self.inputs, self.outputs, self.axes = inputs, outputs, axes
        self.width, self.modes, self.depth, self.padding = width, modes, depth, padding
        self.lift = nn.Linear(inputs, width)
        self.spectral = nn.ModuleList(
            SpectralConvolution(width, width, axes, modes) for _ in range(depth)
        )
        self.pointwise = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.hidden, self.head = nn.Linear(width, 2 * width), nn.Linear(2 * width, outputs)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, function: Tensor) -> Tensor:
        x, shape = self.lift(function.movedim(1, -1)), function.shape[2:]
        zeros = [side for n in reversed(shape) for side in (0, round(self.padding * n))]
        for layer, (spectral, pointwise) in enumerate(
            zip(self.spectral, self.pointwise, strict=True)
        ):
            x = gelu(x) if layer else x
            x = pointwise(x) + spectral(pad(x, (0, 0, *zeros)))[:, *map(slice, shape)]
        return self.head(gelu(self.hidden(x))).movedim(-1, 1)


class SpectralConvolution(nn.Module):
    """Mixes the channels of each low frequency of ``(batch, *grid, inputs)``."""

    def __init__(self, inputs: int, outputs: int, axes: int, modes: int) -> None:
        super().__init__()
        self.modes = modes
        shape = *[2 * modes] * (axes - 1), modes, inputs, outputs, 2
        self.weight = nn.Parameter(torch.rand(shape) / (inputs * outputs))

    def forward(self, x: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
        """The result lies on a grid of `shape`, by default the input's."""
        shape, axes = shape or x.shape[1:-1], tuple(range(1, x.ndim - 1))
        *sizes, last = map(min, shape, x.shape[1:-1])
        waves = [range(-min(self.modes, n // 2), min(self.modes, (n + 1) // 2)) for n in sizes]
        waves.append(range(min(self.modes, last // 2 + 1)))
        kept = torch.meshgrid(
            [torch.arange(w.start, w.stop, device=x.device) for w in waves], indexing="ij"
        )
        everywhere: tuple = slice(None), *kept
        low = torch.fft.rfftn(x, dim=axes, norm="forward")[everywhere]
        low = torch.einsum("b...i,...io->b...o", low, torch.view_as_complex(self.weight[kept]))
        spectrum = low.new_zeros(len(x), *shape[:-1], shape[-1] // 2 + 1, low.shape[-1])
        spectrum[everywhere] = low
        return torch.fft.irfftn(spectrum, shape, axes, norm="forward")
