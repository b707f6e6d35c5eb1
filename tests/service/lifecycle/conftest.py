from tests.service.cli.conftest import either, remote, trtcache  # noqa: F401
from tests.support.desk import desk, folder  # noqa: F401
