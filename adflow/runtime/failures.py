"""Which failures to wait out, and which to give up on."""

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
