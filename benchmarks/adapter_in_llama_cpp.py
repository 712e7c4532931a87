"""How many held-out prompts llama.cpp answers exactly, without an adapter and with it.

python -m benchmarks.adapter_in_llama_cpp model.gguf adapter.gguf configs/sorting/test.jsonl

MOEJAX_LLAMA_CPP names the folder of llama.cpp's programs. Each record has a system message, a prompt and an answer.
"""

import json
import os
import socket
import subprocess
import time
from pathlib import Path

import cyclopts
import openai


def _wait_for(client: openai.OpenAI, server: subprocess.Popen[bytes]) -> None:
    while server.poll() is None:
        try:
            client.chat.completions.create(model="", messages=[{"role": "user", "content": "Hi"}], max_tokens=1)
            return
        except (openai.APIConnectionError, openai.InternalServerError):  # it is still loading
            time.sleep(0.5)
    raise SystemExit(f"llama-server ended with status {server.returncode}")


def _is_right(client: openai.OpenAI, record: dict[str, str], scale: int) -> bool:
    messages = [{"role": "system", "content": record["system"]}, {"role": "user", "content": record["prompt"]}]
    adapter = {"lora": [{"id": 0, "scale": scale}]}
    reply = client.chat.completions.create(
        model="", messages=messages, max_tokens=20, temperature=0, extra_body=adapter
    )
    return reply.choices[0].message.content == record["answer"]


def main(model: Path, adapter: Path, prompts: Path) -> None:
    records = list(map(json.loads, prompts.read_text().splitlines()))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(os.environ["MOEJAX_LLAMA_CPP"], "llama-server"), "-m", model, "--lora", adapter, "-c", "1024"]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    with subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port), "--log-disable"]) as server:
        try:
            _wait_for(client, server)
            for name, scale in [("without", 0), ("with", 1)]:
                right = sum(_is_right(client, record, scale) for record in records)
                print(f"{name} the adapter: {right} of {len(records)}", flush=True)
        finally:
            server.terminate()


if __name__ == "__main__":
    cyclopts.run(main)
