"""What both ends know of the proto: framing, conversions and credentials."""
