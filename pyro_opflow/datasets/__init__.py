"""Example functions that ship with the package. NOTICE.md beside this file gives their terms."""

from importlib.resources import files

import numpy as np
import xarray as xr

__all__ = ["solar"]


def solar() -> xr.DataArray:
    """Irradiance on a solar array in W/m², as ``(day, hour)``: every 15 minutes, 2019 to 2023.

    Measured by NREL's PVDAQ (system 15), and taken from the pvanalytics package. Hours are local
    standard time. Days with gaps or a faulty sensor are left out.
    """
    with (files(__name__) / "solar.npz").open("rb") as file, np.load(file) as arrays:
        return xr.DataArray(
            arrays["irradiance"],
            {"day": arrays["day"].astype("M8[ns]"), "hour": arrays["hour"]},
            name="irradiance",
            attrs={"units": "W/m²", "source": "NREL PVDAQ, system 15, via pvanalytics 0.2.2"},
        )
