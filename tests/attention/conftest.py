import signal
from subprocess import CompletedProcess

import pytest

from harness.cli.main import main


@pytest.fixture
def harness(tmp_path, monkeypatch, capsys):
    """Runs the command in a scratch folder, and in this process, which spares the imports."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda number, handler: signal.getsignal(number))

    def run(*args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main(list(map(str, args)))
        return CompletedProcess(args, ending.value.code, *capsys.readouterr())

    return run
