"""Timing several libraries on the same inputs, checking that they agree, and printing the ratios."""

import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from benchmarks.compare.timing import print_header, print_row

SECONDS_PER_IMPLEMENTATION = 0.7
MAX_ADDRESS_SPACE_BYTES = 12 * 10**9
SEPSET_TIMEOUT_SECONDS = 600


@dataclass
class Implementation:
    """One library's code for a job. `call(prepare(item))` processes an input, and only `call` is timed."""

    call: Callable[[Any], Any]
    extract_numbers: Callable[[Any], Any]
    """Converts the result of `call` to numbers that can be compared between libraries."""
    prepare: Callable[[Any], Any] = field(default=lambda item: item)
    scale: float = 1
    """The factor on measured times, if `call` runs only a fraction of the job."""


type ImplementationFactory = Callable[[], Implementation]


class Comparison(NamedTuple):
    """One job on one model. A peer with several engines has several factories, of which the fastest is reported."""

    inputs: Sequence[Any]
    sepset_factory: ImplementationFactory
    peer_factories: dict[str, list[ImplementationFactory]]
    tolerance: float = 1e-6
    """The largest absolute difference that is allowed between two libraries' numbers."""


class ComparisonJob(NamedTuple):
    """A comparison that runs on each of several networks or sizes."""

    title: str
    build_comparison: Callable[[str], Comparison]
    sizes: Sequence[str] | None = None
    """The default arguments of `build_comparison`, if it does not take the name of a network."""
    networks: Sequence[str] | None = None
    """The default networks, where they are available. None means all networks."""


class ReportJob(NamedTuple):
    """A benchmark that prints its results itself."""

    title: str
    run: Callable[[], None]


class CallMeasurement(NamedTuple):
    """The duration and the numeric result of one call."""

    seconds: float
    numbers: np.ndarray | None
    """None if the call failed, or gave NaN."""


class PeerResult(NamedTuple):
    """A peer's mean time, and the ratio of its total time to Sepset's on the same inputs."""

    mean_seconds: float
    ratio: float


