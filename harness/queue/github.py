"""The few calls of GitHub's REST API that the queue makes."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import httpx

from harness.errors import UserError

_PAGE = "100"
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

    def get(self, path: str, **query: str) -> Any:
        """The answer, or None if there is no such thing."""
        return self._call("GET", f"{self.api}/{path}", params=query)[0]

    def all(self, path: str, **query: str) -> Iterator[Any]:
        """The items on every page of a list."""
        url: str | None = str(httpx.URL(f"{self.api}/{path}", params=query | {"per_page": _PAGE}))
        while url:
            items, url = self._call("GET", url)
            if items is None:
                raise UserError(f"GitHub does not show {path}. Check the workflow's permissions.")
            yield from items

    def post(self, path: str, **body: object) -> None:
        self._call("POST", f"{self.api}/{path}", json=body)

    def _call(self, method: str, url: str, **content: Any) -> tuple[Any, str | None]:
        """The answer, and the address of its next page."""
        headers = {"Accept": "application/vnd.github+json", "Authorization": f"Bearer {self.token}"}
        try:
            response = httpx.request(
                method, url, headers=headers, timeout=_TIMEOUT_SECONDS, follow_redirects=True, **content
            )
            if method == "GET" and response.status_code == httpx.codes.NOT_FOUND:
                return None, None
            answer = response.raise_for_status().json() if response.content or response.is_error else None
        except (httpx.HTTPError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise UserError(f"GitHub failed on {url}: {cause}. The queue is kept for the next run.") from None
        return answer, response.links.get("next", {}).get("url")
