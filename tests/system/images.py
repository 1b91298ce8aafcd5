"""Builds the images with Buildah, in a store of the tests' own, with no Docker engine and no registry."""

import os
import ssl
import tempfile
from pathlib import Path

from tests.system.programs import CACHE, ROOT, attempt, run

BASE = "localhost/replaysvc-base:bookworm"
SERVER, EXAMPLES = "localhost/replaysvc", "localhost/replaysvc-examples"


def podman_settings(folder, runtime):
    """Variables that leave the machine's own containers and settings alone. Images are kept between runs."""
    (folder / "storage.conf").write_text(
        f'[storage]\ndriver = "overlay"\ngraphroot = "{CACHE}/images"\nrunroot = "{runtime}/storage"\n'
    )
    (folder / "containers.conf").write_text(
        f"""
        [containers]
        default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
        [network]
        network_backend = "cni"
        network_config_dir = "{folder}/networks"
        [engine]
        runtime = "runc"
        cgroup_manager = "cgroupfs"
        events_logger = "file"
        lock_type = "file"
        static_dir = "{folder}/state"
        tmp_dir = "{runtime}/podman"
        volume_path = "{folder}/volumes"
        """
    )
    return {
        "CONTAINERS_STORAGE_CONF": f"{folder}/storage.conf",
        "CONTAINERS_CONF": f"{folder}/containers.conf",
    }


def _make_base():
    """Debian's Python, in place of the official image."""
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, "base.tar")
        packages = "--include=python3,python3-venv,ca-certificates"
        run("mmdebstrap", "--variant=apt", packages, "bookworm", archive, timeout=900)
        run("podman", "import", "--change", "ENV PATH=/usr/local/bin:/usr/bin:/bin:/usr/sbin", archive, BASE)


def build():
    # An interrupted run leaves containers in the store, which hold on to their names.
    for container in run("podman", "ps", "--all", "--external", "--quiet").split():
        run("podman", "rm", "--force", container)
    if attempt("podman", "image", "exists", BASE).returncode:
        _make_base()
    trusted = os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile
    flags = ["--isolation=chroot", "--format=docker", "--layers", "--pull-never", "--file=deploy/Dockerfile"]
    flags += [f"--build-arg=BASE_IMAGE={BASE}", *([f"--secret=id=ca,src={trusted}"] if trusted else [])]
    # The first stage is named only so that pruning spares it. The last build takes the default target.
    for choice in (
        ["--target=dependencies", "--tag=localhost/replaysvc-dependencies"],
        ["--target=examples", f"--tag={EXAMPLES}"],
        [f"--tag={SERVER}"],
    ):
        run("buildah", "build", *flags, *choice, ".", cwd=ROOT, timeout=900)
    run("podman", "image", "prune", "--force")
