"""`moejax serve` in processes of its own."""

from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.support import jobs
from tests.support.servers import by_command, health, wait_until

pytestmark = pytest.mark.slow


@pytest.mark.exhaustive
def test_200_requests_from_32_clients(packed_file, lm):
    prompts = [f"{index} " * (1 + 9 * index) for index in range(10)]
    want = [lm.generate(prompt, max_tokens=12, temperature=0).text for prompt in prompts]

    def visit(number):
        settings = {"model": "any", "prompt": prompts[number % 10], "temperature": 0, "max_tokens": 12}
        if number % 7 == 0:
            with pytest.raises(openai.BadRequestError):
                client.completions.create(**settings | {"prompt": [[-1]] if number % 2 else "x" * 600})
        elif number % 7 == 1:
            with client.completions.create(**settings | {"max_tokens": 300, "stream": True}) as stream:
                next(stream)
        elif number % 2:
            assert client.completions.create(**settings).choices[0].text == want[number % 10]
        else:
            chunks = client.completions.create(**settings, stream=True)
            assert "".join(chunk.choices[0].text for chunk in chunks) == want[number % 10]

    with (
        by_command(packed_file, "--context", 512, "--slots", 8) as (client, (process,)),
        ThreadPoolExecutor(32) as pool,
    ):
        resident = []
        for _ in range(3):
            list(pool.map(visit, range(200)))
            wait_until(lambda: health(client) == {"status": "ok", "running": 0, "waiting": 0})
            resident.append(psutil.Process(process.pid).memory_info().rss)
        process.terminate()
        assert jobs.ending(process) == (0, "", "")
    print("resident MB after each 200:", [size // 10**6 for size in resident])
    assert resident[-1] < 1.05 * resident[0]


def test_across_two_hosts(packed_file, exact_lm):
    settings, prompts = {"max_tokens": 6, "temperature": 1, "seed": 3}, ["a", "b" * 50, "é"]
    options = "--context", 128, "--slots", 2, "--backend", "reference"
    with by_command(packed_file, *options, processes=2) as (client, processes):
        with client.completions.create(model="any", prompt="x", max_tokens=100, stream=True) as abandoned:
            next(abandoned)
        got = client.completions.create(model="any", prompt=prompts, logprobs=1, **settings)
        for process in reversed(processes):  # as a scheduler does
            process.terminate()
        assert [jobs.ending(process) for process in processes] == [(0, "", "")] * 2
    assert [choice.text for choice in got.choices] == [r.text for r in exact_lm.generate_batch(prompts, **settings)]
