import subprocess
import sys

_SCRIPT = """
import resource
from trtcache_service.build.process.memory import prepare_heap

assert prepare_heap(1 << 20) is None
thread = prepare_heap(32 << 20)
written = b"x" * (16 << 20)  # while its pages are being brought in
thread.join()
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
more = b"y" * (64 << 20)
print(written.count(b"x") >> 20, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10)
"""


def test_a_build_finds_its_memory_brought_in_and_nothing_is_overwritten():
    output = subprocess.run([sys.executable, "-c", _SCRIPT], capture_output=True, text=True, check=True).stdout
    written_mib, grown_mib = map(int, output.split())
    assert written_mib == 16
    assert grown_mib < 8
