"""Create the bucket that the argument names, once the store at AWS_ENDPOINT_URL answers."""

import sys

import boto3
from botocore.config import Config

if __name__ == "__main__":
    client = boto3.client("s3", config=Config(retries={"mode": "standard", "max_attempts": 15}))
    if sys.argv[1] not in [bucket["Name"] for bucket in client.list_buckets()["Buckets"]]:
        client.create_bucket(Bucket=sys.argv[1])
