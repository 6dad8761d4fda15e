"""Container images, which are pulled or built from a Containerfile when missing."""

import hashlib
import io
import json
import re
import sys
import tarfile
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

lazy from podman import PodmanClient
lazy from podman.errors import BuildError, ImageNotFound

from git_speculate.sandboxes.podman.client import PodmanService
from git_speculate.sandboxes.podman.container_spec import get_container_rlimits
from git_speculate.util.errors import SpeculateError
from git_speculate.util.network_environment import (
    CERTIFICATE_VARIABLES,
    get_proxy_variables,
    is_loopback_proxy,
    read_custom_ca_bundle,
)

# Podman sends nothing while it downloads a layer or runs a quiet build step.
_IDLE_TIMEOUT_SECONDS = 2 * 3600
_CA_BUNDLE_FILENAME = "speculate-authorities.pem"
_FROM_LINE_PATTERN = re.compile(
    rb"(?im)^[ \t]*FROM[ \t]+(--\S+[ \t]+)*\S+([ \t]+AS[ \t]+\S+)?[ \t\r]*$"
)

type _Reports = deque[dict[str, str]]


def pull_image(
    service: PodmanService,
    name: str,
    progress: Callable[[str], None],
    check_cancelled: Callable[[], None] = lambda: None,
) -> str:
    """Return the ID of the image `name`, which is pulled if it is missing."""
    if image_id := _find_image_id(service, name, check_cancelled):
        return image_id

    def send_pull(reports: _Reports, client: PodmanClient) -> None:
        # podman-py rejoins these parts. Given only `name`, it appends `:latest` to `oci:/path`.
        prefix, _, suffix = name.partition(":")
        # podman-py's default for `tls_verify` would override `insecure` in registries.conf.
        options = {"stream": True, "decode": True, "compatMode": None, "tls_verify": None}
        for report in client.images.pull(prefix, suffix, **options):
            if report.get("error"):
                raise SpeculateError("sandbox", report["error"].strip())
            reports.append(report)

    progress(f"pulling {name}")
    try:
        _request_with_progress(service, f"pull {name}", send_pull, progress, check_cancelled)
    except SpeculateError as error:
        hint = f"check the name, or run `podman pull {name}`"
        raise SpeculateError("sandbox", f"cannot pull {name}; {hint}\n{error}") from None
    return _find_image_id(service, name, check_cancelled) or name


def build_image(
    service: PodmanService, containerfile: Path, progress: Callable[[str], None]
) -> str:
    """Return the ID of the image of `containerfile`, which is built if it is missing."""
    try:
        content = containerfile.read_bytes()
    except OSError as error:
        hint = "`git speculate init --containerfile` writes one"
        message = f"cannot read {containerfile}: {error.strerror}; {hint}"
        raise SpeculateError("config", message) from None
    # The file is the whole build context, so its digest identifies the image.
    name = f"localhost/git-speculate:{hashlib.sha256(content).hexdigest()[:16]}"
    if image_id := _find_image_id(service, name):
        return image_id
    archive = _build_context_archive(content)
    proxy_variables = get_proxy_variables()
    last_lines: deque[str] = deque(maxlen=20)

    def send_build(reports: _Reports, client: PodmanClient) -> str:
        def tee_lines(lines: Iterator[bytes]) -> Iterator[bytes]:
            for line in lines:
                reports.append(json.loads(line))
                yield line

        def tee_response(response: Any, **_: object) -> None:
            response.iter_lines = partial(tee_lines, response.iter_lines())

        # Without this hook there is no progress, since `build` returns its log only at the end.
        client.api.hooks["response"].append(tee_response)
        client.api.params = _get_extra_build_parameters(proxy_variables)
        try:
            image, _ = client.images.build(
                tag=name,
                fileobj=io.BytesIO(archive),
                custom_context=True,
                dockerfile="Containerfile",
                forcerm=True,
                http_proxy=bool(proxy_variables),
                # These reach a service with another environment, and stay out of the image.
                buildargs=proxy_variables,
            )
        except BuildError as error:
            raise SpeculateError("sandbox", str(error).strip()) from None
        return str(image.id)

    def record_line(line: str) -> None:
        progress(line)
        last_lines.append(line)

    progress(f"building {containerfile.name}")
    try:
        return _request_with_progress(service, f"build {name}", send_build, record_line)
    except SpeculateError as error:
        message = "\n".join([f"cannot build {containerfile}: {error}", *last_lines])
        raise SpeculateError("sandbox", message) from None


def _request_with_progress[T](
    service: PodmanService,
    operation: str,
    action: Callable[[_Reports, PodmanClient], T],
    progress: Callable[[str], None],
    check_cancelled: Callable[[], None] = lambda: None,
) -> T:
    """Run `action`, and pass the lines of its reports to `progress` on the calling thread."""
    reports: _Reports = deque()
    send = partial(action, reports)

    def poll_reports() -> None:
        check_cancelled()
        while reports:
            for line in reports.popleft().get("stream", "").splitlines():
                progress(line)

    try:
        return service.request(operation, send, poll_reports, _IDLE_TIMEOUT_SECONDS)
    finally:
        poll_reports()


def _find_image_id(
    service: PodmanService, name: str, check_cancelled: Callable[[], None] = lambda: None
) -> str | None:
    def inspect_image(client: PodmanClient) -> str | None:
        try:
            return str(client.images.get(name).id)
        except ImageNotFound:
            return None

    return service.request(f"inspect image {name}", inspect_image, check_cancelled)


def _get_extra_build_parameters(proxy_variables: dict[str, str]) -> dict[str, str]:
    """Return the query parameters for which `images.build` has no arguments."""
    ulimits = [f"{kind}={limit}:{limit}" for kind, limit in get_container_rlimits().items()]
    parameters = {"ulimits": json.dumps(ulimits)}
    proxies = [url for name, url in proxy_variables.items() if name.upper() != "NO_PROXY"]
    if sys.platform == "linux" and any(map(is_loopback_proxy, proxies)):
        parameters["nsoptions"] = json.dumps([{"Name": "network", "Host": True}])
    return parameters


def _build_context_archive(containerfile: bytes) -> bytes:
    """Return a tar archive of `containerfile`, with the user's CA bundle added to each stage."""
    files = {"Containerfile": containerfile}
    if bundle := read_custom_ca_bundle():
        path = f"/etc/{_CA_BUNDLE_FILENAME}"
        # An ARG applies to the steps of its stage. An ENV would also apply to every sandbox.
        arguments = "".join(f"\nARG {name}={path}" for name in CERTIFICATE_VARIABLES)
        steps = f"\nCOPY {_CA_BUNDLE_FILENAME} {path}{arguments}".encode()
        files["Containerfile"] = _FROM_LINE_PATTERN.sub(lambda line: line[0] + steps, containerfile)
        files[_CA_BUNDLE_FILENAME] = bundle
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()
