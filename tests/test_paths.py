import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import paths
from harness.errors import UserError


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing_else(tmp_path):
    path = tmp_path / "result.json"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), paths.atomic_write(path) as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_too_little_disk_is_refused_before_the_folder_exists(tmp_path):
    paths.require_space(tmp_path / "not" / "yet", 1)
    with pytest.raises(UserError, match="too little disk space"):
        paths.require_space(tmp_path / "not" / "yet", 10**18)


def test_the_lock_admits_threads_and_refuses_a_second_run(applied):
    def enter(_):
        with paths.cache_lock():
            pass

    with paths.cache_lock():
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(enter, range(16)))
        second = applied.harness("apply")
    assert second.returncode == 2
    assert "another run is using the cache" in second.stderr
    assert applied.harness("apply").returncode == 0


def test_what_a_killed_run_left_is_removed_and_what_another_is_writing_is_not(tmp_path):
    code = "import os, sys, pathlib; from harness import paths\n"
    code += "with paths.atomic_write(pathlib.Path(sys.argv[1])) as p: p.write_text('half'); os.kill(os.getpid(), 9)"
    (users := tmp_path / ".partial-mine").mkdir()
    with paths.atomic_write(tmp_path / "b") as partial:
        subprocess.run([sys.executable, "-c", code, tmp_path / "a"])
        assert len(list(tmp_path.iterdir())) == 3
        paths.write_if_changed(tmp_path / "a", b"whole")
        partial.write_text("whole")
    assert set(tmp_path.iterdir()) == {users, tmp_path / "a", tmp_path / "b"}
