"""The benchmarks' shared directory, workload repositories and timing functions."""

import argparse
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parents[1]
TOOLS = ROOT / ".tools"
BENCH_DIRECTORY = Path(os.environ.get("BENCH_DIR", "/var/tmp/git-speculate-bench"))
CACHE_DIRECTORY = BENCH_DIRECTORY / "cache"
DATA_DIRECTORY = BENCH_DIRECTORY / "data"
IMAGE = "localhost/git-speculate-bench"
SPECULATE = str(Path(sys.executable).with_name("git-speculate"))
LINUX = Path("/usr/src/linux-source-6.1.tar.xz")
NPM = Path(shutil.which("npm") or "npm").resolve()  # the image has no symlink to it
NPM_CI = f"node {NPM} ci --offline --ignore-scripts --no-audit --no-fund --logs-max 0"
NPM_CI += f" --cache {BENCH_DIRECTORY}/npm-cache"
_PACKAGES = {
    "@mui/icons-material": "5.15.20",
    "@mui/material": "5.15.20",
    "react": "18.3.1",
    "react-dom": "18.3.1",
}

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has cached bytecode
os.environ["XDG_CACHE_HOME"] = str(CACHE_DIRECTORY)
os.environ["XDG_CONFIG_HOME"] = str(BENCH_DIRECTORY / "config")
os.environ["XDG_DATA_HOME"] = str(DATA_DIRECTORY)
for role in ("AUTHOR", "COMMITTER"):
    os.environ |= {f"GIT_{role}_NAME": "Bench", f"GIT_{role}_EMAIL": "bench@example.com"}


def run_command(*command, cwd=None, **options):
    process = subprocess.run(command, cwd=cwd, capture_output=True, text=True, **options)
    if process.returncode:
        sys.exit(f"{command} failed:\n{process.stdout}{process.stderr}")
    return process.stdout.strip()


def time_command(*command, **options):
    start_time = time.perf_counter()
    run_command(*command, **options)
    return time.perf_counter() - start_time


def measure_median_time(round_count, *command, **options):
    return median(time_command(*command, **options) for _ in range(round_count))


def measure_resource_usage(*command, cwd):
    """Run `command`. Return its peak memory in bytes and its CPU seconds, excluding children."""
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    peak_bytes = 0
    seconds = 0
    with subprocess.Popen(command, cwd=cwd, **streams) as process:
        while process.poll() is None:
            directory = Path(f"/proc/{process.pid}")
            for kibibytes in re.findall(r"VmHWM:\s*(\d+)", (directory / "status").read_text()):
                peak_bytes = int(kibibytes) * 1024
            user, system = (directory / "stat").read_text().rpartition(")")[2].split()[11:13]
            seconds = (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
            time.sleep(0.05)
    if process.returncode:
        sys.exit(f"{command[:2]} exited with status {process.returncode}")
    return peak_bytes, seconds


def run_benchmarks(description, **benchmarks):
    """Run the `benchmarks` that the command line names. Each yields (label, result) rows."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "benchmark", nargs="*", default=list(benchmarks), help=", ".join(benchmarks)
    )
    names = parser.parse_args().benchmark
    import_image()
    configure_podman_ulimits()
    print_table(["Measure", "Result"], (row for name in names for row in benchmarks[name]()))


def ensure_repository(name):
    """Return the path of the workload `name`, and create it on first use."""
    path = BENCH_DIRECTORY / name
    if not path.exists():
        temporary_path = BENCH_DIRECTORY / f"{name}.tmp"
        shutil.rmtree(temporary_path, ignore_errors=True)
        temporary_path.mkdir(parents=True)
        _WORKLOAD_BUILDERS[name](temporary_path)
        run_command("git", "init", "-b", "main", cwd=temporary_path)
        run_command("git", "add", "--force", ".", cwd=temporary_path)
        run_command("git", "-c", "gc.auto=0", "commit", "-m", name, cwd=temporary_path)
        run_command("git", "repack", "-ad", "--window=0", cwd=temporary_path)
        temporary_path.rename(path)
    return path


def clone_workload(workload):
    """Return a fresh clone of `workload`, which is a workload's name or a repository's path."""
    path = BENCH_DIRECTORY / "clone"
    run_command("rm", "-rf", path, DATA_DIRECTORY / "git-speculate")
    source = ensure_repository(workload) if workload in _WORKLOAD_BUILDERS else workload
    run_command("git", "clone", source, path)
    time.sleep(1)
    run_command("git", "status", cwd=path)  # refreshes the index, as any use of a checkout does
    return path


def import_image():
    """Import the image that both tools use: BusyBox, git, Node.js and a populated npm cache."""
    if subprocess.run(["podman", "image", "exists", IMAGE]).returncode:
        ensure_repository("npm")
        contents = (shutil.which("node"), NPM.parents[1], BENCH_DIRECTORY / "npm-cache")
        run_command(ROOT / "scripts/import-image", IMAGE, *contents)


def configure_podman_ulimits():
    """Lower Podman's default ulimits. Sandcastle fails if they exceed the caller's."""
    limits = [f"{name}=4096:4096" for name in ("nofile", "nproc")]
    (BENCH_DIRECTORY / "containers.conf").write_text(
        f"[containers]\ndefault_ulimits = {json.dumps(limits)}\n"
    )
    os.environ["CONTAINERS_CONF"] = str(BENCH_DIRECTORY / "containers.conf")


def print_table(header, rows):
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(row) + " |", flush=True)


def _build_empty(path):
    (path / "README").touch()


def _build_small(path):
    run_command(
        "tar", "-xf", next(TOOLS.glob("sdists/click-*.tar.gz")), "--strip-components=1", cwd=path
    )


def _build_medium(path):
    for directory in ("Documentation", "fs"):
        shutil.copytree(ensure_repository("linux") / directory, path / directory, symlinks=True)


def _build_linux(path):
    if not LINUX.exists():
        sys.exit(f"{LINUX} is missing; install Debian's linux-source-6.1")
    run_command("tar", "-xf", LINUX, "--strip-components=1", cwd=path)


def _build_npm(path):
    _build_medium(path)
    (path / "package.json").write_text(json.dumps({"private": True, "dependencies": _PACKAGES}))
    (path / ".gitignore").write_text("node_modules/\n")
    # An offline install needs the resolved URLs in the lockfile.
    options = ("--ignore-scripts", "--omit-lockfile-registry-resolved=false")
    run_command("npm", "install", *options, "--cache", BENCH_DIRECTORY / "npm-cache", cwd=path)
    run_command("chmod", "-R", "a+rwX", BENCH_DIRECTORY / "npm-cache")
    shutil.rmtree(path / "node_modules")


_WORKLOAD_BUILDERS = {
    "empty": _build_empty,
    "small": _build_small,
    "medium": _build_medium,
    "linux": _build_linux,
    "npm": _build_npm,
}
