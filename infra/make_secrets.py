"""Write the secrets that compose.yaml reads, and the variables that reach its servers."""

import os
import secrets
import sys
from pathlib import Path

NAMES = ["MLFLOW_KEY", "MLFLOW_PASSWORD", "POSTGRES_PASSWORD", "RAY_TOKEN", "S3_SECRET"]
CLIENT = """\
export AWS_ACCESS_KEY_ID=calfnet
export AWS_SECRET_ACCESS_KEY={S3_SECRET}
export AWS_ENDPOINT_URL=http://127.0.0.1:8333
export CALFNET_STORE=s3://calfnet/store
export MLFLOW_TRACKING_URI=http://127.0.0.1:5000
export MLFLOW_TRACKING_USERNAME=admin
export MLFLOW_TRACKING_PASSWORD={MLFLOW_PASSWORD}
export RAY_API_SERVER_ADDRESS=http://127.0.0.1:8265
export RAY_AUTH_TOKEN={RAY_TOKEN}
"""

if __name__ == "__main__":
    servers, client = (Path(__file__).with_name(name) for name in (".env", "client.env"))
    if servers.exists():
        sys.exit(f"{servers} exists, and the databases may depend on its passwords. It was kept.")
    made = {name: secrets.token_hex(32) for name in NAMES}
    os.umask(0o077)
    client.write_text(CLIENT.format(**made))
    servers.write_text("".join(f"CALFNET_{name}={secret}\n" for name, secret in made.items()))
    print(f"Wrote {servers}. To use the servers from a shell, run: . {client}")
