"""Measure Roundel beside its peers, and write the tables and plots of docs/performance.md."""

import argparse
import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import median

from horovod._roundel import predict

from bench import limits
from bench.contenders import Place
from bench.report import number, overhead, plot, publish, ratio, table, with_spread
from bench.turns import Case, Samples, all_started, measure, started, take_turns
from harness.cluster import REPOSITORY
from harness.network import Network, network

DOCS = REPOSITORY / "docs"
UNITS = {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20}
SIZES = {
    f"{count} {name}": count * unit
    for name, unit in UNITS.items()
    for count in [1, 4, 16, 64, 256]
    if 4 <= count * unit <= 64 << 20
}
FEW_SIZES = {name: SIZES[name] for name in ["4 B", "256 KiB", "16 MiB"]}
LARGEST = {"64 MiB": SIZES["64 MiB"]}
VIEWS = ["Open MPI, on a view", "MVAPICH, on a view"]
PEERS = ["gloo", *VIEWS, "Horovod", "Horovod, no cycle"]
UNBOUND_STARTS = 3
# Links are shaped to this share of their raw rate, so that they and not the cores set the pace.
SHAPED_SHARE = 1 / 50
RESNET_50_BYTES = 25_557_032 * 4

# A place in the page, and what goes there.
Tables = Iterator[tuple[str, str]]


def times(samples: dict[str, list[float]], unit: float) -> dict[str, str]:
    return {name: with_spread(each, unit) for name, each in samples.items()}


def lead(samples: dict[str, list[float]], peers: Sequence[str], ours: str = "Roundel") -> str:
    return number(min(ratio(samples[peer], samples[ours]) for peer in peers if peer in samples))


def two_ranks(name: str, title: str, samples: Samples) -> Tables:
    plot(DOCS / f"allreduce-{name}.svg", title, samples, SIZES)
    yield name, table({"": case, **times(each, 1e-6)} for case, each in samples.items())
    columns = {"the fastest peer": PEERS, "gloo": ["gloo"], "Horovod": ["Horovod"]}
    leads = (
        {"": case, **{key: lead(each, peers) for key, peers in columns.items()}}
        for case, each in samples.items()
    )
    yield f"{name} ratios", table(leads)


def machine(hosts: Network) -> Tables:
    samples = measure(["Roundel", *PEERS], Place(1, 2), SIZES, 15, 0.02)
    yield from two_ranks("machine", "Allreduce, two ranks in one machine", samples)
    adds = (f"{limits.seconds_to_add(SIZES[size]) * 1e6:,.0f} µs for {size}" for size in ["4 MiB", "64 MiB"])
    yield "memory limit", f"The limit, `a += b` once on one core, is {' and '.join(adds)}."


def tcp(hosts: Network) -> Tables:
    samples = measure(["Roundel", *PEERS], Place(2, 1, hosts), SIZES, 11, 0.02)
    yield from two_ranks("tcp", "Allreduce, two ranks over TCP", samples)
    latency, per_byte = limits.link(hosts)
    yield (
        "link limit",
        f"The raw link moves {1e-9 / per_byte:.1f} GB/s, and a blocking read waits {latency * 1e6:.0f} µs.",
    )


def unbound(hosts: Network) -> Tables:
    """Where the kernel puts the ranks differs from start to start."""
    ours, *peers = names = [*(f"{name}, unbound" for name in ["Roundel", *VIEWS]), "gloo"]
    starts = [measure(names, Place(2, 1, hosts), SIZES, 7, 0.02) for _ in range(UNBOUND_STARTS)]
    rows = (
        {
            "": case,
            **{f"start {number + 1}": lead(each[case], peers, ours) for number, each in enumerate(starts)},
        }
        for case in SIZES
    )
    yield "unbound", table(rows)


def crowded(hosts: Network) -> Tables:
    rows = []
    for ranks in [4, 8]:
        for kind, place in [("one machine", Place(1, ranks)), ("TCP", Place(ranks, 1, hosts))]:
            samples = measure(["Roundel", *PEERS[:4]], place, FEW_SIZES, 5, 0.02)
            rows += [
                {
                    "": f"{ranks} ranks, {kind}, {case}",
                    **times(each, 1e-6),
                    "the fastest peer's ratio": lead(each, PEERS),
                }
                for case, each in samples.items()
            ]
    yield "crowded", table(rows)


def slow_links(hosts: Network) -> AbstractContextManager[None]:
    return limits.shaped(hosts, round(SHAPED_SHARE * 8e-6 / limits.link(hosts).seconds_per_byte))


def predicted(place: Place, size: int, link: limits.Link, hierarchical: bool) -> float:
    """The seconds that the engine's cost model gives an allreduce."""
    return predict(
        hosts=place.hosts,
        slots=place.slots,
        size=size,
        latency=link.latency,
        seconds_per_byte=link.seconds_per_byte,
        hierarchical=hierarchical,
    )


def projected(gigabits: int) -> dict[str, str]:
    link = limits.Link(latency=15e-6, seconds_per_byte=8e-9 / gigabits)
    flat, levelled = (
        number(predicted(Place(32, 8), RESNET_50_BYTES, link, two) * 1e3) for two in [False, True]
    )
    return {"network": f"{gigabits} Gbit/s", "one level": flat, "two levels": levelled}


