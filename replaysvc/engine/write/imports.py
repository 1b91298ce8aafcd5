"""Which pieces of which sources a table's imported streams hold.

A plan is recorded before its steps are written. Together with the stream's position it says
exactly how much of each piece is in the table, wherever an import was interrupted.
"""

from google.protobuf.message import DecodeError

from replaysvc.core import limits, stream_keys
from replaysvc.core.errors import InvalidRequest
from replaysvc.engine.table.state import TableState, logger
from replaysvc.storage import small_file
from replaysvc.storage.directory import Directory
from replaysvc.storage.format import Damage
from replaysvc.v1 import replay_pb2 as pb

_MAX_PIECES = 1 << 22  # the file is read and replaced whole

Plans = dict[bytes, pb.ImportPlan]  # by token


def load_or_forget(state: TableState) -> Plans:
    """Without its plans, a repeated import of an unchanged source still resumes by position."""
    try:
        body = small_file.read(state.directory, small_file.IMPORTS)
        return {plan.token: plan for plan in pb.Imports.FromString(body).plans}
    except FileNotFoundError:
        return {}
    except (Damage, DecodeError) as damage:
        logger.error("%s: the record of its imports is lost: %s", state.label, damage)
        return {}


def write(directory: Directory, plans: Plans) -> None:
    small_file.write(directory, small_file.IMPORTS, pb.Imports(plans=plans.values()).SerializeToString())


def amend(plans: Plans, changes: list[pb.ImportPlan]) -> None:
    """Check a client's plans, and add them."""
    for change in changes:
        if len(change.token) != stream_keys.SIZE or len(change.keys) != stream_keys.SIZE * len(
            change.lengths
        ):
            raise InvalidRequest(
                f"An import's token, and the key of each piece, must have {stream_keys.SIZE} bytes."
            )
        before = plans.get(change.token, pb.ImportPlan())
        keep = limits.check_int("The number of pieces to keep", change.keep, 0, len(before.lengths))
        lengths = [*before.lengths[:keep], *change.lengths]
        limits.check_int("The steps of an import's plan", sum(lengths), 1, limits.STREAM_STEPS)
        keys = before.keys[: keep * stream_keys.SIZE] + change.keys
        plans[change.token] = pb.ImportPlan(token=change.token, keys=keys, lengths=lengths)
    if len(plans) > limits.STREAMS or sum(len(plan.lengths) for plan in plans.values()) > _MAX_PIECES:
        raise InvalidRequest(f"A table keeps track of at most {_MAX_PIECES} imported files or episodes.")
