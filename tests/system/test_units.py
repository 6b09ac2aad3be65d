"""The generated unit and the template unit, under a real systemd, each as a user of its own."""

import pytest
from support.guard import SAMPLER_FAULT
from support.guest import VARIABLES

pytestmark = pytest.mark.system
GENERATED, TEMPLATE = "guarded-vllm-8000", "guarded-vllm@chat"
ASSIGNMENTS = [f"{name}={value}" for name, value in VARIABLES.items()]


def shown(guest, unit, *names):
    properties = dict(
        line.split("=", 1) for line in guest.run(f"systemctl show {unit} -p {','.join(names)}").splitlines()
    )
    return [properties[name] for name in names]


def wait_for_status(guest, unit, words):
    return guest.wait_until(f"systemctl show {unit} --value -p StatusText", words)


def configure_the_template(guest, arguments):
    guest.write(
        "/etc/guarded-vllm/chat.env",
        "\n".join([*ASSIGNMENTS, "FAULTS=/chat-faults", f"ARGUMENTS={arguments}"]),
    )


@pytest.fixture(scope="module")
def units(guest):
    guest.run("useradd --create-home alice; useradd --system vllm")
    guest.new_faults()
    guest.new_faults("/chat-faults")
    guest.write("/etc/guarded-vllm/8000.env", "FAULTS=/faults")
    guest.run(
        f"cd /home/alice; runuser -u alice -- env PATH=/usr/local/bin:/usr/bin {' '.join(ASSIGNMENTS)} "
        f"guarded-vllm unit m --host 127.0.0.1 >/etc/systemd/system/{GENERATED}.service\n"
        "cp /project/deploy/systemd/guarded-vllm@.service /etc/systemd/system; systemctl daemon-reload"
    )
    yield
    guest.run(f"systemctl disable --now {GENERATED} {TEMPLATE}")


@pytest.fixture
def generated(guest, units):
    """Return the guard's pid."""
    guest.run(f"systemctl start {GENERATED}")
    return shown(guest, GENERATED, "MainPID")[0]


def test_start_returns_when_the_server_answers(guest, generated):
    assert guest.chats()
    assert guest.run(f"ps -o user= {generated}") == "alice"


def test_a_recovery_is_inside_one_run_and_shows_in_the_status_and_the_journal(guest, generated):
    guest.fault("sampler", say=SAMPLER_FAULT, unless="VLLM_USE_FLASHINFER_SAMPLER=0")
    assert not guest.chats()
    status = wait_for_status(guest, GENERATED, "it recovered in")
    assert "kernel_fault" in status
    assert "no-flashinfer-sampler" in status
    assert guest.chats()
    assert shown(guest, GENERATED, "MainPID", "NRestarts") == [generated, "0"]
    warnings = guest.wait_until(f"journalctl -u {GENERATED} -p warning", "Running degraded")
    (failure,) = (line for line in warnings.splitlines() if "vLLM failed" in line)
    assert failure.count("guarded-vllm") == 1
    assert "Starting:" not in warnings


def test_reload_replaces_the_engine_alone(guest, generated):
    engine = guest.run(f"pgrep --parent {generated}")
    guest.run(f"systemctl reload {GENERATED}")
    assert guest.run(f"pgrep --parent {generated}") != engine
    assert guest.chats()
    assert shown(guest, GENERATED, "MainPID") == [generated]


def test_memory_max_is_named_and_does_not_end_the_service(guest, generated):
    guest.run(f"systemctl set-property --runtime {GENERATED} MemoryMax=400M")
    guest.fault("greed", do="allocate", once=True)
    assert not guest.chats()
    wait_for_status(guest, GENERATED, "The last failure was host_resources (oom-killed); it recovered")
    assert shown(guest, GENERATED, "MainPID") == [generated]


def test_exit_78_stays_down_and_says_why(guest, units):
    configure_the_template(guest, "m --port 8002 --checks --swap-space=4")
    assert guest.attempt(f"systemctl start {TEMPLATE}").returncode
    state, code, status = shown(guest, TEMPLATE, "SubState", "ExecMainStatus", "StatusText")
    assert state == "failed"
    assert code == "78"
    assert "--swap-space" in status


def test_the_template_serves_beside_another_users_service_and_has_a_watchdog(guest, generated):
    configure_the_template(guest, "m --port 8002")
    guest.run(f"systemctl start {TEMPLATE}")
    assert guest.chats(8002)
    assert guest.run("stat -c %U /var/lib/guarded-vllm/{8000,chat}/status.json").split() == ["alice", "vllm"]
    guest.run(f"systemctl kill --kill-whom=main --signal=STOP {TEMPLATE}")
    guest.wait_until(f"systemctl show {TEMPLATE} -p NRestarts", "NRestarts=1")
    assert "Watchdog timeout" in guest.run(f"journalctl -u {TEMPLATE}")
    # The other service has lived through that minute, so its guard feeds the watchdog.
    assert shown(guest, GENERATED, "MainPID") == [generated]
    guest.run(f"systemctl stop {TEMPLATE}")


def test_a_stop_drains_first_and_is_clean(guest, generated):
    guest.run(f"systemctl stop {GENERATED}")
    assert shown(guest, GENERATED, "Result", "ExecMainStatus") == ["success", "0"]
    journal = guest.wait_until(f"journalctl -u {GENERATED}", "guarded-vllm: Stopped.")
    assert "guarded-vllm: No request is left." in journal
    assert guest.attempt("pgrep -u alice; ls /dev/shm").stdout == ""


def test_a_reboot_keeps_the_remedy_and_does_not_wait_for_the_model(guest, units):
    guest.run(f"systemctl enable {GENERATED}")
    guest.fault("download", do="hang", at="imports")
    guest.reboot()
    guest.wait_until("systemctl is-active multi-user.target")
    assert "no-flashinfer-sampler" in wait_for_status(guest, GENERATED, "importing")
    guest.run("rm /faults/download.fault")
    guest.wait_until(f"systemctl is-active {GENERATED}")
    assert guest.chats()
