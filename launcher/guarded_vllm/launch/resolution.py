"""Put the machine, a profile and the user's arguments together."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from guarded_vllm.datafiles import read_yaml
from guarded_vllm.errors import Exit, GuardError
from guarded_vllm.hardware.devices import Card, Machine
from guarded_vllm.hardware.survey import survey
from guarded_vllm.hardware.vendors import vendor_of, visible
from guarded_vllm.launch import arguments
from guarded_vllm.launch.change import Change
from guarded_vllm.launch.detection import declared_matches, detect
from guarded_vllm.launch.endpoint import is_headless, obstacle_to_a_gateway
from guarded_vllm.launch.evaluation import Unknown
from guarded_vllm.launch.hooks import WITHOUT_THE_HOOK, obstacle_to_a_standby, obstacle_to_the_hook
from guarded_vllm.launch.installation import Installation, find_installation
from guarded_vllm.launch.kubernetes import injected_as_vllm_variables
from guarded_vllm.launch.launch import Launch, Origin
from guarded_vllm.launch.model_files import with_models
from guarded_vllm.launch.options import VARIABLE_PREFIX, Options, state_root
from guarded_vllm.launch.pasted import differences_from_vllm, split_command
from guarded_vllm.launch.profiles import SHIPPED, Profile, load_profile
from guarded_vllm.launch.vocabulary import Vocabulary

COMMAND_LINE = Origin("command line")
INJECTED = Origin("the guard", "Kubernetes set it for a Service, and vLLM would misread it.")
_CHANGE_THE_CONFIG = ("hf-overrides", "rope-scaling", "hf-config-path", "config-format")
SECRET_VARIABLES = {"api-key": "VLLM_API_KEY", "hf-token": "HF_TOKEN"}


@dataclass(frozen=True)
class Setup:
    """All that is known before the first start."""

    options: Options
    profile: Profile
    why_this_profile: str
    installation: Installation
    machine: Machine
    """It has every device that the launch can see."""
    launch: Launch
    """The launch with no remedy."""
    given: Options = field(default_factory=Options)
    """The options without the profile's."""
    remarks: Sequence[str] = ()
    """Remarks on the files that were read."""
    words: Sequence[str] = ()
    reload_lines: Sequence[Sequence[str]] = ()
    """The arguments for vLLM, as they were given to `up`, and then to each `reload`."""

    @property
    def reload_arguments(self) -> tuple[str, ...]:
        """Return what the reloads have laid over the launch, fit to be shown."""
        bare = Launch(self.launch.release, self.launch.platform)
        for words in self.reload_lines:
            bare = bare.with_flags(typed_arguments(words, bare.vocabulary), COMMAND_LINE)
        return _as_typed(bare)

    @property
    def arguments_as_typed(self) -> tuple[str, ...]:
        return _as_typed(self.launch)

    def taken_back_by(self, words: Sequence[str]) -> dict[str, str]:
        """Return each `--flag=` that names a flag of an earlier reload, with that flag's name."""
        vocabulary = self.launch.vocabulary
        earlier = {name for line in self.reload_lines for name in typed_arguments(line, vocabulary)}
        return {word: name for word, name in empty_flags(words, vocabulary).items() if name in earlier}

    def reload_lines_after(self, words: Sequence[str]) -> Sequence[Sequence[str]]:
        """Add a reload's line. In it, `--flag=` takes back what earlier reloads said of that flag."""
        undone = self.taken_back_by(words)
        earlier = (typed_arguments(line, self.launch.vocabulary) for line in self.reload_lines)
        kept = [
            arguments.emit({name: value for name, value in each.items() if name not in undone.values()})
            for each in earlier
        ]
        lines = [*(kept if undone else self.reload_lines), [word for word in words if word not in undone]]
        return tuple(filter(None, lines))

    @property
    def model(self) -> str:
        return self.launch.masked().text("model") or ""

    @property
    def name(self) -> str:
        socket = self.launch.text("uds")
        return self.options.name or (_socket_name(socket) if socket else str(self.launch.port))

    @property
    def secrets(self) -> list[str]:
        return list(filter(None, [*self.launch.secrets(), self.options.webhook]))

    @property
    def state_folder(self) -> Path:
        return state_root(self.options.state_dir) / self.name

    @property
    def cards_in_use(self) -> Machine:
        return _cards_in_use(self.launch, self.machine)

    @property
    def is_as_its_makers_built_it(self) -> bool:
        """Tell whether vLLM's source decides what is refused. A fork, a plugin or a model's code may not."""
        launch = self.launch
        has_own_code = "auto_map" in launch.model.config and launch.flags.get("trust-remote-code") is True
        changes_the_config = "VLLM_MODEL_REDIRECT_PATH" in launch.environment or any(
            flag in launch.flags for flag in _CHANGE_THE_CONFIG
        )
        is_plain = self.installation.is_release and not self.installation.has_platform_plugin
        return is_plain and not (has_own_code or changes_the_config)

    @property
    def notes(self) -> list[str]:
        nameless = (
            None if "model" in self.launch.flags else "No model is named, so vLLM's default model is served."
        )
        alone = None
        if is_headless(self.launch) and not self.options.leader:
            alone = (
                "This headless node has no --leader, so it restarts unchanged and not together with rank 0."
            )
        grpc = None
        if (
            self.options.gateway
            and "grpc-port" in self.launch.flags
            and self.launch.text("host") != "127.0.0.1"
        ):
            grpc = "Behind --gateway, vLLM opens --grpc-port on 127.0.0.1 alone. Leave one of them out."
        obstacle = self.options.gateway and obstacle_to_the_hook(self.launch, self.options)
        streams = f"{WITHOUT_THE_HOOK}, because {obstacle}." if obstacle else None
        obstacle = self.options.standby and obstacle_to_a_standby(self.launch, self.options)
        standby = f"This launch gets no standby, because {obstacle}." if obstacle else None
        notes = (*self.remarks, self.installation.note, nameless, alone, grpc, streams, standby)
        return list(filter(None, notes))

    def require_vllm(self) -> None:
        if not self.installation.found:
            raise GuardError(
                f"Cannot find vLLM: {self.installation.command[0]!r} is no executable file, here or on PATH. "
                "Install vLLM, or give its command with --vllm.",
                Exit.NEEDS_A_PERSON,
            )


