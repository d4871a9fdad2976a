import json
import subprocess
import threading
import time
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import helpers
import pandas as pd
import pytest
from helpers import cache, command, small_study, tagray, toy_graph, write_folder

from tagray import TagrayError
from tagray.lm.checkpoint import DEFAULT_LM, Checkpoint, current_revision
from tagray.lm.endpoint import Ask, Endpoint
from tagray.store.answers import Answers
from tagray.sweep.plan import plan_study

KEY = "sk-very-secret"
ITEMS = [(f"text {number}",) for number in range(30)]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = request["messages"][0]["content"]
        with server.lock:
            server.asked[prompt] += 1
            server.at_once += 1
            server.most_at_once = max(server.most_at_once, server.at_once)
            server.last = request, self.headers["Authorization"]
        time.sleep(0.02)
        status, content = server.reply(prompt, server.asked[prompt])
        with server.lock:
            server.at_once -= 1
        choice = {"message": {"content": content}, "finish_reason": server.finish_reason}
        body = {"choices": [choice]} if status == 200 else content
        with suppress(OSError):  # The client may have timed out.
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, empty_cache):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.lock, server.asked = threading.Lock(), Counter()
        server.finish_reason = "stop"
        server.at_once = server.most_at_once = 0
        server.reply = lambda prompt, attempt: (200, f"About\n{prompt}")
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def answers(server):
    return Answers(cache().root / "answers", Ask(Endpoint(server.url, "gpt"), "{0}", 100, 7))


def test_asks_a_few_at_once_and_each_only_once(server, monkeypatch):
    monkeypatch.setenv("TAGRAY_WRITER_REQUESTS", "3")
    for items in (ITEMS[:20] * 2, ITEMS):
        assert answers(server).to(items, "") == [f"About {text}" for (text,) in items]
    assert (set(server.asked.values()), len(server.asked)) == ({1}, 30)
    assert 1 < server.most_at_once <= 3
    request, authorization = server.last
    assert (request["model"], request["max_tokens"], request["temperature"]) == ("gpt", 7, 0)
    assert authorization == f"Bearer {KEY}"


def test_rate_limits_and_time_outs_are_retried_and_refusals_are_empty(server, monkeypatch):
    monkeypatch.setenv("TAGRAY_WRITER_TIMEOUT_S", "1")

    def reply(prompt, attempt):
        time.sleep(1.5 * (prompt == "slow" and attempt == 1))
        return {
            "limited": (429, {}) if attempt < 4 else (200, "at last"),
            "slow": (200, f"attempt {min(attempt, 2)}"),
            "empty": (200, None),
            "filtered": (400, {"error": {"code": "content_filter"}}),
        }[prompt]

    server.reply, items = reply, [("limited",), ("slow",), ("empty",), ("filtered",)]
    assert answers(server).to(items, "") == ["at last", "attempt 2", "", ""]
    assert answers(server).missing(items) == []


def test_a_model_that_thinks_its_tokens_away_is_not_asked_on(server):
    server.reply, server.finish_reason = lambda *_: (200, None), "length"
    with pytest.raises(TagrayError, match="spent all of its 7 tokens"):
        answers(server).to(ITEMS, "")
    assert len(server.asked) <= 8
    assert answers(server).missing(ITEMS) == ITEMS


def test_a_failure_keeps_the_answers_and_does_not_show_the_key(server):
    healthy = server.reply
    denied = 401, {"error": {"message": f"Incorrect key {KEY}"}}
    server.reply = lambda prompt, attempt: denied if prompt == "text 12" else healthy(prompt, 1)
    with pytest.raises(TagrayError, match=r"did not answer .*Incorrect key \[key\]"):
        answers(server).to(ITEMS, "")
    with answers(server).path.open("a") as file:
        file.write('\n["cut short by a cra')
    server.reply = healthy
    assert all(answers(server).to(ITEMS, ""))
    assert server.asked == Counter([text for (text,) in ITEMS] + ["text 12"])


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("https://me:secret@127.0.0.1/v1#gpt", "cannot hold a password"),
        ("https://127.0.0.1/v1?key=secret#gpt", "cannot hold a password"),
        ("https://127.0.0.1/v1", "Name the server's model"),
    ],
)
def test_an_address_needs_a_model_and_no_secret(lm, address, message):
    with pytest.raises(TagrayError, match=message) as error:
        plan_study(small_study("sheaformer", lm, writer=address))
    assert "secret" not in str(error.value)


@pytest.mark.slow
def test_a_sweep_estimates_survives_kill_9_counts_refusals_and_stores_no_key(server, lm):
    graph = toy_graph(30)
    options = ["run", "--model=sheaformer", f"--dataset={write_folder(graph, Path('toy'))}"]
    options += [f"--lm={lm}", f"--writer={server.url}#org/gpt", "--seeds=0", "--set=epochs=1"]
    estimate = tagray(*options, "--dry-run").stderr
    assert f"relations from gpt: {len(graph.edges)} requests, about" in estimate
    assert not server.asked

    paid, killed = [], threading.Event()

    def reply(prompt, attempt):
        with server.lock:
            if is_paid := len(paid) < 10 or killed.is_set():
                paid.append(prompt)
            content = "wing nest" if len(paid) > 2 else ""
        killed.wait(0 if is_paid else 60)
        return 200, content

    server.reply, first = reply, subprocess.Popen(command(*options, "--prepare"))
    while len(server.asked) < 10 + 8 and first.poll() is None:  # Each thread has stored its last.
        time.sleep(0.05)
    first.kill()
    first.wait()
    killed.set()
    done = tagray(*options)
    assert len(paid) == len(set(paid)) == len(graph.edges)
    assert f"2 of {len(graph.edges)} were empty or refused" in done.stderr
    assert "sheaformer on tiny-llama, written by gpt" in done.stdout
    [relations] = Path("results/relations").iterdir()
    assert set(pd.read_csv(relations)["text"].dropna()) == {"wing nest"}
    written = [path.read_bytes() for path in Path().rglob("*") if path.is_file()]
    assert not any(KEY.encode() in content for content in [*written, done.stderr.encode()])


@pytest.mark.slow
def test_a_real_server_writes_relations_and_explanations(lm, encoder, empty_cache):
    Checkpoint(DEFAULT_LM, current_revision(DEFAULT_LM), "fp32").fetch()
    graph = toy_graph(15)
    options = ["run", "--model=sheaformer", "--model=tape", f"--lm={lm}", "--seeds=0"]
    options += [f"--dataset={write_folder(graph, Path('toy'))}", f"--set=encoder={encoder}"]
    options += ["--set=epochs=2", "--set=relation_tokens=6", "--set=explanation_tokens=6"]
    serve = ["-m", "transformers.cli.transformers", "serve", DEFAULT_LM, "--dtype=float32"]
    with helpers.server(serve, HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1") as port:
        tagray(*options, f"--writer=http://127.0.0.1:{port}/v1#{DEFAULT_LM}")
    for kind, count in (("relations", len(graph.edges)), ("explanations", 15)):
        texts = pd.read_csv(*Path("results", kind).iterdir())["text"]
        assert len(texts) == count
        assert texts.str.split().str.len().between(1, 6).all()
