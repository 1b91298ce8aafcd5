"""What a draw asks of its windows."""

from typing import NamedTuple


class Shape(NamedTuple):
    length: int
    within_episode: bool = False
    # If not 0, these are transitions: two steps of one episode, with the frames to stack behind them.
    frame_stack: int = 0
    # If not 0, the windows lie in the reservoir, each within one splice of this length.
    splice: int = 0

    @classmethod
    def of_transitions(cls, frame_stack: int) -> "Shape":
        return cls(2, True, frame_stack)


TRANSITION = Shape.of_transitions(1)


def no_window_message(table: str, shape: Shape, steps: int, longest: int | None, capacity: int) -> str:
    """Why a table that holds `steps` has no window. `longest` is of its streams, or of its episodes."""
    wanted = "transition" if shape.frame_stack else f"window of {shape.length} steps"
    scope = " within one episode" if shape.within_episode and not shape.frame_stack else ""
    message, remedy = f"{table} has no {wanted}{scope}: it holds {steps} steps", "Write more steps"
    if longest is not None:
        message += f", and its longest {'episode' if shape.within_episode else 'stream'} has {longest}"
        if longest < shape.length:
            message += f", which is {shape.length - longest} short"
    if shape.length > capacity:
        message += f". Its capacity is only {capacity}"
    if scope and steps >= shape.length:
        remedy = "Ask for shorter windows, leave out within_episode"
    return f"{message}. {remedy}, or wait longer."
