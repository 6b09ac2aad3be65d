"""Find the instances that a command is asked about."""

from guarded_vllm.cli.output import warn
from guarded_vllm.launch.options import Options
from guarded_vllm.recovery.measured import Measured, Measurement
from guarded_vllm.state.folder import Folder, find_instances
from guarded_vllm.state.instance_files import InstanceFiles


def readable_instances(options: Options, name: str | None, *, read_only: bool = True) -> list[InstanceFiles]:
    folders, closed = find_instances(options.state_dir, name)
    if not folders and name and name == options.name and name.isdigit():
        folders = [each for each in find_instances(options.state_dir, None)[0] if _serves_on(each, name)]
    for path in closed:
        warn(f"This user may not read {path}. Run the command with sudo to include it.")
    return [InstanceFiles(folder, warn, read_only) for folder in folders]


def measurements(instances: list[InstanceFiles], identity: str) -> dict[str, Measurement]:
    """Return the measurements by remedy. A drill from a shell counts for a service with the same launch."""
    stored = (files.measured().load() or Measured() for files in instances)
    return {name: each for measured in stored for name, each in measured.launches.get(identity, {}).items()}


def _serves_on(folder: Folder, port: str) -> bool:
    status = InstanceFiles(folder, warn, read_only=True).status().load() if folder.has_live_guard() else None
    return bool(status and status.address.endswith(f":{port}"))
