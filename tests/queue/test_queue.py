"""`harness queue`, against a mock of GitHub."""

import pytest


@pytest.fixture
def take(queue, github):
    """The number that `queue next` hands to the workflow, or None."""

    def run():
        status, out, _ = queue("next")
        assert status == 0
        if not out:
            return None
        number = int(out.splitlines()[0].removeprefix("number="))
        assert out == f"number={number}\ncommit={github.head(number)}\n"
        return number

    return run


@pytest.fixture
def finish(queue, github, measured):
    return lambda number, **candidate: queue("finish", number, github.head(number), measured("candidate", **candidate))


def test_each_gets_one_turn_oldest_first_whether_it_passes_or_not(github, take, finish):
    numbers = [github.open(approved=False) for _ in range(3)]
    for number in reversed(numbers):
        github.review(number)
    for number, ns in zip(numbers, (1000, 1100, 900), strict=True):
        assert (take(), github.status(number)) == (number, "pending")
        assert finish(number, ns=ns)[0] == 0
    assert take() is None
    assert list(map(github.status, numbers)) == ["success", "failure", "success"]
    assert [number for number, _ in github.comments] == numbers
    assert github.dispatches == [{"ref": "main"}] * 3


def test_a_run_that_is_lost_drops_nothing(github, take, finish):
    first, _ = github.open(), github.open()
    assert (take(), take()) == (first, first)
    github.outage = "comments"
    status, _, err = finish(first)
    assert (status, "502" in err, err.count("\n")) == (2, True, 1)
    assert take() == first


def test_lists_are_read_past_their_first_page(github, take):
    for _ in range(100):
        github.pulls[github.open()]["locked"] = True
    last = github.open(approved=False)
    for _ in range(100):
        github.review(last, "COMMENTED")
    github.review(last)
    assert take() == last


@pytest.mark.parametrize(
    ("reviews", "due"),
    [
        ([], False),
        ([{"by": "owner"}], True),
        ([{"by": "passer-by"}], False),
        ([{"by": "some[bot]"}, {"by": None}], False),
        ([{"state": "COMMENTED", "body": "/gpu\r\n"}], True),
        ([{"state": "COMMENTED", "body": "/gpu", "by": "passer-by"}], False),
        ([{"state": "COMMENTED", "body": "no /gpu yet"}], False),
        ([{"state": "PENDING", "body": "/gpu"}], False),
        ([{"state": "DISMISSED"}], False),
        ([{}, {"state": "CHANGES_REQUESTED"}], False),
        ([{"state": "CHANGES_REQUESTED"}, {}], True),
        ([{}, {"state": "COMMENTED", "body": None}, {"state": "CHANGES_REQUESTED", "by": "passer-by"}], True),
    ],
)
def test_only_a_maintainers_standing_approval_counts(github, take, reviews, due):
    number = github.open(approved=False)
    for review in reviews:
        github.review(number, **review)
    assert take() == (number if due else None)


def test_an_approval_is_for_one_commit(github, take):
    number = github.open()
    old, (approval,) = github.head(number), github.reviews[number]
    github.push(number)
    assert take() is None
    approval["commit_id"] = github.head(number)  # as GitHub may do after a rebase
    assert take() is None
    approval |= {"commit_id": old, "submitted_at": github.now()}  # from a page that was opened before the push
    assert take() is None
    github.review(number)
    assert take() == number


@pytest.mark.parametrize(
    "change",
    [
        lambda github: github.runs[0].update(conclusion="failure"),
        lambda github: github.runs[0].update(conclusion=None),
        lambda github: github.runs[0].update(event="push"),
        lambda github: (github.push(1, "failure", github.head(1)), github.review(1)),
        lambda github: github.pulls[1].update(state="closed"),
        lambda github: github.pulls[1].update(base="other"),
    ],
)
def test_one_that_is_not_ready_holds_up_no_other(github, take, change):
    github.open()
    change(github)
    second = github.open()
    assert take() == second


def test_a_verdict_is_for_one_request_and_commit_until_a_maintainer_asks_again(github, take, finish):
    first = github.open(approved=False)
    second = github.open(commit=github.head(first))
    github.review(first)
    finish(first)
    assert take() == second
    finish(second)
    assert take() is None
    github.review(first, "COMMENTED", body="/gpu")
    assert take() == first


def test_a_push_during_the_run_does_not_inherit_its_verdict(github, take, queue, measured):
    number = github.open()
    commit = github.head(take())
    github.push(number)
    github.review(number)
    queue("finish", number, commit, measured("candidate"))
    assert commit in github.comments[0][1]
    assert take() == number


@pytest.mark.parametrize(
    ("candidate", "state", "line"),
    [
        ({}, "success", "- check: passed\n- ab: passed\n- eval: passed\n"),
        ({"passed": False}, "failure", "- check: FAILED: check logits failed"),
        ({"ns": 1100}, "failure", "- ab: FAILED: x: a regression"),
        ({"names": ["<b>|y"]}, "failure", r"| \<b\>\|y"),
        ({"error": 0.02}, "failure", "the accuracy fell from 0.9900 to 0.9800"),
        ({"gpu": "Other GPU"}, "failure", "Measure both on one model of GPU"),
        ({"names": ["x", *(f"{n} {'y' * 900}" for n in range(50))]}, "success", "The rest is cut off."),
    ],
)
def test_the_comment_holds_the_gates_report(github, finish, candidate, state, line):
    number = github.open()
    assert finish(number, **candidate)[0] == 0
    ((_, comment),) = github.comments
    assert github.status(number) == state
    assert comment.startswith(f"## The GPU gate {'passed' if state == 'success' else 'failed'}")
    assert line in comment
    assert "/some/repo/actions/runs/7" in comment


@pytest.mark.parametrize(
    ("file", "content", "state", "message"),
    [
        ("candidate/ab.json", None, "failure", "there is no result"),
        ("candidate/eval.json", None, "failure", "there is no result"),
        ("candidate/check.json", '{"kind": "ch', "failure", "is damaged"),
        ("baseline/eval.json", None, "success", "eval: not judged"),
    ],
)
def test_a_missing_or_damaged_file_gets_a_verdict(github, queue, measured, file, content, state, message):
    number, folder = github.open(), measured("candidate")
    (folder / file).write_text(content) if content else (folder / file).unlink()
    assert queue("finish", number, github.head(number), folder)[0] == 0
    assert github.status(number) == state
    assert message in github.comments[0][1]


@pytest.mark.parametrize("baseline", [{"gpu": None}, {"names": []}])
def test_a_fault_of_the_runner_or_of_main_is_not_the_requests(github, take, finish, measured, baseline):
    number = github.open()
    measured("baseline", **baseline)
    status, _, err = finish(number, **baseline)
    assert (status, github.comments, github.dispatches) == (2, [], [])
    assert "stays in the queue" in err
    assert take() == number


def test_bad_input_gets_one_message(queue, monkeypatch, measured):
    assert "'main' is not a commit" in queue("finish", 1, "main", measured("candidate"))[2]
    monkeypatch.setenv("GITHUB_TOKEN", "expired")
    status, out, err = queue("next")
    assert (status, out, "401" in err, "expired" in err) == (2, "", True, False)
    monkeypatch.delenv("GITHUB_TOKEN")
    assert queue("next") == (2, "", "error: GITHUB_TOKEN is not set. This command is a step of the workflow gpu.yml.\n")


def test_a_request_that_is_taken_again_and_again_gets_one_pending_status(github, take):
    number = github.open()
    assert [take(), take(), take()] == [number] * 3
    assert len(github.statuses[github.head(number)]) == 1
