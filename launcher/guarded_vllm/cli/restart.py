from guarded_vllm.cli.commanding import Conversation, running_instance
from guarded_vllm.cli.parameters import AsJson, taking
from guarded_vllm.launch.options import Options
from guarded_vllm.state.control_socket import ControlRequest


@taking("name", "state_dir")
def command(given: Options, as_json: AsJson = False) -> None:
    """Replace the engine, as `reload` does when it is given no arguments."""
    Conversation(running_instance(given), as_json=as_json).ask_and_end(ControlRequest("reload"))
