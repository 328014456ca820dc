"""Which pull request is next. The queue is worked out from GitHub's records each time, so a lost run loses nothing.

Only a number and a commit hash pass between the workflow's jobs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from harness.queue.github import Repository
from harness.queue.verdict import Verdict

BRANCH = "main"
PRECHECK = "precheck.yml"
WORKFLOW = "gpu.yml"
CONTEXT = "gpu"

# GitHub lets nobody approve their own pull request, so a review that says just this counts too.
_REQUEST = "/gpu"
_MAINTAINERS = ("admin", "write")
_MAX_COMMENT = 60_000  # GitHub refuses a comment of more than 65,536 characters.


@dataclass(frozen=True)
class Entry:
    """A pull request at one commit. Neither its title nor its branch is ever read."""

    number: int
    commit: str

    @property
    def label(self) -> str:
        """Starts the description of its statuses, since two pull requests may share a commit."""
        return f"#{self.number}: "


def waiting(repository: Repository) -> Iterator[Entry]:
    """The open pull requests that passed the precheck, are approved and lack a verdict, oldest first."""
    for pull in repository.all("pulls", state="open", base=BRANCH, sort="created", direction="asc"):
        entry = Entry(pull["number"], pull["head"]["sha"])
        # A locked pull request could take no report, and would hold up the rest for ever.
        if not pull["locked"] and _is_due(repository, entry):
            yield entry


def start(repository: Repository, entry: Entry) -> None:
    """A pending status does not take the entry out of the queue. It is set once, since a commit can have only 1000."""
    newest = next(_statuses(repository, entry), None)
    if not newest or newest["state"] != "pending":
        _set_status(repository, entry, "pending", "being measured")


def finish(repository: Repository, entry: Entry, verdict: Verdict) -> None:
    """Comment, then take the entry out of the queue, then start the run that takes the next."""
    outcome = "passed" if verdict.passed else "failed"
    report = verdict.markdown
    if len(report) > _MAX_COMMENT:
        report = report[:_MAX_COMMENT].rpartition("\n")[0] + "\n\nThe rest is cut off."
    heading = f"## The GPU gate {outcome}\n\nCommit {entry.commit}, merged into `{BRANCH}`."
    body = f"{heading} [The run]({repository.run}) has the log and the result files.\n\n{report}"
    repository.post(f"issues/{entry.number}/comments", body=body)
    _set_status(repository, entry, "success" if verdict.passed else "failure", f"the gate {outcome}")
    repository.post(f"actions/workflows/{WORKFLOW}/dispatches", ref=BRANCH)


def _is_due(repository: Repository, entry: Entry) -> bool:
    approved = _approved_at(repository, entry)
    if not approved or approved <= _judged_at(repository, entry):
        return False
    answer = repository.get(f"actions/workflows/{PRECHECK}/runs", head_sha=entry.commit, event="pull_request")
    precheck = max(answer["workflow_runs"] if answer else [], key=lambda run: run["id"], default=None)
    # After a rebase, GitHub can credit an old approval to the new commit. Each push starts a precheck, which dates it.
    return precheck is not None and precheck["conclusion"] == "success" and precheck["created_at"] < approved


def _approved_at(repository: Repository, entry: Entry) -> str:
    """When a maintainer last approved this commit, or "". Times are in UTC, and sort as text."""
    standing: dict[str, Any] = {}
    for review in repository.all(f"pulls/{entry.number}/reviews"):
        decides = review["state"] in ("CHANGES_REQUESTED", "DISMISSED") or _approves(review)
        if decides and review["user"]:
            standing[review["user"]["login"]] = review
    times = (
        review["submitted_at"]
        for login, review in standing.items()
        if _approves(review) and review["commit_id"] == entry.commit and _maintains(repository, login)
    )
    return max(times, default="")


def _approves(review: Any) -> bool:
    state, body = review["state"], review["body"] or ""
    return bool(state == "APPROVED" or (state == "COMMENTED" and body.strip() == _REQUEST))


def _maintains(repository: Repository, login: str) -> bool:
    """Anyone can review a public repository, so the reviewer's permission decides."""
    answer = repository.get(f"collaborators/{quote(login)}/permission")
    return answer is not None and answer["permission"] in _MAINTAINERS


def _judged_at(repository: Repository, entry: Entry) -> str:
    judged = (status for status in _statuses(repository, entry) if status["state"] in ("success", "failure"))
    return max((status["created_at"] for status in judged), default="")


def _statuses(repository: Repository, entry: Entry) -> Iterator[Any]:
    """The entry's own, newest first."""
    for status in repository.all(f"commits/{entry.commit}/statuses"):
        if status["context"] == CONTEXT and (status["description"] or "").startswith(entry.label):
            yield status


def _set_status(repository: Repository, entry: Entry, state: str, text: str) -> None:
    status = {"state": state, "context": CONTEXT, "description": entry.label + text, "target_url": repository.run}
    repository.post(f"statuses/{entry.commit}", **status)
