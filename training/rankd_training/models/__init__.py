"""The rankers, one file each. A new one needs its file and a line here."""

from rankd_training.models.din import DIN
from rankd_training.models.fibinet import FiBiNET
from rankd_training.models.network import Network

NETWORKS: dict[str, type[Network]] = {
    "fibinet": FiBiNET,
    "din": DIN,
}
