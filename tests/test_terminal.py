"""Terminal output and interaction. The interactive tests run in tmux."""

import os
import re
import shlex

import pytest

from support import (
    COMMIT,
    RIGHT,
    SLEEP,
    WRONG,
    in_plain,
    mark_full,
    print_usage,
    run_command,
    wait_until,
)

PRINT_ESCAPE_SEQUENCES = (
    r"printf '\033]0;title\007\033[31m[bold red]shout[/] \033c\302\233 \342\200\256\n'"
)


class Terminal:
    """A private tmux server with one window of 80 columns and 40 rows."""

    def __init__(self, socket_path, working_directory):
        self.socket_path = socket_path
        self.working_directory = working_directory

    def run_tmux(self, *arguments):
        tmux = ("tmux", "-S", self.socket_path, "-f", os.devnull)
        return run_command(*tmux, *arguments, cwd=self.working_directory).stdout

    def start_command(self, command):
        """Start the shell command `command`. The window stays open after it exits."""
        self.run_tmux("new-session", "-d", "-x80", "-y40", f"{command}; {SLEEP}")

    def read_screen(self, *options):
        return self.run_tmux("capture-pane", "-p", *options)

    def send_keys(self, *keys):
        self.run_tmux("send-keys", *keys)


@pytest.fixture
def terminal(project, tmp_path_factory):
    terminal = Terminal(tmp_path_factory.mktemp("t") / "s", project.path)
    yield terminal
    terminal.run_tmux("kill-server")


def test_show_prints_a_candidate_table(project):
    project.run_race(
        "--id=r",
        "--score=wc -l <x",
        "--validate=grep -qx right answer || { echo expected right; exit 1; }",
        short=f"{print_usage(input=1200)}; {RIGHT}; seq 1 >x",
        long=f"{print_usage(input=30, output=4)}; {RIGHT}; seq 3 >x",
        wrong=WRONG,
    )
    assert re.sub(r"\d\.\ds", "0.0s", project.run_cli("show").stdout) == (
        f"race r from {project.git('rev-parse', 'HEAD')[:10]}: winner\n"
        "\n"
        "CANDIDATE  VERDICT    EVIDENCE  FILES  LINES  TIME  TOKENS  SCORE\n"
        "short      runner-up  proven        2  +2 -1  0.0s   1,200      1\n"
        "long       winner     proven        2  +4 -1  0.0s      34      3\n"
        "wrong      rejected                 1  +1 -1  0.0s       -\n"
        "\n"
        "3 attempts; tokens: at least 1,230 input, 4 output\n"
        "\n"
        "wrong: validation exited with status 1\n"
        "  | expected right\n"
        "\n"
        "winner: long, as it has the highest score\n"
        "proven: the validation fails on the baseline, and passes with its change\n"
        "clean: it merges into main\n"
        "next: git merge outpost/speculation/r/long\n"
    )


@pytest.mark.parametrize("color_variable", ["", *mark_full("NO_COLOR=1")])
def test_live_table_shows_progress_and_respects_no_color(project, gate, terminal, color_variable):
    command = (
        f"{print_usage(output=40)}; {PRINT_ESCAPE_SEQUENCES}; {gate.await_signal('go')}; {RIGHT}"
    )
    arguments = project.build_start_arguments(
        "--tokens=output=1000", "-j1", writer=command, next=RIGHT
    )
    terminal.start_command(f"{color_variable} git speculate {shlex.join(arguments)}")
    wait_until(
        lambda: re.search(
            r"writer +running +\S+s +40 +\[bold red\]shout\[/\] ", terminal.read_screen()
        )
    )
    assert "output 40/1,000" in terminal.read_screen()
    assert re.search("next +waiting", terminal.read_screen())
    assert bool(re.search(r"\[3[0-8]m", terminal.read_screen("-e"))) == (not color_variable)
    gate.open("go")
    wait_until(lambda: "next: git merge" in terminal.read_screen())
    assert "PHASE" not in terminal.read_screen()
    assert bool(re.search(r"\[3[0-8]m", terminal.read_screen("-e"))) == (not color_variable)


def test_verbose_replaces_the_live_table_with_plain_lines(project, terminal):
    arguments = project.build_start_arguments("--verbose", a=RIGHT)
    terminal.start_command(f"git speculate {shlex.join(arguments)}")
    wait_until(lambda: "next: git merge" in terminal.read_screen())
    assert "\na: running\n" in terminal.read_screen("-S", "-")


def test_help_lists_commands_in_workflow_order(project):
    commands = re.findall(r"^  (\w+)  ", project.run_cli("-h").stdout, re.MULTILINE)
    assert commands[:4] == ["start", "continue", "batch", "list"]


def test_ctrl_c_aborts_the_race(project, gate, terminal):
    arguments = project.build_start_arguments(a=f"{gate.emit_signal('ready')}; {SLEEP}")
    terminal.start_command(f"trap : INT; git speculate {shlex.join(arguments)}")
    gate.wait("ready")
    terminal.send_keys("C-c")
    wait_until(lambda: "next: git speculate resume" in terminal.read_screen())
    assert project.run_json("show").status == "aborted"


