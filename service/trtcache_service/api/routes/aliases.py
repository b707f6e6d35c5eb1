"""Setting, resolving and rolling back aliases."""

import re
from typing import Annotated

from fastapi import APIRouter, Depends, Header, Path, Query, Request, Response
from pydantic import Field
from starlette.concurrency import run_in_threadpool

from trtcache.aliases import Alias, Aliases, Node, alias_name
from trtcache.errors import InvalidOptionsError
from trtcache.lifecycle import AliasRequest
from trtcache.record import Record
from trtcache.store.operations.references import ExpectedState
from trtcache_service.api.bodies import json_body
from trtcache_service.api.dependencies import Service
from trtcache_service.api.from_memory import json_response, remember
from trtcache_service.api.problems import documented
from trtcache_service.engines.lifecycle.move_preview import MovePreview, preview_move

router = APIRouter(prefix="/aliases", tags=["aliases"], responses=documented(422, 503))


class _Resolving(Node):
    member: str | None = Field(None, description="The member to resolve, if the alias has members.")


async def _expected(
    if_match: Annotated[str | None, Header(description="The ETag that was seen, or `*` for any.")] = None,
    if_none_match: Annotated[str | None, Header(description="`*`: only if there is no such alias.")] = None,
) -> ExpectedState:
    if if_none_match is not None:
        if if_none_match.strip() != "*" or if_match is not None:
            raise InvalidOptionsError("If-None-Match takes only *, and not together with If-Match.")
        return "absent"
    if if_match is None or if_match.strip() == "*":
        return (if_match and "present") or None
    revision = re.fullmatch(r'(?:W/)?"?([0-9]{1,18})"?', if_match.strip())  # Proxies add W/, and shells drop quotes.
    return int(revision[1]) if revision else -1


AliasName = Annotated[str, Path(description="NAME or NAME:TAG.", examples=["detector:prod"])]
Expected = Annotated[ExpectedState, Depends(_expected)]
_Message = Annotated[str | None, Query(description="Why the alias moves. Its history keeps this.")]
_Deleted = Annotated[bool, Query(description="Include a deleted alias, whose newest revision has no engines.")]
_BODY = {"required": True, "content": {"application/json": {"schema": AliasRequest.model_json_schema()}}}


def _tag(response: Response, revision: int) -> None:
    response.headers.update({"ETag": f'"{revision}"', "Cache-Control": "no-store"})


@router.get("", summary="List aliases")
def list_aliases(service: Service, deleted: _Deleted = False) -> Aliases:
    return Aliases(items=service.aliases.all(deleted=deleted))


@router.put(
    "/{name}",
    summary="Point an alias at one engine for each target",
    responses={201: {"model": Alias, "description": "It is new."}, **documented(404, 408, 409, 412, 413, 507)},
    openapi_extra={"requestBody": _BODY},
)
async def put_alias(
    request: Request, response: Response, service: Service, name: AliasName, expected: Expected
) -> Alias:
    wanted = await json_body(request, service, AliasRequest)
    alias, is_new = await run_in_threadpool(service.aliases.set, name, wanted.alias_keys(), expected, wanted.message)
    response.status_code = 201 if is_new else 200
    _tag(response, alias.revision)
    return alias


@router.post(
    "/{name}/preview",
    summary="What each kind of node would get after a move, with no move",
    responses=documented(404, 408, 409, 413),
    openapi_extra={"requestBody": _BODY},
)
async def preview_alias(request: Request, service: Service, name: AliasName) -> MovePreview:
    keys = (await json_body(request, service, AliasRequest)).alias_keys()
    return await run_in_threadpool(preview_move, service.aliases, service.files, name, keys)


@router.get(
    "/{name}", summary="The record of the engine that loads on a node", response_model=Record, responses=documented(404)
)
def resolve_alias(
    request: Request, service: Service, name: AliasName, query: Annotated[_Resolving, Query()]
) -> Response:
    record, revision = service.aliases.resolve(name, Node(**query.model_dump(exclude={"member"})), query.member)
    _tag(response := json_response(record), revision)
    if not record.lacks_table:
        remember(request, response, record.key, alias=(alias_name(name), revision))
    return response


@router.get("/{name}/history", summary="An alias, with all its engines and revisions", responses=documented(404))
def get_alias_history(response: Response, service: Service, name: AliasName, deleted: _Deleted = False) -> Alias:
    _tag(response, (alias := service.aliases.get(name, deleted=deleted)).revision)
    return alias


@router.post("/{name}/rollback", summary="Go back to earlier engines", responses=documented(404, 409, 412, 507))
def roll_back_alias(
    response: Response,
    service: Service,
    name: AliasName,
    expected: Expected,
    to: Annotated[int | None, Query(ge=1, le=10**18, description="A revision. Default: the one before.")] = None,
    message: _Message = None,
) -> Alias:
    _tag(response, (alias := service.aliases.roll_back(name, to, expected, message)).revision)
    return alias


@router.delete("/{name}", summary="Delete an alias", status_code=204, responses=documented(404, 412, 507))
def delete_alias(service: Service, name: AliasName, expected: Expected, message: _Message = None) -> None:
    service.aliases.delete(name, expected, message)
