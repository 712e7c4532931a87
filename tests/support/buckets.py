"""Emulated buckets, in a network namespace that has nothing but loopback.

    python -m tests.support.buckets MODULE:FUNCTION s3|gs

Their clients would otherwise ask the cloud's metadata address for credentials. Go through `run_with_buckets`.
"""

import faulthandler
import fcntl
import logging
import os
import pkgutil
import socket
import struct
import subprocess
import sys
from pathlib import Path

BUCKET = "bucket"
_DEADLINE = 400  # seconds
_SET_FLAGS, _UP = 0x8914, 0x1  # of Linux's network interfaces
_SETTINGS = {
    "AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy", "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9000", "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "STORAGE_EMULATOR_HOST": "http://127.0.0.1:9023", "TENSORSTORE_GCS_HTTP_URL": "http://127.0.0.1:9023",
    "GOOGLE_AUTH_TOKEN_FOR_TESTING": "dummy", "FSSPEC_GCS_TOKEN": "anon", "NO_GCE_CHECK": "true",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # which would ask Google what kind of bucket it is
}  # fmt: skip


def run_with_buckets(function, folder, scheme):
    """`function(address)` runs in another process, in this folder, with the address of an empty bucket."""
    environment = {
        name: value for name, value in os.environ.items() if not name.upper().startswith(("AWS_", "GOOGLE_"))
    }
    environment = {name: value for name, value in environment.items() if not name.lower().endswith("_proxy")}
    environment |= _SETTINGS | {"PYTHONPATH": str(Path(__file__).parents[2]), "XDG_CACHE_HOME": str(folder / "cache")}
    name = f"{function.__module__}:{function.__name__}"
    command = ["unshare", "-n" if os.geteuid() == 0 else "-rn", sys.executable, "-m", __name__, name, scheme]
    done = subprocess.run(command, cwd=folder, env=environment, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr[-4000:]


def _emulate_s3():
    import boto3
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    (server := ThreadedMotoServer("127.0.0.1", 9000, verbose=False)).start()
    boto3.client("s3").create_bucket(Bucket=BUCKET)
    return server


def _emulate_gs():
    from gcp_storage_emulator.server import create_server

    logging.getLogger("gcp_storage_emulator").setLevel(logging.CRITICAL)
    (server := create_server("127.0.0.1", 9023, True, BUCKET)).start()
    return server


def main(function, scheme):
    if [name for _, name in socket.if_nameindex()] != ["lo"] or not _SETTINGS.items() <= os.environ.items():
        sys.exit("buckets are emulated only under `unshare -n`, with dummy credentials and no metadata look-ups")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    faulthandler.dump_traceback_later(_DEADLINE, exit=True)
    server = {"s3": _emulate_s3, "gs": _emulate_gs}[scheme]()
    try:
        pkgutil.resolve_name(function)(f"{scheme}://{BUCKET}")
    finally:
        server.stop()


if __name__ == "__main__":
    main(*sys.argv[1:])
