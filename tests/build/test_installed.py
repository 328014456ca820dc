"""A whole install, used as its clients use it."""

import hashlib
import json
import os
import re
import shutil
import ssl
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness import paths, process
from harness.build import builds, identity, install
from harness.execute import server
from harness.models import synth
from harness.source import series, tree

pytestmark = pytest.mark.skipif(
    os.environ.get("GGML_KERNELS_SLOW_TESTS") != "1", reason="set GGML_KERNELS_SLOW_TESTS=1"
)

ENV = {"PATH": os.defpath, "XDG_CONFIG_HOME": os.devnull}
PROGRAM = """\
#include <llama.h>
#include <stdio.h>
int main(int argc, char ** argv) {
    ggml_backend_load_all_from_path(argv[1]);
    printf("%d", llama_model_n_layer(llama_model_load_from_file(argv[2], llama_model_default_params())));
}
"""


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Moved after it was installed."""
    first = tmp_path_factory.mktemp("install") / "first"
    printed = process.output([sys.executable, "-m", "harness", "install", "--cpu", "--prefix", first], "install")
    assert printed.splitlines() == sorted(map(str, (first / "bin").iterdir()))
    return first.rename(first.with_name("un préfixe"))


@contextmanager
def serving(prefix, *flags, **variables):
    command = [prefix / "bin/llama-server", "-t", "1", "-c", "4096", *flags]
    with server.running(command, ENV | variables, 600) as running:
        yield running.client


def test_every_tool_starts_and_llama_cli_answers(prefix):
    tools = {path.name for path in (prefix / "bin").iterdir()}
    assert {"llama", "llama-quantize", "llama-imatrix", "llama-gguf-split", "llama-mtmd-cli", "ggml-rpc-server"} < tools
    for tool in tools:
        assert process.run([prefix / "bin" / tool, "--help"], env=ENV).returncode in (0, 1), tool
    assert f"({identity.revision(series.load())}); patches off" in process.output([prefix / "bin/llama", "version"], "")
    assert len(list((prefix / install.FOLDER).glob("libggml-cpu-*.so"))) == 1
    command = [prefix / "bin/llama-cli", "-m", synth.ensure("tiny"), "-t", "1", "-p", "Hello", "-n", "8", "-st"]
    assert "Generation:" in process.output(command, "chat", env=ENV)


def test_a_program_links_it_through_the_cmake_package(prefix, tmp_path):
    (tmp_path / "main.c").write_text(PROGRAM)
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.14)\nproject(mine C CXX)\nfind_package(llama REQUIRED)\n"
        "add_executable(mine main.c)\ntarget_link_libraries(mine llama)\n"
    )
    cmake, folder = shutil.which("cmake", path=builds.cmake.search_path()), prefix / install.FOLDER
    subprocess.run([cmake, ".", f"-DCMAKE_PREFIX_PATH={folder / 'cmake'}"], cwd=tmp_path, check=True)
    subprocess.run([cmake, "--build", "."], cwd=tmp_path, check=True)
    assert process.output([tmp_path / "mine", folder, synth.ensure("tiny")], "run it", env=ENV) == "4"
    assert str(paths.home()) not in process.output(["ldd", tmp_path / "mine"], "list its libraries")


def test_the_openai_client_gets_a_stream_and_a_tool_call(prefix):
    openai = pytest.importorskip("openai")
    template = tree.stock_tree() / "models/templates/meta-llama-Llama-3.1-8B-Instruct.jinja"
    with serving(prefix, "-m", synth.ensure("tiny-llama"), "--chat-template-file", template) as http:
        client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="none", http_client=http)
        ask = partial(client.chat.completions.create, model="", messages=[{"role": "user", "content": "Hi"}], seed=1)
        letters = {"max_tokens": 12, "temperature": 0, "extra_body": {"grammar": "root ::= [a-z]{99}"}}
        pieces = [piece for chunk in ask(stream=True, **letters) if (piece := chunk.choices[0].delta.content)]
        assert len(pieces) > 1
        assert "".join(pieces) == ask(**letters).choices[0].message.content

        # The weights are random, so a bias makes them start the call. The server's grammar does the rest.
        city = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
        tools = [{"type": "function", "function": {"name": "weather", "parameters": city}}]
        brace = http.post("/tokenize", json={"content": "{"}).json()["tokens"][-1]
        answer = ask(tools=tools, tool_choice="required", logit_bias={brace: 100}, max_tokens=400, temperature=0)
        (call,) = answer.choices[0].message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})


def test_the_chat_page_answers_in_a_browser(prefix):
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or pytest.skip("needs Chromium")
    flags = ["-m", synth.ensure("tiny-llama"), "--chat-template", "chatml", "--grammar", 'root ::= "It works, 42."']
    with serving(prefix, *flags) as http, playwright.sync_playwright() as driver:
        options = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        options.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
        page = driver.chromium.launch(executable_path=chromium, args=options).new_page()
        page.set_default_timeout(240_000)
        page.goto(str(http.base_url))
        page.get_by_role("textbox").first.fill("Hello")
        page.keyboard.press("Enter")
        assert page.get_by_text("It works, 42.").first.inner_text() == "It works, 42."


def test_hf_downloads_a_model_over_https(prefix, tmp_path):
    model, commit, name = synth.ensure("tiny-llama").read_bytes(), "1" * 40, "tiny-Q4_K_M.gguf"
    listing = [{"type": "file", "path": name, "lfs": {"oid": hashlib.sha256(model).hexdigest()}}]
    hub = {
        "api/models/me/tiny/refs": json.dumps({"branches": [{"name": "main", "targetCommit": commit}]}).encode(),
        f"api/models/me/tiny/tree/{commit}": json.dumps(listing).encode(),
        f"me/tiny/resolve/{commit}/{name}": model,
    }
    for path, content in hub.items():
        paths.write_if_changed(tmp_path / "hub" / path, content)
    request = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=hub"
    subprocess.run([*request.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "hub")) as web:
        web.socket = context.wrap_socket(web.socket, server_side=True)
        threading.Thread(target=web.serve_forever, daemon=True).start()
        variables = {"MODEL_ENDPOINT": f"https://127.0.0.1:{web.server_port}", "SSL_CERT_FILE": str(tmp_path / "cert")}
        with serving(prefix, "-hf", "me/tiny", LLAMA_CACHE=str(tmp_path / "cache"), **variables) as http:
            loaded = http.get("/props").json()["model_path"]
        web.shutdown()
    assert re.fullmatch(f"{tmp_path}/cache/.*/{name}", loaded)
