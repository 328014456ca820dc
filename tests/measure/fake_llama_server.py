"""Stands in for llama-server on a GPU, and for the tracer in it. `fault` in behaviour.json says how it fails."""

import json
import os
import signal
import sys
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import TCPServer

folder = Path(sys.argv[0]).parent
fault = json.loads((folder / "behaviour.json").read_text()).get("fault")
trace = os.environ.get("GGML_KERNELS_TRACE")
legacy = os.environ.get("GGML_CUDA_MATVEC_LEGACY") == "1"
with (folder / "servers.log").open("a") as log:
    print(os.getpid(), file=log)
if trace:
    fault = fault if fault == "fall back" else None


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if fault == "crash":
            sys.exit("CUDA error: an illegal memory access was encountered")
        if fault == "interrupt":
            os.kill(os.getppid(), signal.SIGINT)
        if fault in ("hang", "interrupt"):
            time.sleep(600)
        answers = [{"tokens_predicted": request["n_predict"] - (fault == "stop early")} for _ in request["prompt"]]
        self.send_response(500 if fault == "refuse" else 200)
        self.end_headers()
        if request.get("stream"):
            events = [{"content": "data: "}] * request["n_predict"] + answers[:1]
            self.wfile.write("".join(f"data: {json.dumps(event)}\n\n" for event in events).encode())
        else:
            self.wfile.write(json.dumps(answers).encode())


def finish(*_):
    if trace:
        kernel = "mul_mat_vec_q" if legacy or fault else "matvec_rows"
        Path(trace).write_text(f"0\t9\t1\t1\t1\t32\t0\tvoid {kernel}<1>(float*)\nend\t0\n")
    os._exit(0)


if fault == "no model":
    sys.exit("failed to load model")
signal.signal(signal.SIGTERM, finish)
server = TCPServer((sys.argv[sys.argv.index("--host") + 1], int(sys.argv[sys.argv.index("--port") + 1])), Handler)
print("listening on http://{}:{}".format(*server.server_address), flush=True)
server.serve_forever()
