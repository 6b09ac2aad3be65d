"""Write a launch's unit: https://www.freedesktop.org/software/systemd/man/systemd.service.html"""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from guarded_vllm.errors import GuardError
from guarded_vllm.launch import arguments
from guarded_vllm.launch.launch import matters_to_vllm, without_secrets
from guarded_vllm.launch.resolution import SECRET_VARIABLES, Setup, typed_arguments
from guarded_vllm.redaction import printable

STOP_MARGIN = 60
_ALSO_KEPT = re.compile(
    r"PATH|PYTHONPATH|XDG_C(ACHE|ONFIG)_HOME|GUARDED_VLLM_MODEL|DO_NOT_TRACK"
    r"|(?i:(https?|no)_proxy)|SSL_CERT_(FILE|DIR)|\w+_CA_BUNDLE|(AWS|AZURE|RUNAI|OTEL)_\w+|GOOGLE_APPLICATION_CREDENTIALS"
    r"|(MOONCAKE|NVSHMEM|NIXL|TIKTOKEN|CUBLAS|CUDNN|DG|MKL|OPENBLAS|XLA|S3)_\w+|PYTHONHASHSEED|MAX_JOBS|NVCC_THREADS|CC|CXX"
    r"|GUARDED_VLLM_NODE_KEY"
)
# systemd sets the first few itself, and the others belong to a terminal or are written as options.
_OF_THE_SHELL = re.compile(
    r"HOME|USER|LOGNAME|SHELL|LANG(UAGE)?|_|(OLD)?PWD|SHLVL|PS\d|(COLOR)?TERM\w*|LS_COLORS|LESS\w*|MAIL|MOTD_SHOWN"
    r"|HOSTNAME|DISPLAY|EDITOR|VISUAL|PAGER|TMUX\w*|VIRTUAL_ENV\w*|(LC|XDG|SSH|SUDO|DBUS|GUARDED_VLLM)_\w+|HIST\w+"
)
_TEMPLATE = """\
# Save as /etc/systemd/system/guarded-vllm-{name}.service, then run:
#   systemctl daemon-reload && systemctl enable --now guarded-vllm-{name}
[Unit]
Description=vLLM under guard ({name})
# With the default dependencies, the boot would wait for a model's download.
DefaultDependencies=no
Requires=sysinit.target
Wants=network-online.target
After=basic.target network-online.target remote-fs.target
Conflicts=shutdown.target
Before=shutdown.target
# The guard keeps its own back-off across relaunches.
StartLimitIntervalSec=0

[Service]
Type=notify
ExecStart={command}
ExecReload={reload}
# It drains first. Where the guard has already ended it fails, which is no failure of the service.
ExecStop=-{stop}
User={user}
SupplementaryGroups={groups}
WorkingDirectory={folder}
{environment}
# The service owns its own state folder alone, so that others can run as other users.
StateDirectory=guarded-vllm/{instance}
StateDirectoryMode=0700
Environment=STATE_DIRECTORY=%S/guarded-vllm
CacheDirectory={cache}
SyslogIdentifier=vllm
# SIGTERM goes to the guard alone, and a worker that runs out of memory is the guard's to handle.
KillMode=mixed
OOMPolicy=continue
TimeoutStopSec={stop_timeout}
WatchdogSec=60
Restart=on-failure
RestartSec=5
RestartPreventExitStatus=2 69 78
LimitNOFILE=1048576
LimitMEMLOCK=infinity
# Stricter settings hide the GPUs, their kernel messages or who holds their memory.
ProtectSystem=full
ProtectControlGroups=yes

[Install]
WantedBy=multi-user.target
"""


class Account(NamedTuple):
    user: str
    uid: int
    groups: list[str]
    folder: Path


