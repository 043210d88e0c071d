import base64
import io
import json
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from helpers import read_rows
from PIL import Image

from support.curation.question_parser import CUT_OFF
from support.errors import UserError

DOOR = "Question: What colour is the door?\nA. Red\nB. Green\nAnswer: B\n"
DRAFT = DOOR.replace("Answer: B", "Answer: A")


def says(content, finish_reason="stop", **more):
    return 200, {"choices": [{"finish_reason": finish_reason, "message": {"content": content, **more}}]}


def fails(status, words):
    return status, {"error": {"message": words}}


@pytest.fixture
def served(stage, tmp_path):
    """A stand-in server. A test sets `answer(request, number)`, where an image's width gives its number."""
    state = SimpleNamespace(answer=None, asked=[])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            url = request["messages"][0]["content"][0]["image_url"]["url"]
            number = Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))).width - 1
            state.asked.append(number)
            status, body = state.answer(request | {"key": self.headers["Authorization"]}, number)
            if status:
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Retry-After-Ms", "1")
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    def run(count, *flags):
        (tmp_path / "images").mkdir(exist_ok=True)
        for number in range(count):
            Image.new("RGB", (number + 1, 8)).save(tmp_path / f"images/{number:03}.png")
        state.asked.clear()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        return stage("generate", tmp_path / "images", f"--server={url}", "--model=big", *flags)

    state.run = run
    state.kept = lambda: read_rows(tmp_path / "curated/generate.jsonl")
    state.dropped = lambda: read_rows(tmp_path / "curated/generate.dropped.jsonl")
    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield state
        server.shutdown()


def answers(rows):
    return [question["answer"] for row in rows for question in row["questions"]]


def test_a_flaky_server_loses_and_repeats_no_row_and_the_key_reaches_no_file(served, tmp_path, monkeypatch, capsys):
    key, attempts = "sk-test-0123456789", Counter()
    monkeypatch.setenv("OPENAI_API_KEY", key)

    def flaky(request, number):
        attempts[number] += 1
        if number == 0:
            return fails(400, request["key"])
        if attempts[number] == 4:
            time.sleep(1.2)
            return None, None
        return {1: fails(429, ""), 2: says(""), 3: fails(500, "")}.get(attempts[number], says(DOOR))

    served.answer = flaky
    with pytest.raises(UserError, match="no reply"):
        served.run(5, "--timeout=1")
    assert len(served.kept()) == 4
    assert "Bearer [API key]" in served.dropped()[0]["evidence"]["error"]
    assert not any(key in path.read_text() for path in (tmp_path / "curated").rglob("*") if path.is_file())

    served.answer = lambda request, _: fails(401, request["key"])
    with pytest.raises(UserError, match=r"refuses the key.*\[API key\]"):
        served.run(5)

    served.answer = lambda *_: says(DOOR)
    kept, dropped = served.run(5)
    assert (served.asked, answers(kept), dropped) == ([0], ["B"] * 5, [])
    assert key not in "".join(capsys.readouterr())


def test_an_outage_stops_the_asking_and_images_that_always_fail_do_not(served):
    served.answer = lambda *_: fails(503, "restarting")
    with pytest.raises(UserError, match="no reply"):
        served.run(120, "--requests=2")
    assert len(set(served.asked)) < 40

    served.answer = lambda _, number: fails(413, "too large") if number < 50 else says(DOOR)
    for _ in range(2):
        with pytest.raises(UserError, match="no reply"):
            served.run(120)
        assert len(served.kept()) == 70
    assert sorted(served.asked) == list(range(50))


@pytest.mark.parametrize(
    "response",
    [
        says(f"{DRAFT}</think>{DOOR}"),
        says(DOOR, reasoning=DRAFT),
        says([{"type": "thinking", "thinking": DRAFT}, {"type": "text", "text": DOOR}]),
    ],
)
def test_the_label_comes_from_the_reply_proper(served, response):
    served.answer = lambda *_: response
    assert answers(served.run(1)[0]) == ["B"]


@pytest.mark.parametrize("cut", [None, f"<think>{DRAFT}No, wait", f"{DRAFT}No, wait"])
def test_a_higher_max_new_tokens_finishes_the_replies_that_were_cut(served, cut):
    def answer(request, number):
        if number == 1 and request["max_tokens"] <= 1024:
            return says(cut, "length")
        return says(f"Let me see.</think>{DOOR}")

    served.answer = answer
    with pytest.raises(UserError, match="max_new_tokens"):
        served.run(2)
    assert answers(served.kept()) == ["B"]
    assert [row["reason"] for row in served.dropped()] == [CUT_OFF]
    kept, _ = served.run(2, "--max_new_tokens=2048")
    assert (served.asked, answers(kept)) == ([1], ["B", "B"])


def test_a_cut_question_is_dropped(served):
    served.answer = lambda *_: says(DOOR + "Question: How many steps?\nA. 1\nB. 12\nAnswer: 1", "length")
    kept, dropped = served.run(1)
    assert (answers(kept), [row["reason"] for row in dropped]) == (["B"], [CUT_OFF])
    assert served.run(1) == (kept, dropped)
    assert served.asked == []  # under the same limit, it would be cut again


@pytest.mark.parametrize(
    "response",
    [says(None, "content_filter", refusal="its own words"), fails(200, "its own words"), (200, "its own words")],
)
def test_the_servers_words_are_the_cause(served, response):
    served.answer = lambda *_: response
    with pytest.raises(UserError, match="no reply"):
        served.run(1)
    assert "its own words" in served.dropped()[0]["evidence"]["error"]


@pytest.mark.parametrize("refused", [[], ["seed"], ["max_tokens"], ["chat_template_kwargs", "temperature"]])
def test_only_the_parameters_that_a_server_refuses_are_left_out(served, refused):
    accepted = []

    def answer(request, _):
        if set(refused) & set(request):
            return fails(400, "no")
        accepted.append(request)
        return says(DOOR)

    served.answer = answer
    assert len(served.run(3, "--requests=1", "--max_new_tokens=77")[0]) == 3
    assert served.asked.count(served.asked[-1]) == 1  # it is found out once
    request = accepted[-1]
    assert {"seed", "max_tokens", "temperature", "chat_template_kwargs"} - set(request) == set(refused)
    assert request.get("max_tokens", request.get("max_completion_tokens")) == 77
    assert refused or request["chat_template_kwargs"] == {"enable_thinking": False}
