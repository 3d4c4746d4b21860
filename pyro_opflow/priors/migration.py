"""From the description in an older file to today's, one format version at a time."""

from typing import Any

TAGS_OF_VERSION_1 = {
    "ActNorm": "actnorm",
    "ChannelHalves": "channel halves",
    "Checkerboard": "checkerboard",
    "Colour": "colour",
    "Confine": "confine",
    "Coupling": "coupling",
    "DenseFactor": "dense factor",
    "FourierOperator": "fourier operator",
    "LevelConditioner": "level conditioner",
    "NeuralOperator": "neural operator",
    "OperatorConditioner": "operator conditioner",
    "Rescale": "rescale",
    "SparseFactor": "sparse factor",
    "Unconditional": "unconditional",
    "Warp": "warp",
}


def _from_version_1(description: Any) -> Any:
    """It named classes, listed the default flow's layers, and had one pair of limits."""
    contents = _tagged(description)["dict"]
    layers = contents.pop("layers")
    parts = {"layers": layers}
    if contents.pop("whitens"):
        place = [layer["module"][0] for layer in layers].index("colour")
        colour, units, *output = layers[place:]
        parts = {"levels": layers[:place], "colour": colour, "units": units, "output": output}
    prior = "paired" if contents.pop("paired") else "single"
    return {"dict": contents | {"flow": {"dict": parts}, "prior": prior}}


def _tagged(item: Any) -> Any:
    match item:
        case {"module": [name, {"dict": arguments}, {"dict": state}]}:
            if name == "Confine":
                arguments["limits"] = [[arguments.pop("low"), arguments.pop("high")]]
            if name == "FourierOperator":
                arguments["padding"] = 0.0
            if name == "Unconditional":
                state["weight"] = state.pop("knobs")
            parts = _tagged([{"dict": arguments}, {"dict": state}])
            return {"module": [TAGS_OF_VERSION_1[name], *parts]}
        case {"grid": [names, axes, zoned]}:
            return {"grid": [names, axes, {"zoned": zoned, "aliases": [None] * len(zoned)}]}
        case dict():
            return {key: _tagged(value) for key, value in item.items()}
        case list():
            return list(map(_tagged, item))
    return item


MIGRATIONS = [_from_version_1]
