"""What `fit` measured."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class FitReport:
    """Mean log densities, in nats per function, of the examples that `fit` held out.

    :ivar never_seen: How many of a function's values were missing in every example.
    :ivar noise: Each channel's measurement error, as given or inferred.
    :ivar unscored: The share of readings that the densities leave out, because they are constants
        or lie at a floor, a ceiling or another value that many readings share.
    :ivar importance: For each covariate, the share by which the held-out functions' CRPS rises when
        it is shuffled between them, and the standard error of that. `gaussian` has no covariates.
    """

    flow: float
    gaussian: float
    gain_error: float
    trained_on: int
    held_out: int
    never_seen: int
    noise: list[float]
    unscored: float = 0.0
    importance: dict[str, list[float]] = field(default_factory=dict)

    @property
    def mattered(self) -> list[str]:
        """The covariates whose importance is clear, from the greatest down."""
        clear = [
            name for name, (rise, error) in self.importance.items() if rise > max(2 * error, 0.01)
        ]
        return sorted(clear, key=self.importance.__getitem__, reverse=True)

    @property
    def gain(self) -> float:
        return self.flow - self.gaussian

    def __str__(self) -> str:
        notes = f". Noise left out: {', '.join(f'{sd:.3g}' for sd in self.noise)}" * any(self.noise)
        if self.unscored >= 0.005:
            notes += (
                f". Constants, floors and ceilings, {self.unscored:.0%} of readings, are not scored"
            )
        if self.never_seen:
            notes += f". {self.never_seen} values were never seen, and follow their neighbours"
        if self.importance:
            rises = [f"{name} {self.importance[name][0]:+.0%}" for name in self.mattered]
            others = [name for name in self.importance if name not in self.mattered]
            notes += f". Shuffling a covariate raises the CRPS: {', '.join(rises)}" * bool(rises)
            notes += f". No clear gain from {', '.join(others)}" * bool(others)
        return (
            f"Log density of {self.held_out} held-out functions: flow {self.flow:.1f}, best "
            f"Gaussian {self.gaussian:.1f} (a gain of {self.gain:.1f} ± {self.gain_error:.1f} nats)"
        ) + notes
