"""Reproduce experiments of the OpFlow paper, each with a figure and a table.

python -m experiments                        list them
python -m experiments generation/tgp bias    run some
python -m experiments regression             run a whole family

Trained models are kept in the results' folder. Delete them to train again.
"""

import argparse
import time
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import pyro

from experiments import generation, regression
from experiments.lab import Lab

EXPERIMENTS = regression.EXPERIMENTS | generation.EXPERIMENTS


def main(arguments=None):
    parser = argparse.ArgumentParser(
        "python -m experiments", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*")
    parser.add_argument("--full", action="store_true", help="the paper's sizes: days on a CPU")
    parser.add_argument(
        "--seconds",
        type=float,
        default=480,
        help="for GANO or impute; a flow may take 2.5 times it",
    )
    parser.add_argument("--waveforms", type=Path, help="an .npz whose `values` are (n, time)")
    parser.add_argument("--out", type=Path, default=Path("results"))
    options = parser.parse_args(arguments)
    if not options.names:
        print(*EXPERIMENTS, sep="\n")
    chosen = []
    for wanted in options.names:
        matches = [name for name in EXPERIMENTS if wanted in (name, name.split("/")[0])]
        chosen += matches or parser.error(f"no experiment is named {wanted}")
    if any("seismic" in name for name in chosen) and not options.waveforms:
        parser.error("the seismic experiments need --waveforms")
    size = "full" if options.full else f"{options.seconds:g}s"
    lab = Lab(options.out / "models" / size, options.full, options.seconds, options.waveforms)
    for name in chosen:
        pyro.set_rng_seed(0)
        began, stem = time.perf_counter(), options.out / name.replace("/", "_")
        rows, figure = EXPERIMENTS[name](lab)
        table = pd.DataFrame(rows).T.to_string(float_format="{:.3g}".format, na_rep="")
        options.out.mkdir(parents=True, exist_ok=True)
        stem.with_suffix(".txt").write_text(table + "\n")
        figure.savefig(stem.with_suffix(".png"), dpi=90)
        plt.close(figure)
        print(f"\n{name}, in {time.perf_counter() - began:.0f} s\n{table}", flush=True)


if __name__ == "__main__":
    main()
