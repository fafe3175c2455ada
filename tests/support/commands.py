"""Running the `fp8sync` command as a user would."""

import contextlib
import json
import secrets
import socket
import subprocess
import sys
from typing import NamedTuple

from safetensors.torch import load_file, save_file

COMMAND = [sys.executable, "-m", "fp8sync.cli.main"]
# Linux gives a socket that asks for no particular port one from 32768 up, so no other test gets these by chance.
_PORTS = range(10_000, 29_000)


class Result(NamedTuple):
    out: str
    err: str

    def json(self):
        return json.loads(self.out)

    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]


def fp8sync(*arguments, status=0):
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return Result(done.stdout, done.stderr)


@contextlib.contextmanager
def running(*arguments, prefix=(), **options):
    process = subprocess.Popen([*prefix, *COMMAND, *map(str, arguments)], **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def free_port():
    """A loopback port that is free now, for a process to listen on later."""
    while True:
        port = secrets.choice(_PORTS)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def free_address():
    return f"tcp://127.0.0.1:{free_port()}"


def write_checkpoint(folder, tensors, shards=1):
    folder.mkdir(parents=True)
    names = (
        [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    where = {name: names[index % shards] for index, name in enumerate(tensors)}
    for file in names:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items() if where[name] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))
    (folder / "config.json").write_text('{"model_type": "test"}')
    (folder / "tokenizer.json").write_text(f'{{"from": "{folder.name}"}}')
    return folder


def read_checkpoint(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
