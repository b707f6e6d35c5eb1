"""Parameters that several routes share."""

from typing import Annotated

from fastapi import Depends, Path, Query, Request

from trtcache.errors import InvalidOptionsError
from trtcache.request import BuildRequest
from trtcache.store.names import checked_key
from trtcache_service.api.waiting import Waiting
from trtcache_service.engines.service import EngineService


async def _service(request: Request) -> EngineService:
    service: EngineService = request.app.state.service
    return service


async def _waiting(request: Request) -> Waiting:
    waiting: Waiting = request.app.state.waiting
    return waiting


async def _key(key: Annotated[str, Path(description="64 hex digits, as `POST /engines` returns them.")]) -> str:
    return checked_key(key.lower())


async def _file_names(
    name: Annotated[str | None, Query(max_length=4096, description="The name of the model's file.")] = None,
    file_name: Annotated[
        list[str] | None, Query(max_length=8, description="The name of another file, as `PART=NAME`.")
    ] = None,
) -> dict[str, str]:
    names = {part: text for part, _, text in (it.partition("=") for it in file_name or ())}
    if unknown := names.keys() - (BuildRequest.model_fields.keys() - {"options", "external_data"}):
        raise InvalidOptionsError(
            f"file_name names the part {min(unknown)!r:.100}. Write it as calibration_data=images.zip."
        )
    return names | ({"model": name} if name else {})


FileNames = Annotated[dict[str, str], Depends(_file_names)]
Service = Annotated[EngineService, Depends(_service)]
Waits = Annotated[Waiting, Depends(_waiting)]
Key = Annotated[str, Depends(_key)]
Wait = Annotated[float, Query(ge=0, le=3600, description="Seconds to wait for the build to end.")]
DryRun = Annotated[
    bool, Query(description="Return only the key and the status. Nothing is built, and no file is kept.")
]
