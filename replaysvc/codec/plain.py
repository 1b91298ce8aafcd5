"""The rows as they are."""

from replaysvc.codec.framing import BadPart, Bytes, Output


class Plain:
    fixed_width = True

    def check(self, payload: Bytes, whole: int, row_bytes: int) -> None:
        if len(payload) != whole:
            raise BadPart(f"it holds {len(payload)} bytes, but its rows need {whole}")

    def decode(self, payload: Bytes, whole: int, skip: int, out: Output, low: int, high: int) -> None:
        if len(payload) != whole:
            raise BadPart("it has another size than its rows")
        out.data[low:high], out.written = payload[skip : skip + high - low], high
