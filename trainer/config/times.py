"""Whether a run's seeds have times, and the settings that depend on that."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from graphshard.common.settings import flag
from graphshard.errors import InputError
from graphshard.partition.store.manifest import MAX_TICKS, UNIT_DECIMALS, Clock, Labels, Manifest
from graphshard.partition.store.window import parse_window
from graphshard.trainer.config.choices import choose_edge_types
from graphshard.trainer.config.settings import TrainConfig
from graphshard.trainer.config.target import labelled_type, target_labels

_CALENDAR_WINDOWS = ("1s", "10s", "1min", "10min", "1h", "6h", "1d", "7d", "30d", "90d", "365d", "1095d", "3650d")
_HISTORY_WINDOWS = 5
_SECONDS_PER_DAY = 86_400


def are_timed(manifest: Manifest, types: Sequence[int], edges: bool) -> bool:
    """Whether seeds of these node or edge types have times."""
    kinds = [manifest.edge_sets[manifest.set_of_type[i]] if edges else manifest.node_types[i] for i in types]
    if len({kind.timed for kind in kinds}) > 1:
        untimed = next(kind.name for kind in kinds if not kind.timed)
        raise InputError(f"Some of the edges to predict have times, and {untimed!r} has none. Choose with --target.")
    return any(kind.timed for kind in kinds)


def has_timed_labels(manifest: Manifest, config: TrainConfig) -> bool:
    """Whether a node's labels have times of their own, from --labels."""
    labels = target_labels(manifest, config)
    return bool(labels and labels.timed)


def has_timed_seeds(manifest: Manifest, config: TrainConfig) -> bool:
    """Whether each seed has a time, before which it sees the graph."""
    if config.task in ("link", "edge"):
        return are_timed(manifest, choose_edge_types(manifest, config.target), edges=True)
    return has_timed_labels(manifest, config) or are_timed(manifest, [labelled_type(manifest, config)], edges=False)


def follows_order(manifest: Manifest, config: TrainConfig) -> bool:
    """Whether a link model reads a source's latest edges, of which `--split-by source-time` has kept the order."""
    if config.task != "link" or config.sampling != "latest":
        return False
    sets = manifest.set_of_type[list(choose_edge_types(manifest, config.target))]
    return all(manifest.edge_sets[index].ordered for index in sets)


def require_times(manifest: Manifest, timed: bool, ignore_time: bool, switch: str = "--ignore-time") -> None:
    """Refuse seeds without times in a graph with times, unless the user has set `switch`, here `ignore_time`."""
    if timed and ignore_time:
        raise InputError(f"{switch} is for seeds without times, and these have times. Leave it out.")
    if manifest.clock and not timed and not ignore_time:
        raise InputError(
            "The graph has times and the target has none, so each seed would see what happened after its label was "
            "known. Give the target's table a `time` column, or `train --labels` a file with one. If the labels do "
            f"not depend on time, add {switch}."
        )


def window_ticks(manifest: Manifest, timed: bool, sampling: str, window: str | None) -> int:
    """The window in the graph's ticks, or 0. Refuses what needs times if the seeds have none."""
    if not timed and (window is not None or sampling == "latest"):
        raise InputError(
            f"{'A window' if window is not None else 'Sampling the latest edges'} needs seeds that have times. "
            "Partition with a `time` column on the target's table."
        )
    if window is None or manifest.clock is None:
        return 0
    return span_ticks(str(window), manifest.clock, "--window")


def span_ticks(span: str, clock: Clock, flag: str) -> int:
    """The ticks in a span of time such as `30d`, which the user gave as `flag`."""
    try:
        return min(parse_window(span, clock), MAX_TICKS)
    except InputError as error:
        raise InputError(str(error).replace("--window", flag, 1)) from None


