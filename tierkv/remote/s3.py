"""An S3 bucket. It has no call for many objects but deletion, so a batch is many requests at once."""

import base64
import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from tierkv.disk.workers import Workers
from tierkv.errors import ConfigError
from tierkv.extras import needs
from tierkv.remote.address import Address

with needs("s3", "A shared tier on S3"):
    import boto3
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError, ParamValidationError
    from urllib3.exceptions import SSLError

_READERS, _WRITERS = 16, 8
_MOST_DELETED = 1000
_TRIES = 4


class Bucket:
    """Writers have threads of their own, so that a lookup never queues behind them."""

    batches: Sequence[int] = (1, 4, _READERS, 2 * _READERS)
    charges = True

    def __init__(self, address: Address, timeout: float) -> None:
        config = Config(
            connect_timeout=timeout,
            read_timeout=timeout,
            retries={"mode": "standard", "total_max_attempts": _TRIES},
            max_pool_connections=2 * (_READERS + _WRITERS),
            request_checksum_calculation="when_required",  # A record has its own.
            response_checksum_validation="when_required",
        )
        try:
            session = boto3.Session(
                address.user or None, address.password or None, region_name=address.options.get("region")
            )
            self._client = session.client("s3", endpoint_url=address.options.get("endpoint"), config=config)
        except (BotoCoreError, ValueError) as error:
            raise ConfigError(f"Cannot use {address}: {address.scrub(str(error))}") from None
        self._client.meta.events.register("before-call.s3.DeleteObjects", _add_md5)
        self._bucket = address.host
        self._readers, self._writers = Workers("s3-read", _READERS), Workers("s3-write", _WRITERS)

    def _each(self, workers: Workers, items: Sequence[Any], request: Callable[[Any], Any]) -> list[Any]:
        """After a failure the rest are not sent."""
        failed = threading.Event()

        def send(item: Any, _: object) -> Any:
            try:
                return None if failed.is_set() else request(item)
            except Exception:
                failed.set()
                raise

        futures = [workers.submit(partial(send, item)) for item in items]
        for future in futures:
            future.exception()  # A write must not be left in flight, where a deletion could overtake it.
        return [future.result() for future in futures]

    def refuses(self, error: BaseException) -> bool:
        if isinstance(error, ClientError):
            return _status(error) in (301, 400, 401, 403, 404)
        return isinstance(error, NoCredentialsError | ParamValidationError)

    def has(self, names: Sequence[str], renew: bool = False) -> list[bool]:
        workers = self._writers if renew else self._readers
        head = partial(_unless_absent, partial(self._client.head_object, Bucket=self._bucket))
        return [answer is not None for answer in self._each(workers, names, head)]

    def get(self, names: Sequence[str], renew: bool = False) -> list[bytes | None]:
        return self._each(self._readers, names, self._download)

    def _download(self, name: str, tries: int = _TRIES) -> bytes | None:
        """boto3's retries end with the headers, so a connection that drops in the body is ours to try again."""
        if (answer := _unless_absent(partial(self._client.get_object, Bucket=self._bucket), name)) is None:
            return None
        try:
            return bytes(answer["Body"].read())
        except (BotoCoreError, SSLError):
            if tries == 1:
                raise
        return self._download(name, tries - 1)

    def put(self, items: Sequence[tuple[str, bytes | memoryview]], lasting: bool = False) -> None:
        put = partial(self._client.put_object, Bucket=self._bucket)
        self._each(self._writers, items, lambda item: put(Key=item[0], Body=bytes(item[1])))

    def names(self, start: str) -> Iterator[str]:
        for page in self._client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=start):
            yield from (item["Key"] for item in page.get("Contents", ()))

    def delete(self, names: Sequence[str]) -> None:
        for at in range(0, len(names), _MOST_DELETED):
            objects = [{"Key": name} for name in names[at : at + _MOST_DELETED]]
            answer = self._client.delete_objects(Bucket=self._bucket, Delete={"Objects": objects, "Quiet": True})
            if errors := answer.get("Errors"):
                raise OSError(f"{len(errors)} objects were not deleted: {errors[0].get('Message')}")

    def close(self) -> None:
        self._readers.close(0)
        self._writers.close(0)
        self._client.close()


def _status(error: ClientError) -> int:
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))


def _unless_absent(request: Callable[..., Any], name: str) -> Any:
    try:
        return request(Key=name)
    except ClientError as error:
        if error.response.get("Error", {}).get("Code") in ("404", "NoSuchKey"):
            return None
        raise


def _add_md5(params: dict[str, Any], **_: object) -> None:
    """boto3 signs a deletion with a CRC, and many servers other than AWS still want this."""
    md5 = hashlib.md5(params["body"], usedforsecurity=False)
    params["headers"]["Content-MD5"] = base64.b64encode(md5.digest()).decode()
