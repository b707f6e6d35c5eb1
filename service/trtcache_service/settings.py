"""Settings. Each is a flag and a TRTCACHE_* variable; the flag wins."""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from platformdirs import user_cache_path
from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, NonNegativeInt, ValidationError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from trtcache.errors import InvalidOptionsError, UnavailableError
from trtcache.section import AnyCase
from trtcache.signatures.bundle import verify_key_path

_PREFIX = "TRTCACHE_"
_TEMPORAL_PORT = 7233


def _split(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _address(text: str) -> str:
    if (match := re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:]+\])(?::([0-9]{1,5}))?", text.strip(), re.ASCII)) is None:
        raise ValueError("write it as host:port, with no scheme; TEMPORAL_TLS=true turns TLS on")
    return f"{match[1]}:{match[2] or _TEMPORAL_PORT}"


_Path = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
_CommaSeparated = BeforeValidator(_split)


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=_PREFIX, env_ignore_empty=True, frozen=True, allow_inf_nan=False)

    cache_dir: _Path = Field(default_factory=lambda: user_cache_path("trtcache"))
    index_dir: _Path | None = None
    backend: Annotated[Literal["tensorrt-rtx", "tensorrt"] | None, AnyCase] = None
    gpus: Annotated[tuple[NonNegativeInt, ...], NoDecode, _CommaSeparated] = ()
    max_size: ByteSize | None = Field(None, gt=0, lt=2**62)
    keep_revisions: int | None = Field(None, ge=0, le=1000)
    max_upload: ByteSize = Field(ByteSize(64 * 10**9), gt=0)
    max_builds: int = Field(2, ge=1)
    max_total_builds: int | None = Field(None, ge=1)
    max_queue: int = Field(256, ge=1)
    build_timeout: float = Field(14400, gt=0)
    build_memory: ByteSize | None = Field(None, gt=0)
    idle_timeout: float = Field(60, gt=0)
    drain_timeout: float = Field(25, ge=0)
    plugin_dir: _Path | None = None
    tokens_file: _Path | None = None
    signing_key: _Path | None = Field(None, repr=False)
    verify_key: _Path | None = None
    allow_anonymous: bool = False
    allowed_hosts: Annotated[tuple[str, ...], NoDecode, _CommaSeparated] = ()
    bucket: str | None = None
    signed_urls: bool = False
    temporal: Annotated[str, AfterValidator(_address)] | None = None
    worker_timeout: float = Field(30, ge=2, le=86400)
    queue_patience: float = Field(120, ge=1, le=86400)

    @classmethod
    def from_flags(cls, **flags: Any) -> Self:
        flags["verify_key"] = verify_key_path(flags.get("verify_key"))
        try:
            return cls(**{name: value for name, value in flags.items() if value is not None})
        except ValidationError as error:
            fault = error.errors()[0]
            name = str(fault["loc"][0])
            raise InvalidOptionsError(
                f"--{name.replace('_', '-')} or {_PREFIX}{name.upper()} is {fault['input']!r}. {fault['msg']}."
            ) from None

    def check_farm(self) -> None:
        if self.temporal and not self.bucket:
            raise InvalidOptionsError(
                "A farm's machines share their files in a bucket. Set --bucket or TRTCACHE_BUCKET."
            )
        if self.temporal and find_spec("temporalio") is None:
            raise UnavailableError("A farm needs temporalio. Install the extra `fleet`, or unset TRTCACHE_TEMPORAL.")

    def for_builds(self) -> Self:
        """The settings that a build process gets. It parses strangers' files, so it must not learn where the key is."""
        return self.model_copy(update={"signing_key": None})

    def as_environment(self) -> dict[str, str]:
        values = self.model_dump(mode="json", exclude_none=True)
        texts = {name: ",".join(map(str, it)) if isinstance(it, list) else str(it) for name, it in values.items()}
        return {f"{_PREFIX}{name.upper()}": text for name, text in texts.items()}
