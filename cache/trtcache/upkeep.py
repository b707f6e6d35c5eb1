"""The public types that report on verifying and pruning the cache."""

from pydantic import BaseModel, Field


class Damage(BaseModel):
    kind: str
    key: str
    fault: str


class Verification(BaseModel):
    checked: int
    damaged: list[Damage]
    unsigned: list[str] = Field(
        [],
        description="If the cache has a key: the engines and aliases that no trusted key has signed.",
        exclude_if=lambda it: not it,
    )


class Removed(BaseModel):
    kind: str
    name: str
    size: int
    reason: str


class Pruning(BaseModel):
    dry_run: bool
    bytes: int = Field(description="The bytes that were freed, or that would be freed in a dry run.")
    removed: list[Removed]
