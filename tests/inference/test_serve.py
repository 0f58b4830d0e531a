import base64
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest
import support
from inference.answers import EXACT, GOLDEN_TOKENS, golden_answer
from inference.odd_images import ODD_IMAGES

pytestmark = pytest.mark.usefixtures("built")


@contextmanager
def serving(model, *flags):
    """`molmo-gguf serve` and a client for it. It must then stop cleanly on Ctrl-C."""
    command = [sys.executable, "-m", "molmo_gguf", "serve", model, "--port", "0", "--", *flags]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace")
    with process, ThreadPoolExecutor(1) as reader:
        try:
            found = (re.search(r"API is at (http://127\.0\.0\.1:(\d+)/v1)", line) for line in process.stderr)
            url, port = next(filter(None, found)).groups()
            log = reader.submit(process.stderr.read)
            yield openai.OpenAI(base_url=url, api_key="unused", max_retries=0)
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0 and "Traceback" not in log.result()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(port)))


def streamed(client, case):
    messages = [support.user_message(case.question, case.images)]
    chunks = client.chat.completions.create(
        model="any", messages=messages, max_tokens=GOLDEN_TOKENS, stream=True
    )
    return [
        chunk.choices[0].delta.content for chunk in chunks if chunk.choices and chunk.choices[0].delta.content
    ]


def test_four_streams_at_once_each_give_their_golden_answer(converted):
    cases = [support.case("qwen3", name) for name in ("wide", "tiny", "strip", "text_only")]
    with serving(converted("qwen3"), *EXACT) as client, ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda case: streamed(client, case), cases))
    assert ["".join(pieces).lstrip(" ") for pieces in answers] == [golden_answer(case) for case in cases]
    assert all(len(pieces) > 1 for pieces in answers)


def prompt_tokens(client, data):
    """None if the server refuses the image."""
    url = "data:image/png;base64," + base64.b64encode(data).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Find the star"}]
    try:
        answer = client.chat.completions.create(
            model="any", messages=[{"role": "user", "content": parts}], max_tokens=1
        )
    except openai.APIStatusError:
        return None
    return answer.usage.prompt_tokens


def test_the_server_survives_every_odd_or_broken_image(pocket):
    with serving(pocket) as client:
        assert prompt_tokens(client, b"not an image") is None
        prompt_tokens(client, ODD_IMAGES["rgba.png"][0][:60])
        tokens = {name: prompt_tokens(client, data) for name, (data, _) in ODD_IMAGES.items()}
    # The pocket model has one layout for all images. llama.cpp takes a TIFF for a video, or refuses it.
    assert (
        {count for name, count in tokens.items() if not name.endswith(".tiff")}
        == {tokens["gray.png"]}
        != {None}
    )


def test_a_port_in_use_is_a_usage_error(pocket):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = support.cli("serve", pocket, "--port", taken.getsockname()[1])
    assert result.returncode == 2 and "the port is taken" in result.stderr