def shaped(hosts: Network) -> Tables:
    ((case, size),), rows = LARGEST.items(), []
    peers = ["gloo", "Open MPI", "Roundel, flat ring"]
    with slow_links(hosts):
        figures = limits.link(hosts)
        for count, slots in [(2, 1), (4, 1), (8, 1), (4, 2)]:
            names = ["Roundel", "Roundel, flat ring" if slots > 1 else "Open MPI", "gloo"]
            with all_started(names, Place(count, slots, hosts)) as running:
                samples = take_turns(running, LARGEST, 3, 0)[case]
                load = limits.Load()
                running["Roundel"].time(size, 1)
                busy = load.share()
            ours, bound = (
                median(samples["Roundel"]),
                2 * size * (count - 1) / count * figures.seconds_per_byte,
            )
            expected = predicted(Place(count, slots), size, figures, hierarchical=slots > 1)
            rows.append({
                "hosts × ranks": f"{count} × {slots}",
                "seconds": with_spread(samples["Roundel"], 1),
                "of the ring's bound": f"{bound / ours:.1%}",
                "cores busy": f"{busy:.0%}",
                "the model's error": f"{expected / ours - 1:+.1%}",
                **{name: lead(samples, [name]) if name in samples else "" for name in peers},
            })  # fmt: skip
    yield (
        "shaped",
        f"{table(rows)}\n\nOne stream on these links moved {1e-6 / figures.seconds_per_byte:.1f} MB/s.",
    )
    rows = [projected(gigabits) for gigabits in [10, 25, 100]]
    yield "projection", table(rows)


def replay(hosts: Network) -> Tables:
    with slow_links(hosts):
        transfer = 2 * RESNET_50_BYTES * 7 / 8 * limits.link(hosts).seconds_per_byte
        case: Case = "replay", transfer / 0.6
        samples = measure(["alone", "Roundel", "DDP"], Place(8, 1, hosts), {"": case}, 2, 0)[""]
    efficiency = {name: f"{ratio(samples['alone'], each):.1%}" for name, each in samples.items()}
    yield (
        "replay",
        table([{"": "a step, in seconds", **times(samples, 1)}, {"": "scaling efficiency", **efficiency}]),
    )


def training(hosts: Network) -> Tables:
    baselines = dict.fromkeys(["Roundel", "Roundel, timeline on", "DDP"], "alone") | {
        "Horovod": "alone, Horovod's PyTorch"
    }
    with all_started([*dict.fromkeys(baselines.values()), *baselines], Place(1, 2)) as running:
        samples = take_turns(running, {"": ("MLP", 0)}, 31, 0.2)[""]
        # Freed memory is kept, so what a rank has now is its peak.
        peaks = {name: ranks.mebibytes() for name, ranks in running.items()}
    rows = []
    for name, each in samples.items():
        base = baselines.get(name, name)
        added = {
            "overhead, ms": f"{overhead(each, samples[base]) * 1e3:.1f}",
            "added peak memory, MiB": f"{peaks[name] - peaks[base]:.0f}",
        }
        rows.append(
            {
                "": name,
                "a step, ms": with_spread(each, 1e-3),
                **(added if base != name else dict.fromkeys(added, "")),
            }
        )
    slower = ratio(samples["Roundel, timeline on"], samples["Roundel"]) - 1
    yield "training", f"{table(rows)}\n\nThe timeline changed a step's time by {slower:+.1%}."


def endurance(hosts: Network) -> Tables:
    with started("Roundel", Place(1, 2)) as ranks:
        memory = []
        for steps in [5_000, 95_000]:
            ranks.time(("tiny", 0), steps)
            memory.append(ranks.mebibytes())
        ranks.send_signal(signal.SIGCONT)
        before, rest = ranks.processor_seconds(), 5
        time.sleep(rest)
        idle = (ranks.processor_seconds() - before) / rest
    growth = f"a rank's memory changed by {memory[1] - memory[0]:+.1f} MiB"
    yield "endurance", f"From step 5,000 to step 100,000 of a tiny model, {growth}."
    yield "idle", f"An idle rank then used {idle:.3%} of a core."


def smoke(hosts: Network) -> None:
    """Starts all but Horovod itself, whose environment is large, and writes nothing."""
    cases: dict[str, Case] = {"4 B": 4, "tiny": ("tiny", 0)}
    print(measure(["Roundel", "DDP"], Place(1, 2), cases, 1, 0))
    with limits.shaped(hosts, 10_000):
        print(limits.link(hosts), measure(["Open MPI", "MVAPICH"], Place(2, 1, hosts), {"4 B": 4}, 1, 0))


def main() -> None:
    parts = {
        part.__name__: part for part in [machine, tcp, unbound, crowded, shaped, replay, training, endurance]
    }
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="these parts, and not all")
    parser.add_argument("--smoke", action="store_true", help="only check that the contenders start")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        network(Path(folder), [f"host{n}" for n in range(8)]) as hosts,
    ):
        for host in hosts.addresses:
            hosts.start_sshd(host)
        if options.smoke:
            return smoke(hosts)
        for part in options.only:
            for name, text in parts[part](hosts):
                print(f"\n{name}\n\n{text}", flush=True)
                publish(DOCS / "performance.md", name, text)


if __name__ == "__main__":
    main()
