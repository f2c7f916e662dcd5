"""Keeps forked processes from asking macOS for its proxy settings, which may crash them."""

import json
import os
import subprocess
import sys
import urllib.request

_QUERY = """
import json, urllib.request as request, _scproxy
print(json.dumps([request.getproxies(), _scproxy._get_proxy_settings().get("exceptions", [])]))
"""


def export_system_proxies() -> None:
    """Call it before forking. urllib, and so botocore and requests, ask macOS only if no variable is set."""
    if sys.platform == "darwin" and not urllib.request.getproxies_environment():
        # A new interpreter asks: the system's libraries would leave this process unsafe to fork.
        answer = subprocess.run([sys.executable, "-I", "-c", _QUERY], capture_output=True, check=False)
        proxies, exceptions = json.loads(answer.stdout or "[{}, []]")
        os.environ.update({f"{scheme}_proxy": proxy for scheme, proxy in proxies.items()})
        hosts = [host.lstrip("*") for host in exceptions if host]
        os.environ["no_proxy"] = ",".join(["localhost", "127.0.0.1", *hosts])
