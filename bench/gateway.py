"""The latency that the gateway adds to a streamed event, and to a race of commands."""

import argparse
import http.client
import json
import multiprocessing
import socket
import ssl
import tempfile
import time
from pathlib import Path
from statistics import median, quantiles

import harness
from git_speculate.agents.routes import Credential, Route
from git_speculate.gateway.access_rules import AccessRules
from git_speculate.gateway.certificate_authority import CertificateAuthority
from git_speculate.gateway.proxy import Gateway, SandboxProxy
from git_speculate.gateway.traffic import TrafficRecorder
from harness import SPECULATE, print_table, time_command

EVENT_COUNT = 2000
TEXT = {"type": "text_delta", "text": "a" * 40}
EVENT = {"type": "content_block_delta", "index": 0, "delta": TEXT}
PLACEHOLDER = "speculate-placeholder"
HOST = "model.test"


def serve_events(listener, context):
    """Serve as a mock model, whose events each contain their send time."""
    while True:
        sock, _ = listener.accept()
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with context.wrap_socket(sock, server_side=True) as tls_socket:
            request = b""
            while not request.endswith(b"{}"):
                request += tls_socket.recv(1 << 16)
            tls_socket.sendall(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n")
            for _ in range(EVENT_COUNT):
                time.sleep(0.002)
                event = json.dumps(EVENT | {"sent": time.monotonic()})
                tls_socket.sendall(f"data: {event}\n\n".encode())


def serve_gateway(listener, gateway, model_port, ca_file):
    resolve = socket.getaddrinfo
    socket.getaddrinfo = lambda _, port, *args, **kwargs: resolve(
        "127.0.0.1", port, *args, **kwargs
    )
    credential = Credential(lambda: "a-credential-of-the-usual-length", PLACEHOLDER)
    settings = {"NODE_EXTRA_CA_CERTS": ca_file, "no_proxy": "*"}
    route = Route(f"https://{HOST}:{model_port}", [credential], network_env=settings)
    proxy = SandboxProxy(gateway, AccessRules(routes=[route]), TrafficRecorder())
    while True:
        sock, _ = listener.accept()
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        proxy.accept_connection(sock)


def measure_event_latencies(port, model_port, ca_certificates):
    """Return each event's latency in milliseconds. Any `port` but `model_port` is a proxy's."""
    sock = socket.create_connection(("127.0.0.1", port))
    if port != model_port:
        sock.sendall(f"CONNECT {HOST}:{model_port} HTTP/1.1\r\nHost: {HOST}\r\n\r\n".encode())
        sock.recv(1 << 16)
    client = http.client.HTTPConnection(HOST, model_port)
    client.sock = ssl.create_default_context(cadata=ca_certificates).wrap_socket(
        sock, server_hostname=HOST
    )
    client.request("POST", "/v1/messages", "{}", {"x-api-key": PLACEHOLDER})
    response = client.getresponse()
    latencies = []
    while len(latencies) < EVENT_COUNT:
        line = response.readline()
        receive_time = time.monotonic()
        if line != b"\n":
            latencies.append((receive_time - json.loads(line[5:])["sent"]) * 1000)
    return latencies


def measure_events():
    """Yield the latency rows, with TLS on both sides and a process for each of the three parts."""
    authority = CertificateAuthority()
    gateway = Gateway()
    ca_certificates = authority.certificate_pem + gateway.certificate_authority.certificate_pem
    model, proxy = (socket.create_server(("127.0.0.1", 0)) for _ in range(2))
    model_port = model.getsockname()[1]
    with tempfile.TemporaryDirectory() as directory:
        ca_file = Path(directory, "ca.pem")
        ca_file.write_text(authority.certificate_pem)
        for server, arguments in (
            (serve_events, (model, authority.get_server_context(HOST))),
            (serve_gateway, (proxy, gateway, model_port, str(ca_file))),
        ):
            fork = multiprocessing.get_context("fork")
            fork.Process(target=server, args=arguments, daemon=True).start()
        direct = measure_event_latencies(model_port, model_port, ca_certificates)
        with_gateway = measure_event_latencies(proxy.getsockname()[1], model_port, ca_certificates)
    yield format_row("A streamed event, median", median(direct), median(with_gateway), 2)
    percentiles = [quantiles(latencies, n=20)[-1] for latencies in (direct, with_gateway)]
    yield format_row("A streamed event, 95th percentile", *percentiles, 2)


def measure_race(candidate_count, round_count):
    """Compare `--network=none` with `--network=filtered`, which differs only by the gateway."""
    repo = harness.clone_workload("small")
    start = [SPECULATE, "start", "--validate=test -s answer.txt", "--select=best"]
    start += [f"--candidate=c{n}=echo {n} >answer.txt" for n in range(candidate_count)]
    durations = {"none": [], "filtered": []}
    for _ in range(round_count + 1):
        for network, milliseconds in durations.items():
            milliseconds.append(time_command(*start, f"--network={network}", cwd=repo) * 1000)
    without_gateway, with_gateway = (
        median(milliseconds[1:]) for milliseconds in durations.values()
    )
    return format_row(
        f"A race of {candidate_count} commands, median", without_gateway, with_gateway, 0
    )


def format_row(name, without_gateway, with_gateway, digits):
    milliseconds = (without_gateway, with_gateway, with_gateway - without_gateway)
    return [name, *(f"{value:.{digits}f} ms" for value in milliseconds)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--candidates", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    rows = [*measure_events(), measure_race(arguments.candidates, arguments.rounds)]
    print_table(["", "Without the gateway", "With it", "Added"], rows)


if __name__ == "__main__":
    main()
