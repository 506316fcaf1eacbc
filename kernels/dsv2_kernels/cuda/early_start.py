"""A pass over compiled programs that decides which of our kernels may let the next kernel start early.

XLA's fusions read with non-coherent loads, which are safe only if what they read was complete before they began. So
every call of ours is lowered with `early_start = false`, and this pass turns that on only where the next launch and
all that reads the call's results are calls of ours, which wait for their inputs and then read coherently. A program
that never meets the pass is only slower.

A program's own results need no such care. Each chain of early starts ends in a kernel that starts nothing early, and
that one has waited for the whole chain.

A kernel that starts early may read no operand before its wait, since even a weight can be the result of the kernel
before. A call with the attribute `settled = 0` is told there, by a bit for each operand, which of them it may read.
The experts' second launch also reads the ids or the plan, which their first waits for before it lets anything start.
The grouped experts' way down goes further, for reasons that experts/grouped/call.cuh gives.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

from google.protobuf import descriptor_pb2, message_factory
from jax.extend import xla

_OFF, _ON = b"early_start = false", b"early_start = true"
_UNSETTLED = b"settled = 0 : i32"
_VIEWS = {"bitcast", "get-tuple-element", "opt-barrier"}  # These launch nothing: what counts is who reads them.
_NO_LAUNCH = _VIEWS | {"constant", "parameter", "tuple"}


@functools.cache
def _module_type() -> Any:
    """The few fields of XLA's `HloModuleProto` that matter here. Protobuf carries all the others along unread."""
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="dsv2_hlo.proto", syntax="proto3")
    names = ("Op", "Computation", "Order", "Entry", "Schedule", "Module")
    instruction, computation, order, entry, schedule, module = (file.message_type.add(name=name) for name in names)
    instruction.field.add(name="opcode", number=2, type=field.TYPE_STRING)
    instruction.field.add(name="tuple_index", number=13, type=field.TYPE_INT64)
    instruction.field.add(name="id", number=35, type=field.TYPE_INT64)
    instruction.field.add(name="operand_ids", number=36, type=field.TYPE_INT64, label=field.LABEL_REPEATED)
    instruction.field.add(name="backend_config", number=43, type=field.TYPE_BYTES)
    computation.field.add(name="instructions", number=2, type_name="Op", label=field.LABEL_REPEATED)
    computation.field.add(name="id", number=5, type=field.TYPE_INT64)
    computation.field.add(name="root_id", number=6, type=field.TYPE_INT64)
    order.field.add(name="instruction_ids", number=1, type=field.TYPE_INT64, label=field.LABEL_REPEATED)
    entry.field.add(name="computation_id", number=1, type=field.TYPE_INT64)
    entry.field.add(name="order", number=2, type_name="Order")
    schedule.field.add(name="entries", number=1, type_name="Entry", label=field.LABEL_REPEATED)
    module.field.add(name="schedule", number=7, type_name="Schedule")
    module.field.add(name="computations", number=3, type_name="Computation", label=field.LABEL_REPEATED)
    return message_factory.GetMessages([file])["Module"]


def _followed_only_by_our_calls(computation: Any, order: Iterable[int]) -> list[Any]:
    users = defaultdict(list)
    for instruction in computation.instructions:
        for operand in instruction.operand_ids:
            users[operand].append(instruction)

    def readers(instruction: Any) -> Iterator[Any]:
        for user in users[instruction.id]:
            if user.opcode in _VIEWS:
                yield from readers(user)
            elif (user.opcode, user.id) != ("tuple", computation.root_id):
                yield user

    ours = {each.id: each for each in computation.instructions if _OFF in each.backend_config}
    launching = {each.id for each in computation.instructions if each.opcode not in _NO_LAUNCH}
    launches = pairwise(filter(launching.__contains__, order))
    before_ours = [ours[first] for first, second in launches if first in ours and second in ours]
    return [call for call in before_ours if {reader.id in ours for reader in readers(call)} == {True}]


def _settled_operands(computation: Any, order: Iterable[int]) -> Iterator[tuple[Any, int]]:
    """Each call that asks, with a bit for each operand that no launch of this computation makes.

    What ran before the computation may still overlap with its first chain of early starts, so nothing is settled there.
    """
    instructions = {each.id: each for each in computation.instructions}

    def is_given(operand: int, path: tuple[int, ...] = ()) -> bool:
        source = instructions[operand]
        if source.opcode == "get-tuple-element":
            return is_given(source.operand_ids[0], (source.tuple_index, *path))
        if source.opcode == "tuple" and path:
            return is_given(source.operand_ids[path[0]], path[1:])
        if source.opcode in _VIEWS:
            return is_given(source.operand_ids[0], path)
        return source.opcode in ("constant", "parameter")

    in_first_chain = True
    for each in map(instructions.__getitem__, order):
        if not in_first_chain and _UNSETTLED in each.backend_config:
            yield each, sum(1 << index for index, operand in enumerate(each.operand_ids[:31]) if is_given(operand))
        if each.opcode == "fusion" or _OFF in each.backend_config:
            in_first_chain = False


def allow_early_starts(serialised: bytes) -> bytes | None:
    """A scheduled HLO module with early starts turned on where they are safe, or None if it has no call of ours."""
    if _OFF not in serialised:
        return None
    module = _module_type().FromString(serialised)
    orders = {entry.computation_id: entry.order.instruction_ids for entry in module.schedule.entries}
    for computation in module.computations:
        order = orders.get(computation.id, ())
        for call in _followed_only_by_our_calls(computation, order):
            call.backend_config = call.backend_config.replace(_OFF, _ON)
        for call, bits in _settled_operands(computation, order):
            call.backend_config = call.backend_config.replace(_UNSETTLED, b"settled = %d : i32" % bits)
    return module.SerializeToString()


@functools.cache
def install() -> None:
    """Adds the pass to every later compilation for CUDA in this process."""
    _module_type()  # Here, and not in one of the compiler's threads.
    stage = xla.PipelineStage.POST_SCHEDULER
    xla.register_hlo_module_transformation(allow_early_starts, name="dsv2-early-start", stage=stage, platforms="cuda")
