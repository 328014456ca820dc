"""The few calls of GitHub's REST API that the queue makes."""

import json
import os
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass, field
from http.client import HTTPException
from itertools import count
from typing import Any, Self
from urllib.error import HTTPError
from urllib.parse import urlencode

from harness.errors import UserError

_PAGE = 100
_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Repository:
    """`api` is the repository's address in the API, and `run` that of this workflow run's page."""

    api: str
    run: str
    token: str = field(repr=False)

    @classmethod
    def of_workflow(cls) -> Self:
        """The repository whose workflow runs this."""
        try:
            env, name = os.environ, os.environ["GITHUB_REPOSITORY"]
            run = f"{env['GITHUB_SERVER_URL']}/{name}/actions/runs/{env['GITHUB_RUN_ID']}"
            return cls(f"{env['GITHUB_API_URL']}/repos/{name}", run, env["GITHUB_TOKEN"])
        except KeyError as error:
            raise UserError(f"{error.args[0]} is not set. This command is a step of the workflow gpu.yml.") from None

    def get(self, path: str, **query: object) -> Any:
        """The answer, or None if there is no such thing."""
        return self._call(f"{path}?{urlencode(query)}", None)

    def all(self, path: str, **query: object) -> Iterator[Any]:
        """The items on every page of a list."""
        for page in count(1):
            items = self.get(path, **query, per_page=_PAGE, page=page)
            if items is None:
                raise UserError(f"GitHub does not show {path}. Check the workflow's permissions.")
            yield from items
            if len(items) < _PAGE:
                return

    def post(self, path: str, **body: object) -> None:
        self._call(path, json.dumps(body).encode())

    def _call(self, path: str, body: bytes | None) -> Any:
        headers = {"Accept": "application/vnd.github+json", "Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.api}/{path}", body, headers)
        request.add_unredirected_header("Authorization", f"Bearer {self.token}")
        try:
            with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
                return json.loads(response.read() or "null")
        except (OSError, HTTPException, ValueError) as error:
            if body is None and isinstance(error, HTTPError) and error.code == 404:
                return None
            raise UserError(f"GitHub failed on {path}: {error}. The queue is kept for the next run.") from None
