"""Verifying and pruning. With tokens, these need the scope admin."""

from typing import Annotated

from fastapi import APIRouter, Query

from trtcache.upkeep import Pruning, Verification
from trtcache_service.api.dependencies import Service
from trtcache_service.api.problems import documented

router = APIRouter(prefix="/upkeep", tags=["service"], responses=documented(422, 503, 507))

_DryRun = Annotated[bool, Query(description="Report what would be done, and change nothing.")]


@router.post("/verify", summary="Hash every stored file again, and set aside what is damaged")
def verify_cache(service: Service, dry_run: _DryRun = False) -> Verification:
    return service.verify(dry_run=dry_run)


@router.post("/prune", summary="Remove leftovers, and evict down to a size")
def prune_cache(
    service: Service,
    max_size: Annotated[str | None, Query(description="A size limit for this call only.", examples=["50GB"])] = None,
    unused_for: Annotated[
        str | None, Query(description="Remove what has not been used for this long.", examples=["30d"])
    ] = None,
    dry_run: _DryRun = False,
) -> Pruning:
    return service.prune(max_size=max_size, unused_for=unused_for, dry_run=dry_run)
