"""Real llama.cpp and Ollama, on loopback, for as long as a `with` block lasts."""

import json
import os
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def _serving(command, port, ready, **variables):
    """Yields a function that posts to a path and returns the answer."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("LLAMA_", "OLLAMA_"))}

    def ask(path, **body):
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"})
        try:
            with NO_PROXY.open(request, timeout=600) as answer:
                return json.load(answer)
        except urllib.error.HTTPError as error:
            raise OSError(f"{path}: {error.read().decode(errors='replace')}\n{logged()}") from None

    def logged():
        log.seek(0)
        return log.read().decode(errors="replace")[-3000:]

    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, env=environment | variables)
        try:
            deadline = time.monotonic() + 300
            while True:
                try:
                    ask(ready)
                    break
                except OSError:
                    if server.poll() is not None or time.monotonic() > deadline:
                        raise AssertionError(logged()) from None
                    time.sleep(0.03)
            yield ask
        finally:
            server.terminate()
            server.wait()


def llama_server(file, *options):
    """With its cache in fp32, so that a float file gives transformers' numbers closely."""
    port = free_port()
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    quick = ["-t", "1", "-np", "1", "-c", "512", "-cram", "0", "-fit", "off", "--no-warmup", "--no-webui"]
    place = ["--host", "127.0.0.1", "--port", str(port), "--offline"]
    return _serving(["llama-server", "-m", str(file), *place, *exact, *quick, *options], port, "/health")


@contextmanager
def ollama(home):
    """Yields `ask`, and a function that creates a model from a Modelfile."""
    port = free_port()
    own = {"HOME": str(home), "OLLAMA_MODELS": str(home / "models"), "OLLAMA_HOST": f"127.0.0.1:{port}"}
    own["OLLAMA_NO_CLOUD"] = "1"

    def create(name, modelfile):
        command = ["ollama", "create", name, "-f", str(modelfile)]
        done = subprocess.run(command, env=os.environ | own, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    with _serving(["ollama", "serve"], port, "/api/version", **own) as ask:
        yield ask, create


def token_ids(ask, text):
    return ask("/tokenize", content=text, add_special=True)["tokens"]


def greedy(ask, ids, count):
    """The tokens, and at each step the log-probabilities of the likeliest ten by their ids."""
    tokens, steps = [], []
    for _ in range(count):  # one at a time: the server reports nothing for a token that ends inside a character
        bias = [[ids[-1], 1000]]  # only for what it samples, so that this is always whole text
        answer = ask("/completion", prompt=[*ids, *tokens], n_predict=1, n_probs=10, temperature=0, logit_bias=bias)
        step = {each["id"]: each["logprob"] for each in answer["completion_probabilities"][0]["top_logprobs"]}
        tokens.append(max(step, key=step.get))
        steps.append(step)
    return tokens, steps
