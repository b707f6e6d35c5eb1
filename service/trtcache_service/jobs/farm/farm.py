"""One process's access to the farm: Temporal, the documents in the bucket, and the registry of workers."""

from temporalio.client import Client, WorkflowHandle
from temporalio.common import Priority

from trtcache.store.job import Job
from trtcache.store.store import Store
from trtcache.target import Target
from trtcache_service.jobs.farm.documents import Documents
from trtcache_service.jobs.farm.registry import WorkerRegistry
from trtcache_service.jobs.farm.runs import Run, describe
from trtcache_service.jobs.farm.tables import table_spec
from trtcache_service.jobs.farm.temporal_client import TemporalClient, if_found
from trtcache_service.jobs.farm.workflows import DOCUMENTS, WORKFLOW_QUEUE, JobInput, JobWorkflow
from trtcache_service.settings import Settings


class Farm:
    def __init__(self, store: Store, settings: Settings) -> None:
        assert settings.temporal is not None
        self.store = store
        self.settings = settings
        self.documents = Documents(store.shared_objects())
        self.temporal = TemporalClient(settings.temporal)
        self.registry = WorkerRegistry(self.temporal, self.documents, store)

    def close(self) -> None:
        self.temporal.close()

    def run(self, key: str, run_id: str | None = None) -> Run | None:
        return self.temporal.call(lambda client: describe(client, key, run_id))

    def submit(self, job: Job, built_for: Target | None = None) -> tuple[Run, Job]:
        """Start the key's workflow, or join it. Once this returns, the job is run whatever becomes of this process."""
        key, includes = job.key, []
        # The modification times in `new_blobs` are valid only on this node.
        job = job.model_copy(update={"new_blobs": {}})
        run = self.run(key)
        if run and run.is_active and (running := self.documents.job(key, run.documents)):
            if (joined := running.joined_by(job)) == running:
                return run, running
            job, includes = joined, run.documents
        table = table_spec(job.spec)
        job_input = JobInput(
            needs=self.registry.needs(job, built_for),
            awaits_table=table is not None and self.store.tables.get(table.key) is None,
            worker_timeout=self.settings.worker_timeout,
            queue_patience=self.settings.queue_patience,
            document=self.documents.add(job),
        )
        run_id = self.temporal.call(
            lambda client: _start_or_join(client, key, job_input, includes, job.caller)
        ).result_run_id
        assert run_id is not None
        if run is None or run.id != run_id:
            run = Run(run_id, "queued", [job_input.document])
        return run, job

    def terminate(self, key: str, run_id: str) -> None:
        """End a workflow at once, which Temporal's own cancelling does not.

        The worker learns of it by its heartbeat.
        """
        self.temporal.call(
            lambda client: if_found(client.get_workflow_handle(key, run_id=run_id).terminate(reason="cancelled"))
        )


async def _start_or_join(
    client: Client, key: str, job_input: JobInput, includes: list[str], caller: str | None
) -> WorkflowHandle[JobWorkflow, None]:
    """Start and signal in one step, so that the request reaches either the workflow that is ending or a new one."""
    return await client.start_workflow(
        JobWorkflow.run,
        job_input,
        id=key,
        task_queue=WORKFLOW_QUEUE,
        memo={DOCUMENTS: [job_input.document]},
        priority=Priority(fairness_key=caller),  # Where Temporal has fairness on, callers take turns.
        start_signal="join",
        start_signal_args=[job_input.document, includes],
    )
