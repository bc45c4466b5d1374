import psutil
import pytest

from sweeper.devices.cpu.memory import total_and_free_bytes

MIB = 2**20
VERSION_2 = {
    "proc/self/cgroup": "0::/job/step\n",
    "sys/fs/cgroup/job/step/memory.max": "max\n",
    "sys/fs/cgroup/job/memory.max": 100 * MIB,
    "sys/fs/cgroup/job/memory.current": 60 * MIB,
    "sys/fs/cgroup/job/memory.stat": f"anon {10 * MIB}\ninactive_file {50 * MIB}\n",
}
VERSION_1 = {  # Inside a container, its own group is at the top of the mount.
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 100 * MIB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 60 * MIB,
    "sys/fs/cgroup/memory/memory.stat": f"active_file 1\ntotal_active_file {50 * MIB}\n",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_a_containers_limit_counts_and_its_file_cache_is_free(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    assert total_and_free_bytes(tmp_path) == (100 * MIB, 90 * MIB)


def test_without_a_limit_the_memory_is_the_hosts(tmp_path):
    assert total_and_free_bytes(tmp_path)[0] == psutil.virtual_memory().total
