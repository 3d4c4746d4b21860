"""Reading and screening a long table of a million rows, as `fit` does before it learns.

python benchmarks/tables.py [text] [zoned] [scattered]
"""

import numpy as np
import pandas as pd
from timing import main, timed

from pyro_opflow.data.source import Source

ROWS = 1_000_000
STAMPS = pd.date_range("1995", periods=ROWS, freq="15min", tz="Europe/Paris")


def read(name, functions, points):
    rng = np.random.default_rng(0)
    index = pd.MultiIndex.from_arrays([functions, points], names=["function", "point"])
    table = pd.Series(rng.normal(size=ROWS), index).sample(frac=1, random_state=0)
    source = timed(name, Source, table, None, None, None, 0)
    print(f"  {len(source.rows):,} functions on {source.observations.grid}")


def text():
    """A log with its dates and times as text, and with the hours that the clock repeats."""
    local = np.datetime_as_string(STAMPS.tz_localize(None), "m")
    read("text", [own[:10] for own in local], [own[11:] for own in local])


def zoned():
    """Many sensors at the same hundred times."""
    read("zoned", np.arange(ROWS) // 100, STAMPS[np.arange(ROWS) % 100])


def scattered():
    """Ten visits for each subject, at times of their own."""
    read("scattered", np.arange(ROWS) // 10, np.random.default_rng(1).random(ROWS))


if __name__ == "__main__":
    main(text, zoned, scattered)
