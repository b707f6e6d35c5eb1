"""What moving an alias would change for each kind of node. Nothing is moved."""

from pydantic import BaseModel, Field

from trtcache.aliases import AliasKeys, alias_name
from trtcache_service.engines.aliases.interfaces import revision_changes
from trtcache_service.engines.aliases.node_changes import NodeChange, node_changes
from trtcache_service.engines.aliases.service import AliasService, keys_by_member
from trtcache_service.engines.files import Files


class MovePreview(BaseModel):
    revision: int | None = Field(description="The alias's present revision. Null if it is new or deleted.")
    nodes: list[NodeChange] = Field(description="Every kind of node that a present or new engine was built for.")
    warnings: list[str] = Field(description="How the members, inputs and outputs would change.")


def preview_move(aliases: AliasService, files: Files, name: str, keys: AliasKeys) -> MovePreview:
    present, draft = aliases.newest(name := alias_name(name)), aliases.draft(keys_by_member(keys))
    old, new = present.by_member if present else {}, draft.by_member
    members = sorted(old.keys() | new.keys())
    return MovePreview(
        revision=present.revision if present and not present.is_deletion else None,
        nodes=[change for it in members for change in node_changes(it, old.get(it, []), new.get(it, []))],
        warnings=revision_changes(files, present, draft) if present else [],
    )
