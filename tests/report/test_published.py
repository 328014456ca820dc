import pytest

from harness import paths
from harness.cli.main import main

RESULTS = paths.data("bench") / "results"


@pytest.mark.parametrize(
    ("name", "status", "figure"),
    [
        ("attention-eval-cpu", 0, "0.9653"),
        ("attention-quality-135m", 1, "0.0346"),
        ("attention-quality-360m", 1, "0.0471"),
    ],
)
def test_a_published_result_opens_with_its_figure_and_its_verdict(capsys, name, status, figure):
    with pytest.raises(SystemExit) as ending:
        main(["report", str(RESULTS / f"{name}.json"), "--format", "markdown"])
    assert (ending.value.code, figure in capsys.readouterr().out) == (status, True)
