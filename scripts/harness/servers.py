"""Cache servers on loopback. Each keeps what it stores in a directory of its own, and gives its URL."""

import contextlib
import http.client
import re
import socket
from collections.abc import Iterator
from pathlib import Path

from .programs import Program
from .session import REPOSITORY, TOOLS, HarnessError

EXAMPLES = REPOSITORY / "docs/examples"
NGINX = Path("/usr/sbin/nginx")
ECHO_MODULE = Path("/usr/lib/nginx/modules/ngx_http_echo_module.so")
WEED = TOOLS / "seaweedfs/bin/weed"

NGINX_CONFIG = """
{modules}
daemon off; user root; pid nginx.pid; worker_processes auto; worker_rlimit_nofile 16384;
events {{ worker_connections 8000; }}
http {{
    access_log off; log_not_found off; sendfile on; tcp_nopush on; keepalive_requests 1000000;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    {servers}
}}
"""

STORE = """
server {{
    listen 127.0.0.1:{port}; root store;
    dav_methods PUT; create_full_put_path on; client_max_body_size 0;
    {more}
}}
"""

DELAY = """
location / {{ if ($request_method = GET) {{ rewrite ^ /delayed$uri last; }} }}
location /delayed/ {{ internal; echo_sleep {seconds}; echo_exec /stored$request_uri; }}
location /stored/ {{ internal; alias store/; }}
"""


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def is_free(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


@contextlib.contextmanager
def running_nginx(home: Path, servers: str, modules: str = "") -> Iterator[None]:
    (home / "nginx.conf").write_text(NGINX_CONFIG.format(modules=modules, servers=servers))
    with Program([NGINX, "-e", "stderr", "-c", "nginx.conf", "-p", home]) as program:
        # nginx writes the file once it listens.
        program.wait_until((home / "nginx.pid").exists)
        yield


@contextlib.contextmanager
def nginx(home: Path, delay_ms: int = 0) -> Iterator[str]:
    """Stores what is PUT below `home/store`, and answers each GET after the delay."""
    port = free_port()
    (home / "store").mkdir(exist_ok=True)
    more, modules = (DELAY.format(seconds=delay_ms / 1000), f"load_module {ECHO_MODULE};") if delay_ms else ("", "")
    with running_nginx(home, STORE.format(port=port, more=more), modules):
        yield f"http://127.0.0.1:{port}"


@contextlib.contextmanager
def warmfs_serve(binary: Path, home: Path) -> Iterator[str]:
    with Program([binary, "serve", "--listen", "127.0.0.1:0", "--cache-dir", home]) as program:
        announcement = re.compile(r"http://127\.0\.0\.1:\d+(?=\D)")
        program.wait_until(lambda: bool(announcement.search(program.log())))
        yield announcement.findall(program.log())[0]


@contextlib.contextmanager
def nginx_hash(binary: Path, home: Path) -> Iterator[str]:
    """The recipe nginx-hash.conf, before three of `warmfs serve`."""
    with contextlib.ExitStack() as stack:
        urls = {port: stack.enter_context(warmfs_serve(binary, home / str(port))) for port in (7481, 7482, 7483)}
        urls[7479] = f"http://127.0.0.1:{free_port()}"
        recipe = (EXAMPLES / "nginx-hash.conf").read_text()
        for port, url in urls.items():
            recipe, count = re.subn(rf"127\.0\.0\.1:{port}\b", url.removeprefix("http://"), recipe)
            if not count:
                raise HarnessError(f"nginx-hash.conf no longer names port {port}")
        with running_nginx(home, recipe):
            yield urls[7479]


def accepts_put(port: int, path: str) -> bool:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=20)) as connection:
        try:
            connection.request("PUT", path, b"probe")
            return connection.getresponse().status < 300
        except (OSError, http.client.HTTPException):
            return False


@contextlib.contextmanager
def seaweedfs(home: Path) -> Iterator[str]:
    """The recipe seaweedfs.sh. Each of its parts also takes the port 10000 above its own."""
    master, volume, filer, *_ = (port for port in range(17400, 17600) if is_free(port) and is_free(port + 10000))
    settings = [f"MASTER_PORT={master}", f"VOLUME_PORT={volume}", f"FILER_PORT={filer}"]
    with Program(["env", f"PATH={WEED.parent}:/usr/bin:/bin", *settings, EXAMPLES / "seaweedfs.sh", home]) as program:
        try:
            program.wait_until(lambda: accepts_put(filer, "/warmfs/probe"), interval_s=0.2)
            yield f"http://127.0.0.1:{filer}/warmfs"
        finally:
            # It would take ten seconds to leave its cluster.
            program.process.kill()
            Path(f"/tmp/seaweedfs-filer-{filer}.sock").unlink(missing_ok=True)
