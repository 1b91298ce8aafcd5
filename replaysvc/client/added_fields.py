"""Gives a table one more field."""

from typing import Any

import numpy as np

from replaysvc.client import values
from replaysvc.client.link import Link
from replaysvc.core import limits
from replaysvc.core.errors import SchemaError, quoted
from replaysvc.core.schema import Field, Schema, check_specs
from replaysvc.protocol import wire
from replaysvc.v1 import replay_pb2 as pb

_DEFAULT_BYTES = 4 << 20  # a default travels in one message


def add_field(link: Link, name: str, dtype: Any, shape: Any, default: Any) -> None:
    name = limits.check_name("field name", name, SchemaError)
    alone = Schema.lay_out(check_specs({name: (dtype, shape)}), lambda _: False)
    add_encoded(link, alone.field(name), _encoded(alone.field(name), default))


def add_encoded(link: Link, field: Field, default: bytes) -> None:
    """`default` is the bytes of one value."""
    description = link.require(wire.ADDED_FIELDS)
    if not description.has_fields:
        raise SchemaError(
            f"The table {quoted(link.name)} has no fields yet, so {quoted(field.name)} cannot be added to "
            "them. Give it in the first step, or in create_table's fields=."
        )
    sent = pb.Field(name=field.name, dtype=field.dtype_name, shape=field.shape, default_value=default)
    link.describe("AddField", pb.AddFieldRequest(table=link.name, field=sent))


def _encoded(field: Field, default: Any) -> bytes:
    if field.nbytes > _DEFAULT_BYTES:
        raise SchemaError(
            f"Field {quoted(field.name)} takes {field.nbytes} bytes a step; for a field that is added, "
            f"the limit is {_DEFAULT_BYTES}."
        )
    array = values.as_array(field.name, default)
    try:
        return values.convert(field, default if array.ndim else np.broadcast_to(array, field.shape)).tobytes()
    except SchemaError as error:
        problem = str(error).partition(" A table takes")[0]  # that advice is about first steps
        raise SchemaError(
            f"The default must be one number, or a whole value of its field. {problem}"
        ) from None
