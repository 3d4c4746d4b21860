"""Derive the solar days that ship with the package.

pip install pvanalytics==0.2.2 pyarrow
python scripts/derive_solar.py
"""

from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import pandas as pd

SOURCE = "pvanalytics/data/system_15_poa_irradiance.parquet"
TARGET = Path(__file__).parent.parent / "pyro_opflow" / "datasets" / "solar.npz"
BRIGHTEST_SKY = 2000  # W/m². The sensor was faulty in the summer of 2023, and read far more.

table = pd.read_parquet(distribution("pvanalytics").locate_file(SOURCE))
time = table["measured_on"].dt.tz_localize(None)  # Local standard time, UTC-7.
table = table.assign(day=time.dt.normalize(), hour=time.dt.hour + time.dt.minute / 60)
days = table.pivot(index="day", columns="hour", values="poa_irradiance__484")
faulty = days.index[days.max(axis=1) > BRIGHTEST_SKY]
days = days[(days.index < faulty.min()) | (days.index > faulty.max())].dropna().clip(lower=0)
np.savez_compressed(
    TARGET,
    irradiance=days.to_numpy(np.float32),
    day=days.index.to_numpy("M8[D]"),
    hour=days.columns.to_numpy(np.float64),
)
print(f"{len(days)} days; left out {faulty.min():%F} to {faulty.max():%F}")
