"""The object store on any S3 endpoint."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from calfnet.errors import CalfnetError
from calfnet.store.objects import LOCAL_BUCKET, Store
from calfnet.store.servers import Server, recorded_server

DELETE_BATCH = 1000  # S3's limit
STREAM_TRIES = 5  # boto3 repeats a request, but not an answer that breaks off
# Other stores than AWS reject boto3's own checksums, so each object carries a SHA-256 instead.
COMPATIBLE = Config(
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
    max_pool_connections=32,
    connect_timeout=3,
)
# A store that never answered is a wrong address. One that did is having an outage of minutes.
IMPATIENT = COMPATIBLE.merge(Config(read_timeout=5, retries={"total_max_attempts": 1}))
PATIENT = COMPATIBLE.merge(Config(retries={"mode": "standard", "total_max_attempts": 30}))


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
        with self._client() as client:
            try:
                client.head_object(Bucket=self._bucket, Key=self._key(key))
            except ClientError as error:
                if error.response["Error"]["Code"] == "404":
                    return False
                raise
        return True

    def _keys_under(self, folder: str) -> list[str]:
        with self._client() as client:
            pages = client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=self._prefix + folder
            )
            found = [item["Key"] for page in pages for item in page.get("Contents", [])]
        return [key.removeprefix(self._prefix) for key in found if not key.endswith("/")]

    def delete(self, keys: Iterable[str]) -> None:
        objects = [{"Key": self._key(key)} for key in keys]
        for start in range(0, len(objects), DELETE_BATCH):
            batch = {"Objects": objects[start : start + DELETE_BATCH], "Quiet": True}
            with self._client() as client:
                errors = client.delete_objects(Bucket=self._bucket, Delete=batch).get("Errors")
            if errors:
                raise CalfnetError(f"Cannot delete from the store {self.uri}: {errors[0]}")

    def _upload(self, key: str, source: BinaryIO) -> None:
        digest = hashlib.file_digest(source, "sha256").hexdigest()  # type: ignore[call-overload]
        source.seek(0)
        with self._client() as client:
            client.upload_fileobj(
                source, self._bucket, self._key(key), {"Metadata": {"sha256": digest}}
            )

    def _download(self, key: str, target: BinaryIO) -> None:
        with self._client() as client:
            for tries_left in reversed(range(STREAM_TRIES)):
                try:
                    found = client.get_object(Bucket=self._bucket, Key=self._key(key))
                except client.exceptions.NoSuchKey:
                    raise self._missing(key) from None
                digest = hashlib.sha256()
                try:
                    for chunk in found["Body"].iter_chunks(1 << 20):
                        digest.update(chunk)
                        target.write(chunk)
                    break
                except BotoCoreError:
                    if not tries_left:
                        raise
                    target.seek(0)
                    target.truncate()
        metadata = {name.lower(): value for name, value in found["Metadata"].items()}
        if metadata.get("sha256") not in (None, digest.hexdigest()):
            raise CalfnetError(
                f"{self.uri}/{key} is damaged: it does not match its checksum. "
                "Delete it and run the command that wrote it again."
            )

    def _key(self, key: str) -> str:
        return self._prefix + self._checked(key)

    def _connect(self, config: Config) -> Any:
        if self._local:
            return local_client(self._local, config)
        return boto3.Session().client("s3", config=config)

    @contextmanager
    def _client(self) -> Iterator[Any]:
        """A client of a store that has answered. Its errors become a `CalfnetError`."""
        try:
            if not self._has_answered:
                self._connect(IMPATIENT).list_objects_v2(
                    Bucket=self._bucket, Prefix=self._prefix, MaxKeys=1
                )
                self._has_answered = True
            self._patient = self._patient or self._connect(PATIENT)
            yield self._patient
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
