"""What a scan of a table's folder finds, in any format."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from replaysvc.storage import format, meta, small_file
from replaysvc.storage.directory import TEMPORARY, Directory
from replaysvc.storage.edit import Edit
from replaysvc.storage.format import LOST_FILE, Damage
from replaysvc.storage.journal import Replayed
from replaysvc.storage.manifest import Copies
from replaysvc.storage.meta import TableMeta
from replaysvc.storage.patch import Patch


@dataclass
class Found:
    directory: Directory
    present: list[str]  # the folder's names
    meta: TableMeta | None = None
    meta_file_is_current: bool = False
    stored: Edit = field(default_factory=Edit)  # the sum of the manifest
    manifest: Copies = field(default_factory=Copies)
    manifest_is_current: bool = True
    log: Replayed = field(default_factory=Replayed)
    patches: list[Patch] = field(default_factory=list)
    checkpoints: dict[str, tuple[str, dict[str, int]]] = field(
        default_factory=dict
    )  # by name: file, held files
    damage: list[Damage] = field(default_factory=list)
    cut_segments: dict[int, int] = field(default_factory=dict)  # the bytes that are left of each
    lost: list[tuple[int, int, int]] = field(default_factory=list)  # (stream, start, stop) of damaged patches
    lost_steps: int = 0  # that nothing above lists any more
    to_quarantine: list[str] = field(default_factory=list)  # damaged files, and those that depend on them
    to_copy: list[str] = field(default_factory=list)  # damaged files that are about to be written anew
    leftovers: list[str] = field(default_factory=list)  # what a crash left half made or half deleted

    @contextmanager
    def noting_damage(self, name: str) -> Iterator[None]:
        try:
            yield
        except (Damage, OSError) as error:
            if isinstance(error, OSError) and error.errno not in LOST_FILE:
                raise
            self.damage.append(error if isinstance(error, Damage) else format.unreadable(name, error))
            if name in self.present:
                self.to_quarantine.append(name)

    def read_small_files(self, *copies: TableMeta | None) -> None:
        """Choose the newest among `meta` and its copies, and check `imports`."""
        from_file = None
        with self.noting_damage(meta.NAME):
            from_file = meta.load(self.directory)
        self.meta = max(filter(None, (from_file, *copies)), key=lambda copy: copy.revision, default=None)
        self.meta_file_is_current = from_file is not None and self.meta is from_file
        if small_file.IMPORTS in self.present:
            with self.noting_damage(small_file.IMPORTS):
                small_file.read(self.directory, small_file.IMPORTS)
        self.leftovers += [name for name in self.present if name.endswith(TEMPORARY)]
