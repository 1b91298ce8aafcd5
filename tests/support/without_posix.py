"""A process that lacks what Windows lacks. The arguments are `client ADDRESS`, or a `replaysvc` command."""

import importlib
import sys

MODULES = ("fcntl", "grp", "pwd", "resource", "termios")
NAMES = {
    "os": "fork forkpty register_at_fork pread preadv pwrite pwritev writev readv posix_fadvise "
    "fdatasync statvfs fstatvfs sched_getaffinity sysconf uname getuid geteuid getpgid killpg setsid "
    "posix_fallocate getloadavg mkfifo chown O_DIRECTORY O_CLOEXEC O_NOFOLLOW O_NONBLOCK",
    "mmap": "MAP_PRIVATE MAP_SHARED MAP_ANONYMOUS MAP_ANON PROT_READ PROT_WRITE",
    "signal": "SIGALRM SIGHUP SIGKILL SIGPIPE SIGUSR1 SIGUSR2 alarm pthread_kill pthread_sigmask setitimer",
    "socket": "AF_UNIX",
    "select": "epoll poll",
    "time": "clock_gettime",
}
# These see that they are on Linux, and rightly use what it has.
LIBRARIES = "concurrent.futures.thread multiprocessing.util random shutil subprocess uuid numpy.random grpc"


def take_posix_away():
    for name in LIBRARIES.split():
        importlib.import_module(name)
    for module, names in NAMES.items():
        for name in names.split():
            vars(importlib.import_module(module)).pop(name, None)
    sys.modules.update(dict.fromkeys(MODULES))


def use_a_server(address):
    import numpy as np

    import replaysvc
    from replaysvc.dreamer import Replay
    from tests.support.steps import check_windows, write_steps

    with replaysvc.connect(address, timeout=60) as store:
        table = store.create_table("train", 1000, selector=replaysvc.Prioritized())
        write_steps(table, 0, 200)
        check_windows(batch := table.sample(4, 10))
        table.update(batch.step_ids, priorities=batch["t"])
        table.flush()
        assert table.stats()["updated"] > 0
        with table.batches(32, 64) as batches:
            for _ in range(5):
                check_windows(next(batches))

        buffer = replaysvc.ReplayBuffer(table=store.create_table("transitions", 100))
        buffer.add([1.0], 0, 0.0, [2.0], False)
        assert buffer.sample(2).next_obs.tolist() == [[2.0], [2.0]]
        buffer.close()

    replay = Replay(length=5, capacity=100, address=address, table="dreamer")
    for t in range(20):
        replay.add({"is_first": t == 0, "is_last": False, "dyn/deter": np.zeros(8, np.float32)})
    batch = replay.sample(2)
    replay.update({"stepid": batch["stepid"], "dyn/deter": np.ones((2, 5, 8), np.float32)})
    replay.save()
    assert replay.table.stats()["updated"] > 0
    replay.close()


if __name__ == "__main__":
    take_posix_away()
    if sys.argv[1] == "client":
        use_a_server(sys.argv[2])
    else:
        from replaysvc.cli import main

        sys.exit(main(sys.argv[1:]))
