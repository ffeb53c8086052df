"""Each feature's contribution to a score, by occlusion: the score minus what it would be without that feature.

It needs nothing from inside the network, so it works for every model. Training hides features in the same way, so the
network has learned what a missing value, an empty history and empty counters mean.
"""

import numpy as np

from rankd.bundles.bundle import Bundle
from rankd.features.encoder import Inputs
from rankd.features.input_parts import InputPart, feature_parts


def contributions(bundle: Bundle, inputs: Inputs) -> list[dict[str, float]]:
    """Return the contributions to each of one request's candidates, by feature, with the largest effect first."""
    encoder = bundle.encoder
    user, item = (side.read([{}], strict=False).at(None) for side in (encoder.user, encoder.item))
    missing = encoder.blank() | encoder.inputs(user, item, 0)
    scores = bundle.predict(inputs).scores[0]
    effects = {
        name: (scores - bundle.predict(inputs | _hidden(parts, inputs, missing)).scores[0]).tolist()
        for name, parts in feature_parts(bundle.schema, inputs)
    }
    by_candidate = (zip(effects, values, strict=True) for values in zip(*effects.values(), strict=True))
    return [dict(sorted(pairs, key=lambda pair: -abs(pair[1]))) for pairs in by_candidate]


def _hidden(parts: list[InputPart], inputs: Inputs, missing: Inputs) -> Inputs:
    """Return the inputs that hold these parts, with the values of a request that lacks every feature in their place."""
    hidden = {}
    for name, span in parts:
        absent = missing[name]
        if name.startswith("history"):
            hidden[name] = absent
        elif ".list" in name:
            hidden[name] = absent.repeat(inputs[name].shape[1], 1)
        else:
            hidden[name] = np.array(inputs[name])
            hidden[name][..., span] = absent[..., span]
    return hidden
