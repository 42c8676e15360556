"""Cache servers on loopback. Each keeps what it stores in a directory of its own, and gives its URL."""

import contextlib
import re
import socket
from collections.abc import Iterator
from pathlib import Path

from .programs import Program

NGINX = Path("/usr/sbin/nginx")

NGINX_CONFIG = """
daemon off; user root; pid nginx.pid; worker_processes auto; worker_rlimit_nofile 16384;
events {{ worker_connections 8000; }}
http {{
    access_log off; log_not_found off; sendfile on; tcp_nopush on; keepalive_requests 1000000;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    server {{
        listen 127.0.0.1:{port}; root store;
        dav_methods PUT; create_full_put_path on; client_max_body_size 0;
    }}
}}
"""


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextlib.contextmanager
def nginx(home: Path) -> Iterator[str]:
    """Stores what is PUT below `home/store`."""
    port = free_port()
    (home / "store").mkdir(exist_ok=True)
    (home / "nginx.conf").write_text(NGINX_CONFIG.format(port=port))
    with Program([NGINX, "-e", "stderr", "-c", "nginx.conf", "-p", home]) as program:
        # nginx writes the file once it listens.
        program.wait_until((home / "nginx.pid").exists)
        yield f"http://127.0.0.1:{port}"


@contextlib.contextmanager
def warmfs_serve(binary: Path, home: Path) -> Iterator[str]:
    with Program([binary, "serve", "--listen", "127.0.0.1:0", "--cache-dir", home]) as program:
        announcement = re.compile(r"http://127\.0\.0\.1:\d+(?=\D)")
        program.wait_until(lambda: bool(announcement.search(program.log())))
        yield announcement.findall(program.log())[0]
