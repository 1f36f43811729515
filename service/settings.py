"""The server's settings. Each is a flag of `convserve serve` and a CONVSERVE_* variable."""

import os
from functools import cached_property
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, DirectoryPath, Field, FilePath, SecretStr

from service.errors import InvalidError

MAX_PIXELS = 64_000_000
MAX_CHARACTERS = 100_000


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    host: str = Field("127.0.0.1", min_length=1, description="Address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="Port to listen on; 0 picks a free one.")
    workers: int | None = Field(None, ge=1, description="Processes. Default: one per CPU and GiB.")
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="The inference device.")
    app: str | None = Field(None, description="module:factory, which extends `create_app()`.")
    store: DirectoryPath | None = Field(
        None, description="Model directory. The shipped models remain available."
    )
    image_model: str = Field("digits", description="The default model for images.")
    text_model: str = Field("sentiment", description="The default model for text.")
    reload_seconds: float = Field(1, gt=0, description="Interval for polling the store.")

    max_body_bytes: int = Field(32 * 2**20, ge=1, description="Largest request body.")
    max_pixels: int = Field(MAX_PIXELS, ge=1, description="Largest image.")
    max_characters: int = Field(MAX_CHARACTERS, ge=1, description="Longest text.")
    max_batch: int = Field(1024, ge=1, description="Max items in a request.")
    max_buffered_bytes: int = Field(
        128 * 2**20, ge=1, description="Max bytes of requests and responses buffered per worker."
    )
    max_connections: int = Field(4096, ge=1, description="Max connections per worker.")
    queue_seconds: float = Field(5, gt=0, description="Max time that a request is queued.")
    read_seconds: float = Field(10, gt=0, description="Timeout for headers or a stalled body.")
    keep_alive_seconds: float = Field(
        620, gt=0, description="Idle connection timeout. Keep it above the load balancer's."
    )
    drain_seconds: float = Field(5, ge=0, description="Time to serve while unready after SIGTERM.")
    stuck_seconds: int = Field(60, ge=1, description="Timeout for replacing a hung worker.")

    api_keys: SecretStr | None = Field(None, description="Bearer tokens, comma-separated.")
    api_keys_file: FilePath | None = Field(None, description="A file of bearer tokens, one a line.")
    cors_origins: str = Field("", description="Allowed CORS origins, comma-separated.")
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="Requests are logged at info."
    )
    log_format: Literal["auto", "json", "console"] = Field(
        "auto", description="Auto is console at a terminal, and JSON elsewhere."
    )

    @classmethod
    def from_environment(cls, **flags: str | None) -> Self:
        """Read the CONVSERVE_* variables. `flags` that are not None take precedence."""
        values = {name: os.environ.get(f"CONVSERVE_{name.upper()}") for name in cls.model_fields}
        # An empty variable counts as unset, except `api_keys`, where that would disable auth.
        values = {name: value for name, value in values.items() if value or name == "api_keys"}
        values |= {name: value for name, value in flags.items() if value is not None}
        return cls.model_validate(values)

    @cached_property
    def bearer_tokens(self) -> list[bytes]:
        entries = self.api_keys.get_secret_value().split(",") if self.api_keys else []
        if self.api_keys_file:
            lines = self.api_keys_file.read_text(encoding="utf-8-sig").splitlines()
            entries += [line for line in lines if not line.lstrip().startswith("#")]
        keys = [key.strip().encode() for key in entries if key.strip()]
        if not keys and (self.api_keys is not None or self.api_keys_file):
            raise InvalidError("no_keys", "API keys are set but empty, which would disable auth.")
        return keys
