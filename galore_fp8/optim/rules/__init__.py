"""Update rules: how low-rank gradients become a direction. A new one is a file and a line here."""

from galore_fp8.optim.rules.adam import Adam
from galore_fp8.optim.rules.orthogonal import OrthogonalMomentum
from galore_fp8.optim.rules.rule import Rule

RULES: dict[str, type[Rule]] = {"adam": Adam, "orthogonal": OrthogonalMomentum}
