"""A small PyTorch server with OpenAI's API: `server.py DEVICE PORT`.

Its model has random weights. It decodes up to four requests in one batch, and each of them has a
KV cache as long as it may need, so a request with a huge `max_tokens` runs it out of memory.
"""

import contextlib
import json
import queue
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch

MODEL = "tiny"
SLOTS = 4
VOCABULARY = 256
# A quicker step would make the load generator the slower of the two.
SHORTEST_STEP = 0.005

waiting = queue.Queue()


class Request:
    def __init__(self, body):
        text = body.get("prompt") or " ".join(each["content"] for each in body["messages"])
        self.prompt = [hash(word) % VOCABULARY for word in text.split()]
        self.length = len(self.prompt) + body["max_tokens"]
        # It ends with None.
        self.tokens = queue.Queue()


class Model(torch.nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.embed = torch.nn.Embedding(VOCABULARY, width)
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(depth)))
        self.head = torch.nn.Linear(width, VOCABULARY)

    def encode(self, tokens):
        return self.layers(self.embed(torch.tensor(tokens, device=self.head.weight.device)))

    def prefill(self, request):
        states = self.encode(request.prompt[:-1] or [0])
        request.cache = states.new_empty(request.length, states.shape[1])
        request.cache[: len(states)] = states
        request.position = len(request.prompt)
        request.last = request.prompt[-1]

    def decode(self, batch):
        attended = []
        for request, state in zip(batch, self.encode([each.last for each in batch]), strict=True):
            request.cache[request.position - 1] = state
            seen = request.cache[: request.position]
            attended.append(torch.softmax(seen @ state, dim=0) @ seen)
        tokens = self.head(torch.stack(attended)).argmax(dim=1).tolist()
        for request, token in zip(batch, tokens, strict=True):
            request.last = token
            request.position += 1
            request.tokens.put(f" w{token}")


def run_batches(model):
    batch = []
    while True:
        while len(batch) < SLOTS and not (batch and waiting.empty()):
            batch.append(waiting.get())
            model.prefill(batch[-1])
        due = time.monotonic() + SHORTEST_STEP
        model.decode(batch)
        for request in [each for each in batch if each.position == each.length]:
            request.tokens.put(None)
            batch.remove(request)
        time.sleep(max(0, due - time.monotonic()))


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):  # the client has left
            super().handle()

    def do_GET(self):
        if self.path == "/v1/models":
            self._reply(200, {"object": "list", "data": [{"id": MODEL, "object": "model"}]})
        else:
            self._reply(404, {"error": "not found"})

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path not in ("/v1/completions", "/v1/chat/completions"):
            self._reply(404, {"error": "not found"})
            return
        body = json.loads(body)
        waiting.put(request := Request(body))
        tokens = iter(request.tokens.get, None)
        usage = {"prompt_tokens": len(request.prompt), "completion_tokens": body["max_tokens"]}
        if not body.get("stream"):
            self._reply(200, self._choice("".join(tokens), "length", "message") | {"usage": usage})
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for token in tokens:
            self._event(json.dumps(self._choice(token, None, "delta")))
        self._event(json.dumps(self._choice("", "length", "delta") | {"usage": usage}))
        self._event("[DONE]")
        self.wfile.write(b"0\r\n\r\n")

    def _choice(self, text, reason, chat_key):
        content = {chat_key: {"content": text}} if "chat" in self.path else {"text": text}
        return {"model": MODEL, "choices": [{"index": 0, "finish_reason": reason, **content}]}

    def _event(self, data):
        event = f"data: {data}\n\n".encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(event), event))

    def _reply(self, status, document):
        body = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@torch.inference_mode()
def main(device, port):
    torch.set_num_threads(1)
    with torch.device(device):
        model = Model(width=4096, depth=16) if device == "cuda" else Model(width=64, depth=2)
    if device == "cuda":
        print(f"The model is on GPU-{torch.cuda.get_device_properties(0).uuid}", flush=True)
    # The first step loads the kernels.
    model.prefill(first := Request({"prompt": "Once upon a time", "max_tokens": 1}))
    model.decode([first])
    ThreadingHTTPServer.request_queue_size = 128
    server = ThreadingHTTPServer(("127.0.0.1", int(port)), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        run_batches(model)
    finally:
        server.shutdown()
        server.server_close()


if __name__ == "__main__":
    main(*sys.argv[1:])
