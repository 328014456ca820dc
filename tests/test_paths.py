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
