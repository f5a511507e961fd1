"""The object store on any S3 endpoint."""

import base64
import hashlib
import math
import time
from collections.abc import Callable, Iterable
from operator import methodcaller
from typing import Any, BinaryIO

import boto3
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    HTTPClientError,
    IncompleteReadError,
    NoCredentialsError,
    ResponseStreamingError,
)
from botocore.exceptions import ConnectionError as ConnectError

from calfnet.errors import CalfnetError
from calfnet.progress import say
from calfnet.store.interface import LOCAL_BUCKET, DamagedObjectError, Store
from calfnet.store.servers import Server, recorded_server

DELETE_BATCH = 1000  # S3's limit
RETRY_SECONDS = 2
# A store that is away is waited for. One that answers with a fault may be full, or damaged.
UNAVAILABLE, FAULT_SECONDS = (429, 502, 503, 504), 600
# Other stores than AWS reject boto3's own checksums, so each object carries a SHA-256 instead.
COMPATIBLE = Config(
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
    max_pool_connections=32,
    connect_timeout=3,
)
# A store that never answered is a wrong address. One that did is having an outage.
IMPATIENT = COMPATIBLE.merge(Config(read_timeout=5, retries={"total_max_attempts": 1}))
PATIENT = COMPATIBLE.merge(Config(retries={"mode": "standard", "total_max_attempts": 2}))


def local_client(server: Server, config: Config) -> Any:
    """A client of the SeaweedFS of `calfnet up --s3`."""
    return boto3.Session(**server.details, region_name="us-east-1").client(
        "s3", endpoint_url=server.url, config=config
    )


class S3Store(Store):
    shared = True

    def __init__(self, uri: str) -> None:
        self.uri = uri.rstrip("/")
        self._bucket, _, prefix = self.uri.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self._local = recorded_server("s3") if self._bucket == LOCAL_BUCKET else None
        if self._bucket == LOCAL_BUCKET and not (self._local and self._local.is_running()):
            raise CalfnetError(
                f"The SeaweedFS that holds {self.uri} is not running. Start it with "
                "`calfnet up --s3`, or go back to the folder store with `calfnet down`."
            )
        self._patient: Any = None

    def exists(self, key: str) -> bool:
        def head(client: Any) -> bool:
            try:
                client.head_object(Bucket=self._bucket, Key=self._key(key))
            except ClientError as error:
                if error.response["Error"]["Code"] == "404":
                    return False
                raise
            return True

        return self._ask(head)

    def _keys_under(self, folder: str) -> dict[str, float]:
        def listing(client: Any) -> list[dict[str, Any]]:
            pages = client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=self._prefix + folder
            )
            return [item for page in pages for item in page.get("Contents", [])]

        return {
            item["Key"].removeprefix(self._prefix): item["LastModified"].timestamp()
            for item in self._ask(listing)
            if not item["Key"].endswith("/")
        }

    def delete(self, keys: Iterable[str]) -> None:
        objects = [{"Key": self._key(key)} for key in keys]
        for start in range(0, len(objects), DELETE_BATCH):
            batch = {"Objects": objects[start : start + DELETE_BATCH], "Quiet": True}
            answer = self._ask(methodcaller("delete_objects", Bucket=self._bucket, Delete=batch))
            if errors := answer.get("Errors"):
                raise CalfnetError(f"Cannot delete from the store {self.uri}: {errors[0]}")

    def _upload(self, key: str, opened: Callable[[], BinaryIO]) -> None:
        def upload(client: Any) -> None:
            with opened() as source:
                digest = hashlib.file_digest(source, "sha256")  # type: ignore[call-overload]
                source.seek(0)
                extra = {"Metadata": {"sha256": digest.hexdigest()}}
                client.upload_fileobj(source, self._bucket, self._key(key), extra)

        self._ask(upload)

    def _download(self, key: str, target: BinaryIO) -> None:
        def download(client: Any) -> None:
            try:
                found = client.get_object(Bucket=self._bucket, Key=self._key(key))
            except client.exceptions.NoSuchKey:
                raise self._missing(key) from None
            target.seek(0)
            target.truncate()
            digest = hashlib.sha256()
            for chunk in found["Body"].iter_chunks(1 << 20):
                digest.update(chunk)
                target.write(chunk)
            metadata = {name.lower(): value for name, value in found["Metadata"].items()}
            if metadata.get("sha256") not in (None, digest.hexdigest()):
                raise DamagedObjectError(
                    f"{self.uri}/{key} is damaged: it does not match its checksum. "
                    "Delete it and run the command that wrote it again."
                )

        self._ask(download)

    def _key(self, key: str) -> str:
        return self._prefix + self._checked(key)

    def _connect(self, config: Config) -> Any:
        if self._local:
            client = local_client(self._local, config)
        else:
            client = boto3.Session().client("s3", config=config)
        client.meta.events.register("before-sign.s3.DeleteObjects", _add_content_md5)
        return client

    def _ask[Answer](self, request: Callable[[Any], Answer]) -> Answer:
        """Make a request of a store that has answered. Its errors become a `CalfnetError`."""
        try:
            if not self._has_answered:
                self._connect(IMPATIENT).list_objects_v2(
                    Bucket=self._bucket, Prefix=self._prefix, MaxKeys=1
                )
                self._has_answered = True
            self._patient = self._patient or self._connect(PATIENT)
            return self._outlasting(request)
        except NoCredentialsError as error:
            raise CalfnetError(
                f"No credentials for {self.uri}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                "or AWS_PROFILE. For an EC2 instance role, set AWS_EC2_METADATA_DISABLED=false."
            ) from error
        except (BotoCoreError, ClientError) as error:
            raise CalfnetError(
                f"Cannot use the store {self.uri}: {error}. "
                "Check the bucket's name, AWS_ENDPOINT_URL and the credentials."
            ) from error

    def _outlasting[Answer](self, request: Callable[[Any], Answer]) -> Answer:
        """boto3's own retries have a quota, and do not cover an answer that breaks off."""
        failing_since = None
        while True:
            try:
                return request(self._patient)
            except (BotoCoreError, ClientError) as error:
                if time.monotonic() - (failing_since or time.monotonic()) >= _patience(error):
                    raise
                if not failing_since:
                    say(f"The store {self.uri} is not answering, so this waits for it: {error}")
                    failing_since = time.monotonic()
                time.sleep(RETRY_SECONDS)


def _add_content_md5(request: AWSRequest, **_: Any) -> None:
    """boto3 sends a CRC32 in its place, and older MinIO refuses to delete without it."""
    digest = hashlib.md5(request.body, usedforsecurity=False).digest()
    request.headers["Content-MD5"] = base64.b64encode(digest).decode()


def _patience(error: Exception) -> float:
    """For how many seconds a request is made again."""
    if isinstance(error, ClientError):
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        return math.inf if status in UNAVAILABLE else FAULT_SECONDS * (status >= 500)
    if isinstance(error, IncompleteReadError | ResponseStreamingError):
        return FAULT_SECONDS
    return math.inf if isinstance(error, ConnectError | HTTPClientError) else 0
