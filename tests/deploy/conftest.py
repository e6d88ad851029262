import fcntl
import os

import pytest

from tests.deploy.images import build_images
from tests.deploy.podman import Host, require_containers
from tests.support.programs import Programs


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """A store with the base image and ours. One of xdist's workers builds it for all."""
    require_containers()
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "images"
    folder.mkdir(exist_ok=True)
    with (folder / "store").open("a+") as note:
        fcntl.flock(note, fcntl.LOCK_EX)
        note.seek(0)
        if store := note.read():
            return store
        build = tmp_path_factory.mktemp("build")
        with Host(Programs(build)) as host:
            build_images(host, build)
        note.write(str(host.root))
    return host.root


@pytest.fixture
def host(programs, images):
    with Host(programs, images) as host:
        yield host
