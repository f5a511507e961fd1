"""SeaweedFS as an S3 server on loopback."""

import secrets
import shutil
import sys
from pathlib import Path

from botocore.exceptions import BotoCoreError, ClientError

from calfnet.errors import CalfnetError
from calfnet.services.processes import LOOPBACK, Launch, free_ports
from calfnet.store.interface import LOCAL_BUCKET
from calfnet.store.s3 import IMPATIENT, local_client
from calfnet.store.servers import Server, services_folder

PORTS = ["s3.port", "s3.port.grpc"] + [
    f"{part}.{port}" for part in ("master", "volume", "filer") for port in ("port", "port.grpc")
]
# Without these, the filer's and the volume server's HTTP ports bypass S3's keys.
SIGNING_KEYS = [
    f"WEED_JWT_{part}_{use}" for part in ("SIGNING", "FILER_SIGNING") for use in ("KEY", "READ_KEY")
]


def find_weed() -> str:
    bundled = Path(sys.prefix, "seaweedfs")
    weed = shutil.which("weed") or shutil.which("weed", path=bundled / "bin")
    if weed is None:
        raise CalfnetError(
            "S3 on this machine needs SeaweedFS. Put `weed` on PATH, or install it with "
            f"`micromamba create -p {bundled} -c conda-forge seaweedfs`."
        )
    return weed


def seaweed_launch(port: int = 8333) -> Launch:
    """A server with new keys, on the data of earlier ones."""
    folder = services_folder() / "seaweedfs"
    folder.mkdir(exist_ok=True)
    ports = dict(zip(PORTS, free_ports(port, *[0] * (len(PORTS) - 1)), strict=True))
    keys = {"aws_access_key_id": "calfnet", "aws_secret_access_key": secrets.token_hex(20)}
    options = {
        **ports,
        "dir": folder,
        "ip": LOOPBACK,
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 0,  # as many as the disk holds
        "volume.preStopSeconds": 0,
        "filer.localSocket": "filer.sock",  # in the private folder instead of /tmp
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    return Launch(
        name="s3",
        url=f"http://{LOOPBACK}:{ports['s3.port']}",
        command=[find_weed(), "server", "-s3", *(f"-{k}={v}" for k, v in options.items())],
        variables={
            **{name.upper(): key for name, key in keys.items()},
            **{name: secrets.token_hex(32) for name in SIGNING_KEYS},
            "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1",  # a second volume waits 15 s after a start
        },
        details=keys,
        is_ready=_accepts_writes,
        folder=folder,
    )


def _accepts_writes(server: Server) -> bool:
    client = local_client(server, IMPATIENT)
    try:
        if not any(bucket["Name"] == LOCAL_BUCKET for bucket in client.list_buckets()["Buckets"]):
            client.create_bucket(Bucket=LOCAL_BUCKET)
        client.put_object(Bucket=LOCAL_BUCKET, Key="ready", Body=b"ready")
    except (BotoCoreError, ClientError):
        return False
    return True
