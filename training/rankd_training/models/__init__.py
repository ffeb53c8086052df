"""This package holds the ranking models, one file each. A new model needs its file and a line in `NETWORKS`.

`network` has the base classes and their settings. `scorer` wraps a network with the embeddings, the auxiliary heads and
the calibration. The `layers` package explains the shape letters. In the equations, `e_i` is field i's embedding.
"""

from pkgutil import resolve_name

from rankd.errors import RankdError, suggest
from rankd_training.models.afm import AFM
from rankd_training.models.autoint import AutoInt
from rankd_training.models.cross import Cross
from rankd_training.models.dcn import DCN
from rankd_training.models.deepfm import DeepFM
from rankd_training.models.dien import DIEN
from rankd_training.models.din import DIN
from rankd_training.models.dsin import DSIN
from rankd_training.models.duet import Duet
from rankd_training.models.ffm import FFM
from rankd_training.models.fibinet import FiBiNET
from rankd_training.models.fm import FM
from rankd_training.models.fnn import FNN
from rankd_training.models.gbdt_lr import GbdtLR
from rankd_training.models.lr import LR
from rankd_training.models.mind import MIND
from rankd_training.models.mlp import BaseMLP
from rankd_training.models.network import Network
from rankd_training.models.nfm import NFM
from rankd_training.models.onn import ONN
from rankd_training.models.pnn import PNN
from rankd_training.models.poly2 import Poly2
from rankd_training.models.tfnet import TFNet
from rankd_training.models.wide_deep import WideDeep
from rankd_training.models.xdeepfm import XDeepFM

NETWORKS: dict[str, type[Network]] = {
    "lr": LR,
    "poly2": Poly2,
    "gbdt_lr": GbdtLR,
    "fm": FM,
    "ffm": FFM,
    "mlp": BaseMLP,
    "wide_deep": WideDeep,
    "fnn": FNN,
    "pnn": PNN,
    "nfm": NFM,
    "afm": AFM,
    "deepfm": DeepFM,
    "dcn": DCN,
    "xdeepfm": XDeepFM,
    "autoint": AutoInt,
    "onn": ONN,
    "tfnet": TFNet,
    "fibinet": FiBiNET,
    "cross": Cross,
    "duet": Duet,
    "din": DIN,
    "dien": DIEN,
    "dsin": DSIN,
    "mind": MIND,
}


def network_class(kind: str) -> type[Network]:
    """Return the class that a model's `type` names: one of `NETWORKS`, or a user's own, given as `module:Class`.

    An error's message is the second half of a sentence, which the caller begins with the setting and its value.
    """
    if ":" not in kind:
        if kind not in NETWORKS:
            raise RankdError(suggest(kind, list(NETWORKS)))
        return NETWORKS[kind]
    try:
        found = resolve_name(kind)
    except (ImportError, AttributeError, ValueError) as error:
        raise RankdError(f"it cannot be imported: {error}.") from None
    if not (isinstance(found, type) and issubclass(found, Network)):
        raise RankdError("it is not a subclass of rankd_training.models.network.Network.")
    return found