def unit_file(setup: Setup, words: Sequence[str], guard: list[str], account: Account) -> str:
    flags, secrets = _without_keys(typed_arguments(words, setup.launch.vocabulary))
    options = setup.given.model_copy(update={"vllm": shlex.join(setup.installation.command)}).as_words()
    folder = [f"--state-dir={setup.options.state_dir}"] if setup.options.state_dir else []
    if printable(str(account.folder)) != str(account.folder) or str(account.folder).endswith(("\\", " ")):
        raise GuardError(f"systemd cannot name the folder {str(account.folder)!r}. Run this in another.")
    return _TEMPLATE.format(
        name=setup.name.replace("@", "-"),
        command=_command_line(*guard, "up", *options, "--", *arguments.emit(flags)),
        reload=_command_line(*guard, "reload", f"--name={setup.name}", *folder),
        stop=_command_line(*guard, "stop", f"--name={setup.name}", *folder),
        instance=setup.name,
        cache=(cache := f"guarded-vllm-{account.uid}"),
        user=account.user,
        groups=" ".join(map(_quoted, account.groups)),
        folder=str(account.folder).replace("%", "%%"),
        environment="\n".join(
            _environment(setup, cache, [*secrets, *(["GUARDED_VLLM_WEBHOOK"] if setup.given.webhook else [])])
        ),
        stop_timeout=setup.launch.time_to_finish + STOP_MARGIN,
    )


def variables_left_out(setup: Setup) -> list[str]:
    return sorted(
        name for name in setup.launch.inherited if not (_is_carried(name) or _OF_THE_SHELL.fullmatch(name))
    )


def _is_carried(name: str) -> bool:
    return matters_to_vllm(name) or bool(_ALSO_KEPT.fullmatch(name))


def _command_line(program: str, *words: str) -> str:
    return " ".join([_quoted(program), *(_quoted(word.replace("$", "$$")) for word in words)])


def _without_keys(flags: arguments.Arguments) -> tuple[arguments.Arguments, list[str]]:
    """Return the flags without their keys, and the variables that take their place."""
    moved = [
        name for name in SECRET_VARIABLES if isinstance(value := flags.get(name), str) or _is_one_word(value)
    ]
    kept = {name: value for name, value in flags.items() if name not in moved}
    for name, value in without_secrets(kept).items():
        if value != kept[name]:
            raise GuardError(
                f"--{name} holds a secret that no variable can carry. Move it to a --config file."
            )
    return kept, [SECRET_VARIABLES[name] for name in moved]


def _is_one_word(value: object) -> bool:
    return isinstance(value, tuple) and len(value) == 1


def _environment(setup: Setup, cache: str, secrets: list[str]) -> Iterator[str]:
    inherited = sorted(setup.launch.inherited.items())
    variables = {name: value for name, value in inherited if _is_carried(name)}
    secrets += [name for name, value in without_secrets(variables).items() if value != variables[name]]
    if "VLLM_CACHE_ROOT" not in variables:
        yield f"Environment=VLLM_CACHE_ROOT=%C/{cache}"
    yield from (
        f"Environment={_quoted(f'{name}={value}')}"
        for name, value in variables.items()
        if name not in secrets
    )
    if secrets:
        yield f"# Set {', '.join(dict.fromkeys(secrets))} in this file, as NAME=value lines, with mode 600."
    # Where it holds a key it must exist, or the server would start without one.
    yield f"EnvironmentFile={'' if secrets else '-'}/etc/guarded-vllm/{setup.name}.env"


def _quoted(word: str) -> str:
    """Quote a word as systemd.syntax(7) reads it."""
    word = word.replace("%", "%%")
    if re.fullmatch(r"[\w%+,./:=@-]+", word, re.ASCII):
        return word
    escaped = re.sub(r'[\\"]', r"\\\g<0>", word)
    return '"' + "".join(each if each.isprintable() else _in_hex(each) for each in escaped) + '"'


def _in_hex(character: str) -> str:
    return "".join(f"\\x{byte:02x}" for byte in os.fsencode(character))
