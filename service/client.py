"""A Python client for a running server."""

import time
from base64 import b64encode
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack, cast
from urllib.parse import quote

import requests
from urllib3.exceptions import ReadTimeoutError

from service.batching import MAX_FILE_BYTES, classify_in_batches, read_item
from service.errors import Problem, ServiceError
from service.schemas import Answer, ModelDetail, ModelSummary, OptionKeywords

RETRY_STATUSES = 502, 503, 504
BACKOFF_SECONDS = 0.2
MAX_WAIT_SECONDS = 30


class RefusedError(ServiceError):
    """A request, or one item of a batch, was rejected by the server or could not be read."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.code, problem.detail)
        self.status = problem.status  # type: ignore[misc]  # a class attribute of local errors

    def __reduce__(self) -> tuple[Any, ...]:
        return RefusedError, (self.to_problem(),)


def _encode_item(item: str | bytes) -> str:
    return b64encode(item).decode() if isinstance(item, bytes) else item


def _add_bearer_token(key: str, request: requests.PreparedRequest) -> requests.PreparedRequest:
    request.headers["Authorization"] = f"Bearer {key}"
    return request


class Client:
    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        api_key: str | None = None,
        timeout: float = 30,
        retries: int = 4,
        max_file_bytes: int = 32 * 2**20,  # the server's default `max_body_bytes`
    ) -> None:
        self._url = url.rstrip("/")
        self._timeout = timeout
        self._retries = retries
        self._max_file_bytes = min(max_file_bytes, MAX_FILE_BYTES)
        self._session = requests.Session()
        if api_key:  # set as `auth`, because a .netrc entry would override a plain header
            self._session.auth = partial(_add_bearer_token, api_key)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._session.close()

    def _send_request(self, path: str, body: dict[str, object] | None) -> requests.Response:
        """Every endpoint is idempotent, so POST is retried too. A read timeout is never retried."""
        request = self._session.post if body else self._session.get
        send = partial(request, self._url + path, json=body, timeout=self._timeout)
        for attempt in range(self._retries):
            delay = BACKOFF_SECONDS * 2**attempt if attempt else 0
            try:
                if (response := send()).status_code not in RETRY_STATUSES:
                    return response
                if (retry_after := response.headers.get("Retry-After", "")).isdecimal():
                    delay = int(retry_after)
            except (requests.ConnectionError, requests.exceptions.ChunkedEncodingError) as error:
                if isinstance(error.__context__, ReadTimeoutError):  # while reading the body
                    raise
            time.sleep(min(delay, MAX_WAIT_SECONDS))
        return send()

    def _request_json(self, path: str, body: dict[str, object] | None = None) -> Any:
        response = self._send_request(path, body)
        if response.headers.get("Content-Type") == "application/problem+json":
            raise RefusedError(Problem.model_validate_json(response.content))
        response.raise_for_status()
        return response.json()

    def models(self) -> list[ModelSummary]:
        return cast(list[ModelSummary], self._request_json("/models")["models"])

    def model(self, name: str) -> ModelDetail:
        return cast(ModelDetail, self._request_json(f"/models/{quote(name, safe='')}"))

    def classify_text(self, text: str, **options: Unpack[OptionKeywords]) -> Answer:
        return cast(Answer, self._request_json("/classify/text", {"text": text, **options}))

    def classify_image(self, image: bytes | Path, **options: Unpack[OptionKeywords]) -> Answer:
        if isinstance(content := read_item(image, "image", self._max_file_bytes), ServiceError):
            raise RefusedError(content.to_problem())
        body = {"image": _encode_item(content), **options}
        return cast(Answer, self._request_json("/classify/image", body))

    def classify_texts(
        self, texts: Iterable[str], **options: Unpack[OptionKeywords]
    ) -> Iterator[Answer | RefusedError]:
        """Classify any number of texts, in order. An invalid item yields its error."""
        return self._classify_all("text", texts, options)

    def classify_images(
        self, images: Iterable[bytes | Path], **options: Unpack[OptionKeywords]
    ) -> Iterator[Answer | RefusedError]:
        """Classify any number of images, in order. An invalid item yields its error."""
        return self._classify_all("image", images, options)

    def _classify_all(
        self, kind: str, items: Iterable[object], options: OptionKeywords
    ) -> Iterator[Answer | RefusedError]:
        def classify_batch(batch: list[str | bytes]) -> list[Answer | RefusedError]:
            body = {f"{kind}s": list(map(_encode_item, batch)), **options}
            answer = self._request_json(f"/classify/{kind}", body)
            return [
                RefusedError(Problem(**result["error"])) if "error" in result else answer | result
                for result in answer.pop("results")
            ]

        for result in classify_in_batches(items, kind, classify_batch, self._max_file_bytes):
            yield RefusedError(result.to_problem()) if isinstance(result, ServiceError) else result
