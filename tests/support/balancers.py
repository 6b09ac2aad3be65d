"""Real nginx and HAProxy, with the examples in deploy/balancers but with Debian's default timeouts."""

import re
import subprocess
from contextlib import contextmanager, suppress

import httpx

from support.guard import ROOT, eventually, free_port

NGINX = """
daemon off; master_process off; pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    {example}
}}
"""


@contextmanager
def balancer(program, sites):
    """Yields its URL."""
    port = free_port()
    folder = sites[0].folder / program
    folder.mkdir()
    (example,) = (ROOT / "deploy/balancers").glob(f"{program}.*")
    text = re.sub(r":?8080", f"127.0.0.1:{port}", example.read_text())
    text = re.sub(r"10\.0\.0\.(\d):8000", lambda found: f"127.0.0.1:{sites[int(found[1]) - 1].port}", text)
    if program == "nginx":
        text = NGINX.format(example=text.replace("proxy_read_timeout 600s;", ""))
        command = ["nginx", "-e", "stderr", "-p", folder, "-c", folder / "configuration"]
    else:
        text = text.replace("600s", "50s")
        command = ["haproxy", "-db", "-f", folder / "configuration"]
    (folder / "configuration").write_text(text)

    def answers():
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/health").is_success

    with subprocess.Popen(command) as process:
        try:
            eventually(answers)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()
