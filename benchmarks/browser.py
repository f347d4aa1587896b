"""Runs JavaScript in headless Chromium, on the files of a folder."""

import contextlib
import functools
import http.server
import json
import queue
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

CHROMIUM = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)
_PAGE = """<!doctype html><body><script type="module">
const answer = (x) => fetch("answer", { method: "POST", body: JSON.stringify(x) });
(async () => { %s })()
  .then((result) => answer({ result }), (error) => answer({ error: `${error}` }));
</script>"""


@contextlib.contextmanager
def _served(folder: Path, answers: queue.Queue[Any]) -> Iterator[int]:
    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_POST(self) -> None:
            answers.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_: Any) -> None:
            pass

    handler = functools.partial(Handler, directory=str(folder))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def in_chromium(folder: Path, code: str, seconds: int = 120) -> Any:
    """Returns the result of an async function with this body."""
    (folder / "run.html").write_text(_PAGE % code, "utf-8")
    answers = queue.Queue[Any]()
    with (
        _served(folder, answers) as port,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile,
    ):
        flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
        flags += [
            f"--user-data-dir={profile}",
            "--remote-debugging-port=0",
        ]  # The last keeps it open.
        command = [CHROMIUM or "chromium", *flags, f"http://127.0.0.1:{port}/run.html"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as browser:
            try:
                answer = answers.get(timeout=seconds)
            finally:
                browser.terminate()
    if "error" in answer:
        raise RuntimeError(answer["error"])
    return answer["result"]
