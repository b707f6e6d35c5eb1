"""Setting a request beside the entries that are nearest to it."""

from trtcache.explain import Miss
from trtcache.keys.misses import explain_miss
from trtcache.keys.specs import BuildSpec
from trtcache.precisions import engine_precision
from trtcache.store.listing import similarity_tags
from trtcache.store.store import Store

_CANDIDATES = 50  # the newest, for each degree of likeness


def why_missed(store: Store, spec: BuildSpec) -> Miss:
    if store.entries.manifest(spec.key):
        summary = "It was built before with use_static_engine false, so the engine was not kept."
        return Miss(nearest=spec.key, changed=["use_static_engine"], summary=summary)
    if store.layout.item("damaged", spec.key).exists():
        return Miss(nearest=None, changed=[], summary="Its entry was damaged, and has been set aside.")
    # Many newer entries in another precision must not hide the one in this precision.
    precision = f"precision:{engine_precision(spec.precision, spec.number_types or ())}"
    searches = [tags for tag in similarity_tags(spec) for tags in ({tag}, {tag, precision})]
    keys = dict.fromkeys(key for tags in searches for _, key in store.index.page(tags, None, _CANDIDATES))
    return explain_miss(spec, (manifest.named_spec for manifest in map(store.entries.manifest, keys) if manifest))
