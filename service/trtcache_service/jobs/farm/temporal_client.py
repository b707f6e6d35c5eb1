"""The connection to Temporal. Its client is asynchronous, so it has a thread with an event loop of its own."""

import asyncio
import functools
import logging
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import Any, TypeVar

from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.envconfig import ClientConfig
from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig
from temporalio.service import RetryConfig, RPCError, RPCStatusCode

from trtcache.errors import UnavailableError

_Result = TypeVar("_Result")

_CALL_SECONDS = 5
_PROBE_SECONDS = 0.25
_NO_WORKFLOW = "trtcache-probe"
_RETRIES = RetryConfig(max_elapsed_time_millis=1000)


class TemporalClient:
    def __init__(self, address: str) -> None:
        self._address = address
        self._client: Client | None = None
        self._connecting = asyncio.Lock()
        self._fault: str | None = None  # While this is set, calls fail at once, so that threads do not pile up.
        self._probing: asyncio.Task[None] | None = None
        self._closing, self._is_closed = threading.Lock(), False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="temporal", daemon=True)
        self._thread.start()

    async def client(self) -> Client:
        """Connect on first use. Temporal's own environment variables give the namespace, TLS and the API key."""
        async with self._connecting:
            if self._client is None:
                config = ClientConfig.load_client_connect_config(disable_file=True)
                config["target_host"] = self._address
                try:
                    self._client = await Client.connect(
                        **config, data_converter=pydantic_data_converter, runtime=_runtime(), retry_config=_RETRIES
                    )
                except (RuntimeError, ValueError) as error:
                    raise self._unavailable(f"{error}".partition("\n")[0][:200]) from None
            return self._client

    def call(self, ask: Callable[[Client], Awaitable[_Result]]) -> _Result:
        """Make a call and wait for its answer. This must not be used from the client's own event loop."""
        if cause := self._fault:
            raise self._unavailable(cause)
        with self._closing:
            answer = None if self._is_closed else self.spawn(self._call(ask))
        with suppress(CancelledError):
            if answer:
                return answer.result()
        raise self._unavailable("this process is ending")

    def spawn(self, work: Coroutine[Any, Any, _Result]) -> Future[_Result]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def close(self) -> None:
        with self._closing:  # A call that started after the loop has stopped would wait for ever.
            self._is_closed = True
        self.spawn(_cancel_others()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _call(self, ask: Callable[[Client], Awaitable[_Result]]) -> _Result:
        try:
            async with asyncio.timeout(_CALL_SECONDS):
                return await ask(await self.client())
        except (RPCError, TimeoutError) as error:
            cause = str(error)[:200] or f"no answer in {_CALL_SECONDS} seconds"
            # A rate limit hits one kind of call only, so it does not mean that Temporal is down.
            if getattr(error, "status", None) != RPCStatusCode.RESOURCE_EXHAUSTED:
                self._trip(cause)
            raise self._unavailable(cause) from None

    def _trip(self, cause: str) -> None:
        if self._fault is None:
            self._fault, self._probing = cause, asyncio.create_task(self._await_answer())

    async def _await_answer(self) -> None:
        """Probe Temporal until it answers again, so that no user's request has to find that out."""
        while self._fault:
            await asyncio.sleep(_PROBE_SECONDS)
            with suppress(RPCError, TimeoutError, UnavailableError):
                async with asyncio.timeout(_CALL_SECONDS):
                    await if_found((await self.client()).get_workflow_handle(_NO_WORKFLOW).describe())
                self._fault = None

    def _unavailable(self, cause: str) -> UnavailableError:
        return UnavailableError(
            f"Temporal at {self._address} cannot be used ({cause}), so jobs cannot be started or looked up. Retry "
            "later, or check TRTCACHE_TEMPORAL and TEMPORAL_NAMESPACE."
        )


@functools.cache
def _runtime() -> Runtime:
    """A runtime that logs only errors, and through Python. The default one writes plain lines into the JSON log."""
    forwarding = LogForwardingConfig(logging.getLogger("temporalio"))
    return Runtime(telemetry=TelemetryConfig(logging=LoggingConfig(filter="ERROR", forwarding=forwarding)))


async def if_found(call: Awaitable[_Result]) -> _Result | None:
    """Await a call. Returns None if the workflow does not exist, or has ended and the call needs it running."""
    try:
        return await call
    except RPCError as error:
        is_of_namespace = any("NamespaceNotFound" in detail.type_url for detail in error.grpc_status.details)
        if error.status != RPCStatusCode.NOT_FOUND or is_of_namespace:
            raise
        return None


async def _cancel_others() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    if others:
        await asyncio.wait(others, timeout=1)