def resolve(
    given: Options,
    words: Sequence[str],
    environment: Mapping[str, str],
    reload_lines: Sequence[Sequence[str]] = (),
    *,
    command: Literal["up", "plan", "doctor"] = "up",
) -> Setup:
    """For `plan`, the card that the profile describes also takes the place of another that is here."""
    profile, why = (load_profile(given.profile), "as asked") if given.profile else (None, "")
    options = given.over(profile.options) if profile else given
    pasted_command, _ = split_command(words)
    installation = find_installation(options.vllm or pasted_command, options.vllm_version)
    whole_machine = survey((profile and profile.platform) or installation.build)
    remarks: list[str] = []
    if profile is None:
        matches = declared_matches(remarks.append) if whole_machine.devices else {}
        name, why = detect(visible(whole_machine, environment), installation.build, matches)
        profile = load_profile(name)
        options = given.over(profile.options)
        if (options.vllm, options.vllm_version) != (given.vllm, given.vllm_version):
            installation = find_installation(options.vllm or pasted_command, options.vllm_version)
    platform = profile.platform or installation.build or whole_machine.platform or "cpu"
    bare = Launch(
        installation.release,
        platform,
        installation.command,
        inherited=dict(environment),
        lacks=installation.lacks,
    )
    injected = dict.fromkeys(injected_as_vllm_variables(environment))
    if not (
        options.may.change_the_launch or given.profile
    ):  # Settings that nobody asked for are a change too.
        why += "; under --observe the settings of a shipped profile that was only detected are left out"
        settings = Profile({path: file for path, file in profile.files.items() if path.parent != SHIPPED})
    else:
        settings = profile
    unconditional = with_user_arguments(with_profile(bare, settings), words, *reload_lines)
    cards = _cards_in_use(unconditional, visible(whole_machine, unconditional.environment))
    is_another_card = profile.match and not all(map(profile.match.fits, cards.devices))
    if any(profile.card[1:]) and (not cards.devices or (command == "plan" and is_another_card)):
        remarks.append(
            f"The card of the profile is not here, so it is taken to have {_described(profile.card)}."
        )
        unconditional = replace(unconditional, card=profile.card)
    else:
        unconditional = replace(unconditional, card=cards.card, driver=cards.driver)
    if command == "doctor":
        options = options.model_copy(update={"checks": True})
    unconditional = with_models(unconditional, fetch=options.checks)
    remarks += _settings_not_judged(settings, unconditional)
    bare = replace(unconditional, flags={}, env={}, origins={})
    launch = with_user_arguments(with_profile(bare, settings, unconditional), words, *reload_lines).with_env(
        injected, INJECTED
    )
    if launch.model_key != unconditional.model_key or launch.speculation != unconditional.speculation:
        launch = with_models(launch, fetch=options.checks)
    if options.standby and not options.was_set("gateway") and not obstacle_to_a_gateway(launch):
        options = options.model_copy(update={"gateway": True})
    for line in (words, *reload_lines):
        remarks += differences_from_vllm(
            line, typed_arguments(line, launch.vocabulary).get("config"), launch.vocabulary
        )
    _require_that_options_suit(launch, options)
    if is_headless(launch) and not options.leader:
        options = options.model_copy(update={"fallback": "unchanged"})
    return Setup(
        options,
        profile,
        why,
        installation,
        visible(whole_machine, launch.environment),
        launch,
        given,
        remarks,
        words,
        reload_lines,
    )


