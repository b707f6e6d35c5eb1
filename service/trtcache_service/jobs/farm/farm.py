"""The farm as one process reaches it: Temporal, the documents and the roster."""

from temporalio.client import Client, WorkflowHandle

from trtcache.store.bucket.store import BucketStore
from trtcache.store.jobs import Job
from trtcache.store.store import Store
from trtcache.target import Target
from trtcache_service.jobs.farm.documents import Documents
from trtcache_service.jobs.farm.registry import WorkerRegistry
from trtcache_service.jobs.farm.runs import Run, describe
from trtcache_service.jobs.farm.tables import table_spec
from trtcache_service.jobs.farm.temporal_client import TemporalClient, if_found
from trtcache_service.jobs.farm.workflows import DOCUMENTS, WORKFLOW_QUEUE, JobWorkflow, Order
from trtcache_service.jobs.queueing import join
from trtcache_service.settings import Settings


class Farm:
    def __init__(self, store: Store, settings: Settings) -> None:
        assert settings.temporal is not None
        assert isinstance(store, BucketStore)
        self.store = store
        self.settings = settings
        self.documents = Documents(store.objects)
        self.link = TemporalClient(settings.temporal)
        self.roster = WorkerRegistry(self.link, self.documents, store)

    def close(self) -> None:
        self.link.close()

    def run(self, key: str, run_id: str | None = None) -> Run | None:
        return self.link.call(lambda client: describe(client, key, run_id))

    def submit(self, job: Job, built_for: Target | None = None) -> tuple[Run, Job]:
        """Start the key's workflow, or join it. Once this returns, the job is run whatever becomes of this process."""
        key, includes = job.spec.key, []
        job = job.model_copy(update={"new_blobs": {}})  # they are one node's files
        run = self.run(key)
        if run and run.is_active and (running := self.documents.job(key, run.documents)):
            if (joined := join(running, job)) == running:
                return run, running
            job, includes = joined, run.documents
        table = table_spec(job.spec)
        order = Order(
            needs=self.roster.needs(job.request, job.spec, built_for),
            awaits_table=table is not None and self.store.tables.get(table.key) is None,
            worker_timeout=self.settings.worker_timeout,
            queue_patience=self.settings.queue_patience,
            document=self.documents.add(job),
        )
        run_id = self.link.call(lambda client: _start_or_join(client, key, order, includes)).result_run_id
        assert run_id is not None
        if run is None or run.id != run_id:
            run = Run(run_id, "queued", [order.document])
        return run, job

    def terminate(self, key: str, run_id: str) -> None:
        """Unlike Temporal's cancelling, it takes effect at once. The worker learns of it from its next heartbeat."""
        self.link.call(
            lambda client: if_found(client.get_workflow_handle(key, run_id=run_id).terminate(reason="cancelled"))
        )


async def _start_or_join(
    client: Client, key: str, order: Order, includes: list[str]
) -> WorkflowHandle[JobWorkflow, None]:
    """In one step, so a request's wishes reach either the workflow that is ending or a new one."""
    return await client.start_workflow(
        JobWorkflow.run,
        order,
        id=key,
        task_queue=WORKFLOW_QUEUE,
        memo={DOCUMENTS: [order.document]},
        start_signal="join",
        start_signal_args=[order.document, includes],
    )
