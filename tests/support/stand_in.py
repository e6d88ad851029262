"""A simulated OpenAI-compatible server, as a program. The word in a file sets what it does.

It has no model. Its arguments are a port, that file, and optionally the name of a log style.
"""

import json
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PORT, MODE, STYLE = int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]
TOKEN = {"id": "cmpl-1", "object": "text_completion", "choices": [{"index": 0, "text": "word "}]}
TRANSFER_FAILED = (
    "Decode transfer failed for request rank=0 decode_req.req.rid='{0}' "
    "decode_req.req.bootstrap_room={0} with exception KVTransferError"
)


def log_as_sglang(message):
    print(f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] {message}", file=sys.stderr, flush=True)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_request(self, code="-", size="-"):
        if STYLE == ["sglang"]:
            log_as_sglang(f'INFO:     127.0.0.1:1 - "{self.requestline}" {code} OK')
        elif STYLE != ["silent"]:
            super().log_request(code, size)

    def handle(self):
        try:
            super().handle()
        except ConnectionError:
            return

    def reply(self, status, document):
        body = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        owner = "sglang" if STYLE == ["sglang"] else "acme"
        is_known = self.path in ("/v1/models", "/health")
        self.reply(200 if is_known else 404, {"data": [{"id": "acme/chat", "owned_by": owner}]})

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if MODE.read_text() == "fail":
            self.reply(500, {"error": {"message": "no"}})
        elif asked.get("stream"):
            self.stream(asked["max_tokens"])
        else:
            self.generate(asked["max_tokens"])
            self.reply(200, TOKEN)

    def generate(self, tokens):
        while MODE.read_text() == "hang":
            time.sleep(0.1)
        time.sleep(0.02 * tokens)

    def stream(self, tokens):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        if MODE.read_text() == "fail transfers":
            log_as_sglang(TRANSFER_FAILED.format(time.monotonic_ns()))
            self.send_event({"error": {"message": "KV transfer failed", "code": 500}})
            tokens = 0
        for _ in range(tokens):
            self.generate(1)
            self.send_event(TOKEN)
        self.wfile.write(b"0\r\n\r\n")

    def send_event(self, event):
        data = f"data: {json.dumps(event)}\n\n".encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))


ThreadingHTTPServer.request_queue_size = 256
ThreadingHTTPServer(("127.0.0.1", PORT), Handler).serve_forever()