def _as_typed(launch: Launch) -> tuple[str, ...]:
    return tuple(arguments.typed(name, value) for name, value in launch.masked().flags.items())


def _cards_in_use(launch: Launch, machine: Machine) -> Machine:
    if chosen := launch.text("device-ids"):
        return visible(machine, {vendor_of(machine.platform).selector: chosen})
    return machine.first(launch.local_devices)


def _described(card: Card) -> str:
    parts = (
        card.memory and f"{card.memory:g} GiB",
        card.capability and f"capability {card.capability:.1f}",
        {"nvlink": "NVLink", "pcie": "PCIe", None: None}[card.link],
    )
    return ", ".join(each for each in parts if each)


def _settings_not_judged(profile: Profile, launch: Launch) -> Iterator[str]:
    for path, file in profile.files.items():
        for key, change in file.changes.items():
            if isinstance(truth := change.is_for(launch), Unknown):
                yield f"{path}: {key} is left out, because its condition needs {truth.missing}."


def _require_that_options_suit(launch: Launch, options: Options) -> None:
    if any(name == "-h" or name.partition("=")[0] == "help" for name in launch.flags):
        raise GuardError("For the guard's options, use --help alone. For vLLM's, run `vllm serve --help`.")
    if options.leader and not is_headless(launch):
        raise GuardError("--leader is for the nodes that run with --headless. Leave it out on rank 0.")
    if options.gateway and (obstacle := obstacle_to_a_gateway(launch)):
        raise GuardError(f"--gateway cannot work here: {obstacle}. Leave it out.")
    if options.gateway_peer and not options.gateway:
        raise GuardError(
            "--gateway-peer needs the gateway. Add --gateway, on this replica and on the others."
        )
    if options.status_port == launch.port and not (is_headless(launch) or launch.text("uds")):
        raise GuardError(f"--status-port {launch.port} is vLLM's own port. Choose another.")


