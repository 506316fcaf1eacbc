"""The portable `mla_absorb`: the formula, with its operands left in their own dtype."""

from jaxtyping import Array

from dsv2_kernels.mla_absorb.reference import Absorbed, Signature, formula
from dsv2_platforms import Candidate, Target


def run(target: Target, signature: Signature, *arrays: Array) -> Absorbed:
    return formula(signature, *arrays)


CANDIDATE = Candidate[Signature]("xla", run)