def history_windows(clock: Clock, labels: Labels | None = None) -> list[str]:
    """The five longest round spans that fit twice into the training period. A label file may end that period."""
    span = clock.training_span
    if labels and labels.trained_until is not None:
        span = min(span, labels.trained_until - clock.earliest)
    longest = max(span // 2, 1)
    if clock.unit:
        fitting = [window for window in _CALENDAR_WINDOWS if parse_window(window, clock) <= longest]
        if len(fitting) >= _HISTORY_WINDOWS:
            return fitting[-_HISTORY_WINDOWS:]
    ticks = [digit * 10**power for power in range(19) for digit in (1, 3) if digit * 10**power <= longest]
    return [f"{Decimal(count).scaleb(-clock.decimals).normalize():f}" for count in ticks[-_HISTORY_WINDOWS:]]


def last_near_time(clock: Clock) -> int:
    """The last time that is not far past the graph's end: a hundredth of the training period after it.

    No time before the test period is far, whatever rows that period has.
    """
    near = clock.latest + 1 + clock.training_span // 100
    return near if clock.test_from is None else max(near, clock.test_from)


def day_ticks(windows: Sequence[str], clock: Clock) -> int:
    """The length of a history's active day. If no window is longer than a day, or the unit is unknown: the shortest."""
    ticks = [span_ticks(window, clock, "--history-windows") for window in windows]
    if clock.unit is None:
        return min(ticks)
    day: int = _SECONDS_PER_DAY * 10 ** (UNIT_DECIMALS[clock.unit] + clock.decimals)
    return day if max(ticks) > day else min(ticks)


def history_settings(config: TrainConfig, graph: Manifest) -> dict[str, Any]:
    """A new run's `history` and `history_windows`. Refuses the settings of history that cannot work."""
    needing = [name for name in ("history_windows", "label_window") if getattr(config, name)]
    if not config.history and not needing:
        return {}
    if not config.history and "history" in config.model_fields_set:
        raise InputError(f"{flag(needing[0])} is a setting of --history. Leave it or --no-history out.")
    if graph.clock is None or not has_timed_seeds(graph, config):
        raise InputError("History needs seeds that have times. Partition with a `time` column on the target's table.")
    if config.label_window:
        if not has_timed_labels(graph, config):
            raise InputError("--label-window is for --labels that have a `time` column.")
        span_ticks(config.label_window, graph.clock, "--label-window")
    windows = config.history_windows or history_windows(graph.clock, target_labels(graph, config))
    day_ticks(windows, graph.clock)
    return {"history": True, "history_windows": windows}


def check_times(config: TrainConfig, graph: Manifest) -> None:
    """Refuse the settings of a new run that need times and have none, or that would let seeds see their future."""
    timed = has_timed_seeds(graph, config)
    is_in_order = follows_order(graph, config)
    window_ticks(graph, timed, "uniform" if is_in_order else config.sampling, config.window)
    if is_in_order and not (config.shared_negatives and len(config.fanout) == 1):
        raise InputError("After --split-by source-time, --sampling latest needs --shared-negatives and one hop.")
    if timed and config.shared_negatives:
        raise InputError("Each edge with a time has negatives of its own time. Leave out --shared-negatives.")
    require_times(graph, timed, config.ignore_time)


def check_device_sampling(config: TrainConfig, graph: Manifest) -> None:
    if config.sample_on == "device" and has_timed_seeds(graph, config):
        raise InputError("--sample-on device does not support times. Use --sample-on host.")


def reads_edge_features_by_default(config: TrainConfig, graph: Manifest) -> bool:
    """Whether edges have features, and times that say which of them a seed may know."""
    return has_timed_seeds(graph, config) and any(edge_set.features for edge_set in graph.edge_sets)


def require_same_clock(trained: Clock | None, given: Clock | None) -> None:
    """Refuse a graph whose times are of another kind or unit than those that a model was `trained` on."""
    if trained is None:
        return
    if given is None or given.kind != trained.kind:
        raise InputError(
            f"The model was trained on times that are {trained.kind}s, and this graph has "
            f"{f'{given.kind}s' if given else 'none'}. Partition it with the same `time` columns."
        )
    if trained.unit and given.unit and trained.unit != given.unit:
        raise InputError(
            f"The model was trained on times in {trained.unit}, and this graph's are in {given.unit}. Partition it "
            f"with --time-unit {trained.unit}, and with times in that unit."
        )


def ranking_limit(manifest: Manifest, config: TrainConfig) -> int:
    """The most nodes of a type among which an edge is ranked in full. With times it is always among a sample."""
    return 0 if has_timed_seeds(manifest, config) else config.candidates