def with_profile(launch: Launch, profile: Profile, whole: Launch | None = None) -> Launch:
    """An entry with `when` is judged by the `whole` launch, which has the user's arguments too."""
    for path, file in profile.files.items():
        origin = f"profile {path.stem}"
        for key, change in file.changes.items():
            try:
                if change.is_for(whole or launch):
                    launch = _with_entry(launch, change, origin, path.parent)
            except GuardError as error:
                raise GuardError(f"{path}: {key}{'' if key == 'args' else '.args'}: {error}") from None
        if file.model:
            launch = launch.with_flags({"model": file.model}, Origin(origin))
    # What `when` adds goes after the profile's other flags, so that those keep their place.
    order = (name for name in (whole or launch).flags if name in launch.flags)
    launch = replace(launch, flags={name: launch.flags[name] for name in (*order, *launch.flags)})
    # The user's environment beats the profile.
    return replace(
        launch, env={name: value for name, value in launch.env.items() if name not in launch.inherited}
    )


def empty_flags(words: Sequence[str], vocabulary: Vocabulary) -> dict[str, str]:
    """Return each `--flag=` with the name of the whole flag that vLLM takes it for, or an empty name."""
    empty = (word for word in words if re.fullmatch(r"-[\w.-]+=", word))
    flags = {word: vocabulary.find(word[:-1].replace("_", "-")) for word in empty}
    return {word: flag.name if flag else "" for word, flag in flags.items()}


def typed_arguments(words: Sequence[str], vocabulary: Vocabulary) -> arguments.Arguments:
    return arguments.parse(split_command(words)[1], vocabulary)


def with_user_arguments(launch: Launch, *lines: Sequence[str]) -> Launch:
    """Each line of arguments is laid over those before it."""
    if model := launch.inherited.get(f"{VARIABLE_PREFIX}MODEL"):
        launch = launch.with_flags({"model": model}, Origin(f"{VARIABLE_PREFIX}MODEL"))
    for words in lines:
        typed = typed_arguments(words, launch.vocabulary)
        launch = _with_config_file(launch, typed.pop("config", None), Path(), unless_in=typed)
        launch = launch.with_flags(typed, COMMAND_LINE)
    return _secrets_off_the_command_line(launch)


def _with_entry(launch: Launch, change: Change, by: str, folder: Path) -> Launch:
    flags = change.flags(launch.vocabulary)
    launch = _with_config_file(launch, flags.pop("config", None), folder, unless_in=flags)
    origin = Origin(by, change.reason, change.source)
    return launch.with_flags(flags, origin).with_env(change.env, origin)


def _with_config_file(launch: Launch, name: object, folder: Path, unless_in: Mapping[str, object]) -> Launch:
    """As in vLLM, a flag given beside the file replaces the file's whole."""
    if not isinstance(name, str):
        return launch
    content = read_yaml(folder / name, Exit.NEEDS_A_PERSON)
    try:
        flags = arguments.from_mapping(content, launch.vocabulary)
    except GuardError as error:
        raise GuardError(f"{name}: {error}", error.exit_code) from None
    kept = {flag: value for flag, value in flags.items() if flag not in unless_in}
    return launch.with_flags(kept, Origin(f"--config {name}"))


def _secrets_off_the_command_line(launch: Launch) -> Launch:
    """A key that was kept in a file must not end up where `ps` shows it."""
    for flag, variable in SECRET_VARIABLES.items():
        match launch.flags.get(flag):
            case str(secret) | (str(secret),) if (origin := launch.origins[flag][-1]) != COMMAND_LINE:
                launch = launch.with_flags({flag: None}, origin).with_env({variable: secret}, origin)
    return launch


def _socket_name(path: str) -> str:
    return (
        "".join(letter if letter.isascii() and letter.isalnum() else "-" for letter in path).strip("-")
        or "socket"
    )