@pytest.mark.full
@in_plain
def test_run_opens_a_shell_on_the_candidate_commit(project, terminal):
    project.run_race(a=RIGHT)
    terminal.start_command("git speculate run a; echo ended with $?")
    wait_until(lambda: re.search(r"[#$] *$", terminal.read_screen().rstrip()))
    terminal.send_keys('echo "it is $(cat answer)"; exit 7', "Enter")
    wait_until(lambda: "ended with 7" in terminal.read_screen())
    assert "it is right" in terminal.read_screen()


def test_init_prompts_to_install_the_hook(project, terminal):
    terminal.start_command("git speculate init")
    wait_until(lambda: "Install the hook" in terminal.read_screen())
    terminal.send_keys("Enter")
    wait_until(lambda: "next:" in terminal.read_screen())
    assert project.run_json("hook", "status").installed


def test_control_characters_in_untrusted_text_are_stripped(project):
    name = "$(printf 'tests/test_a\\033[2J')"
    candidate = f'{PRINT_ESCAPE_SEQUENCES}; echo x >"{name}"; git rm -q tests/test_a; '
    candidate += f'git add -A; git commit -qm "$({PRINT_ESCAPE_SEQUENCES})"'
    start_arguments = project.build_start_arguments(
        "\x1b[2Jbrief",
        f"--validate={PRINT_ESCAPE_SEQUENCES}; false",
        "--protect=nothing",
        a=candidate,
    )
    process = project.run_cli(*start_arguments, status=1)
    outputs = [
        process.stdout + process.stderr,
        *(project.run_cli(*command).stdout for command in (["list"], ["logs", "a"])),
    ]
    outputs.append(
        project.git("notes", "--ref=outpost", "show", project.run_json("show")["a"].commit)
    )
    assert "shout" in outputs[0]
    assert not re.search("[\x00-\x08\x0b-\x1f\x9b\u202e]", "".join(outputs))


def test_logs_and_watch_follow_a_detached_race(project, gate):
    candidate = (
        f"echo one; {gate.emit_signal('ready')}; {gate.await_signal('go')}; echo two; {RIGHT}"
    )
    race_id = project.run_json(*project.build_start_arguments("--detach", a=candidate)).id
    gate.wait("ready")
    logs = project.spawn("logs", "-f", "a")
    watch = project.spawn("show", "--watch", race_id)
    assert [logs.stdout.readline(), logs.stdout.readline()] == ["== command\n", "one\n"]
    assert watch.stderr.readline() == f"race {race_id}: a\n"
    gate.open("go")
    assert logs.communicate()[0] == "two\n== validate: grep -qx right answer\n"
    assert "next: git merge" in watch.communicate()[0]
    assert "--validate" in project.expect_error("start", "--detach", "-c", "a=true")


@pytest.mark.full
def test_diff_forwards_arguments_to_git(project):
    project.run_race("--select=best", a=f"{RIGHT}; echo x >>docs/guide", b=f"{WRONG}; {COMMIT}")
    assert project.run_cli("diff", "a", "--name-only").stdout == "answer\ndocs/guide\n"
    assert project.run_cli("diff", "b", "a", "-U0", "--", "answer").stdout.endswith(
        "-wrong\n+right\n"
    )
    assert "it has a, b" in project.expect_error("diff", "c")


@pytest.mark.full
def test_diff_uses_the_git_pager(project, terminal):
    project.run_race(a=RIGHT)
    project.git("config", "core.pager", "sed s/^/paged:/")
    terminal.start_command("git speculate diff a")
    wait_until(lambda: "paged:+right" in terminal.read_screen())


@pytest.mark.full
def test_race_id_is_resolved_by_unique_prefix(project):
    assert "no races here yet" in project.expect_error("show")
    for name in ("alpha", "alps"):
        project.run_race(f"--id={name}", a=RIGHT)
    assert [project.run_json("show", *name).id for name in ([], ["alph"])] == ["alps", "alpha"]
    assert "could be alpha, alps" in project.expect_error("show", "al")
    assert "Did you mean 'show'?" in project.expect_error("shwo")


@pytest.mark.parametrize(
    "shell",
    [
        "bash --norc|. /usr/share/bash-completion/completions/git; "
        'eval "$(git speculate completion bash)"',
        *mark_full(
            'zsh -f|autoload -Uz compinit; compinit -u; eval "$(git speculate completion zsh)"',
            "fish|git speculate completion fish | source",
        ),
    ],
    ids=["bash", "zsh", "fish"],
)
def test_shell_completion_works_for_the_git_subcommand(project, terminal, shell):
    project.run_race("--id=nightly", careful=RIGHT)
    command, _, load_command = shell.partition("|")
    terminal.start_command(command)
    terminal.send_keys(f"{load_command}; echo $HOME/loaded", "Enter")
    wait_until(lambda: "home/loaded" in terminal.read_screen().replace("\n", ""))
    for prefix, completed in {
        "reco": "recover",
        "show ni": "show nightly",
        "logs ca": "logs careful",
        "start --valid": "start --validate",
    }.items():
        terminal.send_keys("C-u", f"git speculate {prefix}", "Tab")
        expected = f"git speculate {completed}"
        wait_until(lambda expected=expected: expected in terminal.read_screen().replace("\n", ""))
