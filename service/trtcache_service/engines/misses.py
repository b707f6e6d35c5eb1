"""Setting a request beside the entries that are nearest to it."""

from trtcache.explain import Miss, explain_miss
from trtcache.plans import Plan
from trtcache.precisions import engine_precision
from trtcache.store.listing import similarity_tags
from trtcache.store.store import Store

_CANDIDATES = 50  # the newest, for each degree of likeness


def why_missed(store: Store, plan: Plan) -> Miss:
    if store.entries.manifest(plan.key):
        summary = "It was built before with use_static_engine false, so the engine was not kept."
        return Miss(nearest=plan.key, changed=["use_static_engine"], summary=summary)
    if store.layout.item("damaged", plan.key).exists():
        return Miss(nearest=None, changed=[], summary="Its entry was damaged, and has been set aside.")
    # Many newer entries in another precision must not hide the one in this precision.
    precision = f"precision:{engine_precision(plan.precision, plan.number_types or ())}"
    searches = [tags for tag in similarity_tags(plan) for tags in ({tag}, {tag, precision})]
    keys = dict.fromkeys(key for tags in searches for _, key in store.index.page(tags, None, _CANDIDATES))
    return explain_miss(plan, (manifest.named_plan for manifest in map(store.entries.manifest, keys) if manifest))
