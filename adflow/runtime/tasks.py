"""Running tasks together, and which of their failures to wait out."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from aiokafka import errors

from adflow.errors import UnavailableError, UserError

_FORBIDDEN = (
    errors.TopicAuthorizationFailedError,
    errors.GroupAuthorizationFailedError,
    errors.ClusterAuthorizationFailedError,
    errors.TransactionalIdAuthorizationFailed,
)
# Trying again does not help with these.
_LASTING = (
    *_FORBIDDEN,
    errors.AuthenticationFailedError,
    errors.CorruptRecordException,
    errors.IncompatibleBrokerVersion,
    errors.InconsistentGroupProtocolError,
    errors.InvalidSessionTimeoutError,
    errors.InvalidTopicError,
    errors.InvalidTransactionTimeout,
    errors.MessageSizeTooLargeError,
    errors.OffsetOutOfRangeError,
    errors.RecordListTooLargeError,
    errors.UnsupportedCodecError,
    errors.UnsupportedVersionError,
)

_T = TypeVar("_T")

# In Python 3.11, `asyncio.wait_for` loses a cancellation that comes just as its work ends, and the Redis
# client sends through it. A rebalance holds up every worker until such a task is cancelled again.
_CANCEL_AGAIN_S = 0.25
# Always the same thread, because malloc keeps what a thread has freed for that thread alone.
_AGENT_THREAD = ThreadPoolExecutor(1, "adflow-agents")


def root_cause(error: BaseException) -> BaseException:
    """aiokafka wraps what goes wrong in its own tasks in a bare KafkaError."""
    while type(error) is errors.KafkaError and error.__cause__:
        error = error.__cause__
    return error


def is_passing(error: BaseException) -> bool:
    """Whether to retry for ever, as after an unreachable server, a moved leader or a fenced producer."""
    passing = (UnavailableError, errors.KafkaError, errors.ProducerFenced, TimeoutError, ConnectionError)
    return isinstance(error, passing) and not isinstance(error, _LASTING)


def is_rocksdb(error: BaseException) -> bool:
    """rocksdict raises a bare Exception for every error."""
    return type(error) is Exception


def is_corruption(error: BaseException) -> bool:
    """Whether the data folder's files are damaged or missing."""
    return is_rocksdb(error) and any(sign in str(error) for sign in ("Corruption", "No such file"))


def is_bug(error: BaseException) -> bool:
    """Whether a traceback would help."""
    foreseen = (UserError, OSError, errors.KafkaError, errors.ProducerFenced)
    return not (isinstance(error, foreseen) or is_rocksdb(error))


def refused_topics(error: BaseException) -> set[str]:
    if not isinstance(error, errors.TopicAuthorizationFailedError) or not error.args:
        return set()
    return {error.args[0]} if isinstance(error.args[0], str) else set(error.args[0])


def explain(error: BaseException) -> str:
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, TimeoutError | errors.KafkaTimeoutError):
        return "Kafka did not answer in time"
    if isinstance(error, errors.ProducerFenced):
        return "another worker has taken over its partitions"
    if isinstance(error, errors.InvalidTimestampError):
        return (
            "Kafka refused a record's timestamp, so this machine's clock is probably an hour or more ahead "
            "of the brokers'; correct the clock, or see message.timestamp.after.max.ms"
        )
    if isinstance(error, errors.InvalidProducerIdMapping):
        return "Kafka has forgotten this worker's transactional id (transactional.id.expiration.ms)"
    if is_rocksdb(error):
        return f"RocksDB failed in the data folder ({error})"
    if isinstance(error, _FORBIDDEN):
        return f"Kafka refused access ({error}); grant this user the ACLs that adflow needs"
    return str(error) if type(error).__name__ in str(error) else f"{type(error).__name__}: {error}"


async def run_beside(main: Awaitable[Any], *others: Awaitable[Any]) -> None:
    """Run all until `main` ends or any raises. Unlike a TaskGroup, this raises the first error as it is."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in (main, *others)]
    try:
        pending = set(tasks)
        while tasks[0] in pending:
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                if task.cancelled():
                    raise ConnectionError("a Kafka client was closed while in use")
                task.result()
    finally:
        await cancel(tasks)


async def run_all(awaitables: Iterable[Awaitable[_T]]) -> list[_T]:
    """Like `asyncio.gather`, but the first error also cancels the rest."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(tasks)


async def run_in_thread(function: Callable[[], None]) -> None:
    """Keep the event loop free while an agent runs. A cancellation takes effect once it has returned."""
    await uninterrupted(asyncio.get_running_loop().run_in_executor(_AGENT_THREAD, function))


async def uninterrupted(work: Awaitable[None]) -> None:
    """Await `work` to its end. A cancellation of the caller is raised only afterwards."""
    task, interrupted = asyncio.ensure_future(work), False
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            interrupted = True
    if interrupted:
        await cancel([task])
        raise asyncio.CancelledError
    task.result()


async def cancel(tasks: Collection[asyncio.Future[Any]]) -> None:
    """Return only once the tasks have ended, even if they swallow a cancellation or the caller gets one."""
    interrupted = False
    while pending := [task for task in tasks if not task.done()]:
        for task in pending:
            task.cancel()
        try:
            await asyncio.wait(pending, timeout=_CANCEL_AGAIN_S)
        except asyncio.CancelledError:
            interrupted = True
    for task in tasks:
        if not task.cancelled():
            task.exception()  # asyncio logs an exception that nobody has retrieved.
    if interrupted:
        raise asyncio.CancelledError
