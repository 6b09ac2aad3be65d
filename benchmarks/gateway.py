"""What the gateway costs on a fast stand-in, beside a direct connection and nginx."""

from contextlib import ExitStack
from statistics import median

import psutil
from common import behind_the_gateway, cpu_seconds, fresh, heading, load, row
from support.guard import Site
from support.replicas import replicas


def served(stack, seconds_per_token):
    """The gateway with a peer has an engine of its own."""
    site = stack.enter_context(fresh(Site))
    env = {"STANDIN_FAST": "1", "STANDIN_SECONDS_PER_TOKEN": str(seconds_per_token)}
    guard = site.serving("--gateway", "--no-answer-check", env=env)
    ways, nginx = behind_the_gateway(site, guard)
    with_a_peer, _ = replicas(
        [stack.enter_context(fresh(Site)) for _ in range(2)], "--no-answer-check", env=env
    )
    proxies = {"nginx": psutil.Process(nginx.pid), "gateway": guard.descendant("guarded_vllm.gateway")}
    ways["peers"] = (with_a_peer.url, None)
    proxies["peers"] = with_a_peer.descendant("guarded_vllm.gateway")
    return ways, proxies


def first_token():
    with ExitStack() as stack:
        ways, _ = served(stack, 0)
        times = {name: [] for name in ways}
        for _ in range(5):
            for name, way in ways.items():
                times[name] += [first for first, _ in load(way, 1, 200, 1)[0]]
    row("Median time to the first token, ms", *(f"{median(each) * 1000:.2f}" for each in times.values()))


def events():
    with ExitStack() as stack:
        ways, proxies = served(stack, 0.005)
        rates, per_core = [], []
        for name, way in ways.items():
            before = name in proxies and cpu_seconds(proxies[name])
            results, seconds = load(way, 100, 1, 1500)
            count = sum(events for _, events in results)
            rates.append(f"{count / seconds:,.0f}")
            per_core.append(
                f"{count / (cpu_seconds(proxies[name]) - before):,.0f}" if name in proxies else "-"
            )
    row("Events a second, 100 streams", *rates)
    row("Events for each second of the proxy's CPU", *per_core)


def open_streams():
    def peak(way, proxy):
        readings = []
        load(way, 1000, 1, 20, on_first=lambda: readings.append(proxy.memory_info().rss))
        return f"{max(readings) >> 20}"

    with ExitStack() as stack:
        ways, proxies = served(stack, 0.5)
        row(
            "Memory with 1,000 open streams, MiB",
            "-",
            *(peak(ways[name], each) for name, each in proxies.items()),
        )


if __name__ == "__main__":
    heading("On the stand-in", "direct", "nginx", "gateway", "gateway with a peer")
    first_token()
    events()
    open_streams()
