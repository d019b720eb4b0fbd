import psutil
import pytest

from flexspec.system.memory import MIB, free_host_bytes

MEMINFO = {"proc/meminfo": "MemTotal:  9000000 kB\nMemAvailable:  8192000 kB\nHugePages_Total: 0\n"}


def group(folder, limit, used, file_cache):
    limit, used, file_cache = (n if n == "max" else n * MIB for n in (limit, used, file_cache))
    if "/memory" in folder:
        names, counter = ("limit_in_bytes", "usage_in_bytes"), "total_inactive_file"
    else:
        names, counter = ("max", "current"), "inactive_file"
    contents = [f"{limit}\n", f"{used}\n", f"anon 5\n{counter} {file_cache}\n"]
    files = (f"sys/fs/{folder}/memory.{name}" for name in (*names, "stat"))
    return dict(zip(files, contents, strict=True))


@pytest.mark.parametrize(
    ("membership", "groups", "free_mib"),
    [
        (None, {}, 8000),
        ("0::/\n", group("cgroup", "max", 500, 0), 8000),
        ("0::/\n", group("cgroup", 4000, 3900, 900), 1000),
        (
            "0::/job/step\n",
            group("cgroup/job/step", "max", 100, 0) | group("cgroup/job", 2000, 500, 0),
            1500,
        ),
        ("3:cpu,cpuacct:/x\n2:memory:/docker/id\n", group("cgroup/memory", 3000, 1000, 500), 2500),
    ],
    ids=["no-groups", "no-limit", "container", "slurm", "version-1"],
)
def test_a_containers_limit_counts(tmp_path, membership, groups, free_mib):
    files = MEMINFO | groups | ({"proc/self/cgroup": membership} if membership else {})
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert free_host_bytes(tmp_path) == free_mib * MIB


def test_this_machines_figure_is_plausible():
    assert 0 < free_host_bytes() <= psutil.virtual_memory().total
