import re

from guarded_vllm.cli.commanding import Conversation, running_instance
from guarded_vllm.cli.parameters import AsJson, Words, taking
from guarded_vllm.errors import GuardError
from guarded_vllm.launch.options import Options, is_fixed
from guarded_vllm.launch.pasted import split_command
from guarded_vllm.state.control_socket import ControlRequest


@taking("name", "state_dir")
def command(given: Options, words: Words = None, as_json: AsJson = False) -> None:
    """Restart vLLM with these arguments added, and go back to the old ones if that fails.

    Exits 0 once the new launch serves, and 1 if it was refused, rolled back or cancelled. Ctrl-C cancels it.
    `--FLAG=`, with no value, takes back what an earlier reload said of that flag.
    """
    if split_command(words or ())[0]:
        raise GuardError(
            "`reload` cannot take another vLLM from its line. Name it in the profile, or restart the guard."
        )
    if variable := re.match(r"([A-Z_][A-Z0-9_]*)=", words[0] if words else ""):
        raise GuardError(
            f"`reload` takes no variables. Set {variable[1]} under `env` in the profile and reload, "
            "or restart the guard."
        )
    for flag in (word.partition("=")[0] for word in words or () if word.startswith("--")):
        if (option := flag.removeprefix("--").removeprefix("no-").replace("-", "_")) in Options.model_fields:
            fix = (
                "Restart the guard with it"
                if is_fixed(option)
                else "Set it in the profile and reload, or restart the guard"
            )
            raise GuardError(f"{flag} is an option of the guard's, and `reload` takes only vLLM's. {fix}.")
    Conversation(running_instance(given), as_json=as_json).ask_and_end(
        ControlRequest("reload", tuple(words or ()))
    )