def measure_in_subprocess(
    factory: ImplementationFactory, inputs: Sequence[Any], timeout: float, min_input_count: int = 0
) -> list[CallMeasurement]:
    """Time an implementation in a forked process. The result is empty if its first call exceeds `timeout`."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    arguments = (factory, inputs, min_input_count, sender)
    process = multiprocessing.get_context("fork").Process(target=_measure_inputs, args=arguments)
    process.start()
    sender.close()
    try:
        if receiver.poll(timeout) and receiver.recv() == "ready":
            return receiver.recv()
        return []
    except EOFError:
        return []
    finally:
        process.kill()
        process.join()


def _measure_inputs(factory: ImplementationFactory, inputs: Sequence[Any], min_input_count: int, sender: Any) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (MAX_ADDRESS_SPACE_BYTES, MAX_ADDRESS_SPACE_BYTES))
    try:
        implementation = factory()
    except MemoryError:
        return
    warm_up_measurement = _measure_call(implementation, inputs[0])
    sender.send("ready")
    if warm_up_measurement.seconds >= 5 * SECONDS_PER_IMPLEMENTATION * implementation.scale and not min_input_count:
        sender.send([warm_up_measurement])  # the call is so slow that warming up does not matter
        return

    deadline = time.perf_counter() + SECONDS_PER_IMPLEMENTATION
    measurements = []
    for item in inputs:
        measurements.append(_measure_call(implementation, item))
        if len(measurements) >= min_input_count and time.perf_counter() > deadline:
            break
    # Noise only adds time, so keep the minimum time of each input over all rounds before the deadline.
    while time.perf_counter() < deadline:
        for index, measurement in enumerate(measurements):
            seconds = _measure_call(implementation, inputs[index], needs_numbers=False).seconds
            measurements[index] = measurement._replace(seconds=min(measurement.seconds, seconds))
    sender.send(measurements)


def _measure_call(implementation: Implementation, item: Any, needs_numbers: bool = True) -> CallMeasurement:
    argument = implementation.prepare(item)
    start_time = time.perf_counter()
    try:
        result = implementation.call(argument)
    except Exception:
        return CallMeasurement(time.perf_counter() - start_time, None)
    seconds = implementation.scale * (time.perf_counter() - start_time)
    if not needs_numbers:
        return CallMeasurement(seconds, None)
    numbers = np.array(implementation.extract_numbers(result))
    return CallMeasurement(seconds, None if np.isnan(numbers).any() else numbers)


def run_comparison(comparison: Comparison, timeout: float) -> tuple[float, dict[str, PeerResult]]:
    """Return Sepset's mean time, and each peer's result on the inputs that it answered."""
    inputs = comparison.inputs
    sepset_measurements = measure_in_subprocess(comparison.sepset_factory, inputs, SEPSET_TIMEOUT_SECONDS, len(inputs))
    if not sepset_measurements or any(measurement.numbers is None for measurement in sepset_measurements):
        raise SystemExit("Sepset gave no answer.")
    peer_results: dict[str, PeerResult] = {}
    for peer, factories in comparison.peer_factories.items():
        for factory in factories:
            peer_measurements = measure_in_subprocess(factory, inputs, timeout)
            if not peer_measurements:
                break  # the engine that is most likely to finish comes first, and it has timed out
            result = _compare_measurements(peer, sepset_measurements, peer_measurements, comparison.tolerance)
            if result and (peer not in peer_results or result.ratio < peer_results[peer].ratio):
                peer_results[peer] = result
    return statistics.fmean(measurement.seconds for measurement in sepset_measurements), peer_results


def _compare_measurements(
    peer: str, sepset_measurements: list[CallMeasurement], peer_measurements: list[CallMeasurement], tolerance: float
) -> PeerResult | None:
    sepset_seconds = []
    peer_seconds = []
    for sepset_measurement, peer_measurement in zip(sepset_measurements, peer_measurements, strict=False):
        if peer_measurement.numbers is None:
            continue
        if not np.allclose(sepset_measurement.numbers, peer_measurement.numbers, rtol=0, atol=tolerance):
            difference = np.abs(sepset_measurement.numbers - peer_measurement.numbers).max()
            raise SystemExit(f"Sepset and {peer} disagree by {difference:.3g}.")
        sepset_seconds.append(sepset_measurement.seconds)
        peer_seconds.append(peer_measurement.seconds)
    if not peer_seconds:
        return None
    return PeerResult(statistics.fmean(peer_seconds), sum(peer_seconds) / sum(sepset_seconds))


def run_job(job: ComparisonJob, input_names: Sequence[str], timeout: float) -> None:
    """Run the comparison for each input, and print a Markdown table as the results arrive."""
    ratios: dict[str, list[float]] = {}
    for row_index, input_name in enumerate(input_names):
        comparison = job.build_comparison(input_name)
        if row_index == 0:
            ratios = {peer: [] for peer in comparison.peer_factories}
            print_header("input", "Sepset (ms)", *(title for peer in ratios for title in (f"{peer} (ms)", "ratio")))
        seconds, peer_results = run_comparison(comparison, timeout)
        row_cells = [input_name, _format_milliseconds(seconds)]
        for peer, peer_ratios in ratios.items():
            if peer in peer_results:
                row_cells += [_format_milliseconds(peer_results[peer].mean_seconds), f"{peer_results[peer].ratio:.1f}"]
                peer_ratios.append(peer_results[peer].ratio)
            else:
                row_cells += ["no answer", ""]
        print_row(*row_cells)
    for peer, peer_ratios in ratios.items():
        if peer_ratios:
            geometric_mean = statistics.geometric_mean(peer_ratios)
            print(f"\n{peer}: geometric mean {geometric_mean:.1f}x, lowest {min(peer_ratios):.2f}x")


def _format_milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:,.0f}" if seconds >= 0.1 else f"{1e3 * seconds:.3g}"
