from guarded_vllm.cli.instances import readable_instances
from guarded_vllm.cli.output import show, show_json
from guarded_vllm.cli.parameters import AsJson, taking
from guarded_vllm.errors import Exit, GuardError
from guarded_vllm.launch.options import Options
from guarded_vllm.state.schemas import Leftovers


@taking("name", "state_dir")
def command(given: Options, as_json: AsJson = False) -> None:
    """Remove an instance whose guard has ended, with its incidents and learned remedies."""
    found = readable_instances(given, given.name) if given.name else []
    if given.name and not found:
        raise GuardError(f"There is no instance {given.name!r}. `guarded-vllm status` lists them.")
    if len(found) != 1:
        raise GuardError(
            "Choose one instance with --name, and --state-dir if need be. `guarded-vllm status` lists them."
        )
    (files,) = found
    stop = f"`guarded-vllm stop --name {files.folder.name}`"
    if files.folder.has_live_guard():
        raise GuardError(f"The instance {given.name} is running. End it with {stop} first.", Exit.TRY_LATER)
    mark = files.folder.claim(as_guard=False)
    records = [Leftovers(mark), *filter(None, (each.load() for each in files.all_processes()))]
    if pids := sorted({each.pid for left in records for each in left.tree().members()}):
        listed = " ".join(map(str, pids))
        raise GuardError(
            f"Its guard was killed, and vLLM still runs. End it with {stop} first: {listed}",
            Exit.TRY_LATER,
        )
    try:
        files.remove()
    except OSError as error:
        raise GuardError(f"Cannot remove {error.filename}: {error.strerror}.", Exit.NEEDS_A_PERSON) from None
    rest = (
        f" Files that are not the guard's stay in {files.folder.path}." if files.folder.path.exists() else ""
    )
    show_json({"removed": given.name}) if as_json else show(f"The instance {given.name} is removed.{rest}")
