"""The portable `value_up`: the formula, with its operands left in their own dtype."""

from jaxtyping import Array

from dsv2_kernels.value_up.reference import Signature, formula
from dsv2_platforms import Candidate, Target


def run(target: Target, signature: Signature, o: Array, kv_b: Array) -> Array:
    return formula(signature, o, kv_b)


CANDIDATE = Candidate[Signature]("xla", run)
