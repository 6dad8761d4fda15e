"""usage: run_with_mocks.py DIRECTORY COMMAND...

Starts a mock model for each port in DIRECTORY/scripts.json, then runs COMMAND. The caller must run
this process in a new network namespace, so that a real agent CLI can reach only the mocks.

The script named "internet" is served for every host name instead: COMMAND gets variables for a
corporate proxy on localhost and its CA. Each server logs its requests in DIRECTORY/NAME.jsonl.
"""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from git_speculate.gateway.certificate_authority import CertificateAuthority
from mock_model import MockModel
from mock_network import CorporateProxy, SiteHandler, TlsSiteServer, serve_in_background

assert [name for _, name in socket.if_nameindex()] == ["lo"]
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
directory = Path(sys.argv[1])
env = dict(os.environ)
for name, steps in json.loads((directory / "scripts.json").read_text()).items():
    log_path = directory / f"{name}.jsonl"
    if name != "internet":
        serve_in_background(MockModel(steps, int(name), log_path, handler=SiteHandler))
        continue
    authority = CertificateAuthority()
    (directory / "corporate-ca.pem").write_text(authority.certificate_pem)
    site = serve_in_background(TlsSiteServer(authority, steps, log_path=log_path))
    plain_site = serve_in_background(MockModel(steps, log_path=log_path, handler=SiteHandler))
    proxy = serve_in_background(CorporateProxy(site.server_address, plain_site.server_address))
    env |= dict.fromkeys(["HTTPS_PROXY", "HTTP_PROXY"], proxy.url)
    env |= dict.fromkeys(
        ["NODE_EXTRA_CA_CERTS", "SSL_CERT_FILE"], str(directory / "corporate-ca.pem")
    )
sys.exit(subprocess.run(sys.argv[2:], env=env).returncode)
