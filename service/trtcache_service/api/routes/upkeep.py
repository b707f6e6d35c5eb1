"""Verifying and pruning. With tokens, these need the scope admin."""

from typing import Annotated

from fastapi import APIRouter, Query

from trtcache.upkeep import Pruning, Verification
from trtcache_service.api.dependencies import Service
from trtcache_service.api.problems import documented
from trtcache_service.engines import upkeep

router = APIRouter(prefix="/upkeep", tags=["service"], responses=documented(422, 503, 507))

_DryRun = Annotated[bool, Query(description="Only report.")]


@router.post("/verify", summary="Hash every stored file again, and set aside what is damaged")
def verify_cache(service: Service, dry_run: _DryRun = False) -> Verification:
    return upkeep.verify(service, dry_run=dry_run)


@router.post("/prune", summary="Remove leftovers, and evict down to a size")
def prune_cache(
    service: Service,
    max_size: Annotated[str | None, Query(description="For this once.", examples=["50GB"])] = None,
    unused_for: Annotated[str | None, Query(description="Remove what was unused so long.", examples=["30d"])] = None,
    dry_run: _DryRun = False,
) -> Pruning:
    return upkeep.prune(service, max_size, unused_for, dry_run=dry_run)
