"""Imports point one way: adapters -> client, server -> engine -> storage, sampling -> shared words."""

import ast
from pathlib import Path

import replaysvc

PACKAGE = Path(replaysvc.__file__).parent
SHARED = {
    *(
        "batch",
        "checksum",
        "codec",
        "credentials",
        "errors",
        "grid",
        "limits",
        "machine",
        "nested",
        "paths",
        "policies",
        "threads",
        "tokens",
    ),
    *("schema", "settings", "step_ids", "tensors", "transitions", "units", "v1", "weights", "wire"),
}
BELOW = {
    "storage": set(),
    "sampling": set(),
    "engine": {"storage", "sampling"},
    "client": {"engine", "sampling"},
    "server": {"engine", "storage", "sampling"},
} | {name: set() for name in SHARED}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    wrong = []
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in imports_of(path) if layer in BELOW else ():
            top, target = [*name.split("."), ""][:2]
            upward = top == "replaysvc" and target not in {layer, "__version__", *BELOW[layer], *SHARED}
            if upward or (top == "grpc" and layer not in ("client", "server")):
                wrong.append(f"{path.relative_to(PACKAGE)} imports {name}")
    assert wrong == []
