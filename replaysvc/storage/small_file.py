"""Small files that are read and replaced whole: a preamble, a body and its checksum."""

from replaysvc.storage import format
from replaysvc.storage.directory import Directory
from replaysvc.storage.format import Damage

META, IMPORTS = "meta", "imports"
_KINDS = {META: format.META, IMPORTS: format.IMPORTS}


def write(directory: Directory, name: str, body: bytes) -> None:
    """Durable once it returns."""
    directory.write_whole(name, [format.preamble(_KINDS[name]), format.with_checksum(body)])
    directory.sync()


def read(directory: Directory, name: str) -> bytes:
    file = directory.open_once(name)
    data = file.read(0, file.size())
    format.check_preamble(data, _KINDS[name], name)
    body = format.without_checksum(data[format.PREAMBLE_BYTES :])
    if body is None:
        raise Damage(name, "fails its checksum")
    return body
