"""Lists the stages that take a target's seeds to a batch, for training and for evaluation."""

from dataclasses import dataclass, replace
from functools import partial

from graphshard.common.machine import require_memory
from graphshard.errors import InputError
from graphshard.partition.store.manifest import View
from graphshard.server.kernels.sampling import ALL, Query
from graphshard.server.tables import Table
from graphshard.trainer.config.settings import Sampling
from graphshard.trainer.features.ahead import RowsAhead
from graphshard.trainer.features.degrees import Degrees
from graphshard.trainer.features.scratch import Scratch
from graphshard.trainer.features.stack import FeatureStack
from graphshard.trainer.loaders import stages, time_stages
from graphshard.trainer.loaders.assembler import Assembler, Needs, StoredDegrees, node_forms
from graphshard.trainer.loaders.mini_batch import Pipeline, Stage
from graphshard.trainer.loaders.stored_hop import StoredHop, choose_stored_hop, takes_every_edge
from graphshard.trainer.runtime.ranks import Ranks
from graphshard.trainer.sampling.device_sampler import DeviceSampler
from graphshard.trainer.sampling.labor_codes import publish_labor_codes
from graphshard.trainer.sampling.negatives import NegativeSampler, Population, node_distribution
from graphshard.trainer.sampling.sampler import NeighbourSampler, Sampler
from graphshard.trainer.sampling.seed_order import SeedOrder
from graphshard.trainer.targets.base import Target
from graphshard.trainer.targets.graph import GraphTarget
from graphshard.trainer.targets.link import LinkTarget, SamplerInOrder
from graphshard.trainer.targets.times import history_reader, history_types

_BYTES_PER_PAIR = 128  # of its index arrays alone
_BYTES_PER_SCORE = 8  # of an edge against a shared negative, at both ends


@dataclass(frozen=True)
class LoaderSettings:
    """How a loader makes its batches."""

    batch_size: int
    sampling: Sampling = "uniform"
    on_device: bool = False  # draw the samples on the trainer's device
    is_training: bool = True  # only the seeds of the train split are worth a cache


def training_pipeline(
    target: Target, order: SeedOrder, assembler: Assembler, ranks: Ranks, settings: LoaderSettings
) -> Pipeline:
    """The stages of a loader. With LABOR sampling, history or a stored hop, making them is a collective."""
    features = assembler.features
    if assembler.stored_hop:
        assembler.stored_hop.prepare(may_build=True)
    # With times, a seed edge is hidden from itself already, as is all that does not precede it.
    excludes = isinstance(target, LinkTarget) and target.pairs.excludes_seeds and not target.timed
    queries = queries_for(target.seen.training_queries(), assembler, details=excludes)
    sampler = _training_sampler(target, queries, assembler, ranks, settings)
    fetches_ahead = settings.is_training and not isinstance(target, GraphTarget)  # a small graph lies within one part
    if fetches_ahead:
        features.fill_caches(order.typical, settings.batch_size, queries, assembler.fetched_tables)
    shares_calls = fetches_ahead and features.client.other_hosts > 0
    announces = fetches_ahead and bool(features.cache)
    sums = fetches_ahead and isinstance(sampler, NeighbourSampler) and stages.gains_from_remote_sums(assembler)

    listed: list[Stage] = []
    if target.timed:
        listed.append(partial(time_stages.add_times, with_times=target.times.of_seeds))
    if isinstance(target, LinkTarget):
        listed.append(partial(stages.add_step_edges, order=order))
        listed.append(_negative_stage(target, order, settings))
    if excludes:
        listed.append(partial(stages.exclude_step_edges, manifest=target.client.manifest))
    if isinstance(target, LinkTarget) and target.pairs.in_order:
        listed.append(target.find_roots_in_order)
    else:
        listed.append(_root_stage(target))
    listed.append(partial(stages.sample_neighbours, sampler=sampler))
    if sums:
        listed.append(partial(stages.choose_remote_sums, assembler=assembler))
    if shares_calls:
        listed.append(partial(stages.hold_rows, ahead=RowsAhead(features, _tables_by_node(assembler))))
    if announces:
        listed.append(partial(stages.announce_rows, features=features))
    first_fetch = len(listed)
    listed.append(partial(stages.fetch_rows, assembler=assembler))
    if sums:
        listed.append(partial(stages.fetch_remote_sums, assembler=assembler))
    listed += _time_inputs(target, target.seen.training_view, assembler, ranks)
    listed.append(partial(stages.make_batch, assembler=assembler, make=target.training_batch))
    return Pipeline(listed, first_fetch, assembler.mover, features.window.steps if announces else 0, shares_calls)


def evaluation_pipeline(target: Target, assembler: Assembler, ranks: Ranks, disjoint: bool = False) -> Pipeline:
    """A collective: the stages of inference by batch. With `disjoint`, timed roots share no node of the sample."""
    queries = queries_for(target.evaluation_queries, assembler)
    listed: list[Stage] = [
        _root_stage(target),
        partial(stages.sample_neighbours, sampler=_host_sampler(target, queries, disjoint)),
    ]
    first_fetch = len(listed)
    listed.append(partial(stages.fetch_rows, assembler=assembler))
    listed += _time_inputs(target, target.seen.evaluation_view, assembler, ranks)
    listed.append(partial(stages.make_batch, assembler=assembler, make=target.evaluation_batch))
    listed.append(partial(stages.move_positions, assembler=assembler))
    return Pipeline(listed, first_fetch, assembler.mover)


def make_assembler(
    target: Target,
    queries: list[Query],
    needs: Needs,
    features: FeatureStack,
    scratch: Scratch,
    for_evaluation: bool = False,
) -> Assembler:
    """A collective: an assembler whose degrees and stored hop count the edges that `queries` could draw."""
    stored_hop = partial(_stored_hop, target, queries, needs, scratch, for_evaluation)
    if not needs.degree_tables:
        return Assembler(features, needs, stored_hop=stored_hop(None))
    seen = target.seen
    counted = queries or [seen.degree_query(seen.evaluation_view if for_evaluation else seen.training_view)]
    if target.timed:
        needs = replace(needs, history_types=history_types(seen))
        in_time = [time_stages.DegreesInTime(target.client, query) for query in counted]
        return Assembler(features, needs, in_time, stored_hop(None))
    tables = Degrees(scratch).in_and_out(counted)
    degrees = [StoredDegrees(target.client, table) for table in tables]
    return Assembler(features, needs, degrees, stored_hop(tables[-1]))


def _stored_hop(
    target: Target, queries: list[Query], needs: Needs, scratch: Scratch, for_evaluation: bool, degrees: Table | None
) -> StoredHop | None:
    """The stored hop that stands for the last of `queries`, if the model can take one. `degrees` are that hop's."""
    request = needs.outermost_hop
    if request is None:
        return None
    is_whole = bool(queries) and takes_every_edge(target.seen.fanouts[-1]) and not isinstance(target, GraphTarget)
    is_timed = target.timed or any(query.latest for query in queries)
    if request.is_input and not is_whole:
        raise InputError("stored_hop needs a fan-out that ends with `all`, such as 15,10,all, and no small graphs.")
    if request.is_input and is_timed:
        raise InputError(
            "stored_hop cannot be used where seeds have times, since each sees only its own past. Leave it out: "
            "history gives means of that past."
        )
    if not is_whole:
        return None
    if is_timed:
        request = replace(request, aggregation=None, obstacle="each seed sees only its own past")
    forms = node_forms(needs, target.client.manifest)
    return choose_stored_hop(request, queries[-1], forms, degrees, scratch, for_evaluation)


def queries_for(queries: list[Query], assembler: Assembler, details: bool = False) -> list[Query]:
    """The `queries` to sample, asking for the columns that the assembler's model reads, and for `details` in any case.

    A stored hop's is left out.
    """
    if assembler.stored_hop:
        queries = queries[:-1]
    details = details or assembler.wants_details
    asked = []
    for query in queries:
        is_sample = any(count not in (0, ALL) for count in query.fanout)
        asked.append(replace(query, details=query.details or details, undrawn=assembler.needs.undrawn and is_sample))
    return asked


def _tables_by_node(assembler: Assembler) -> list[Table]:
    """The tables that a batch reads for each of its nodes."""
    tables = list(assembler.fetched_tables.values())
    if assembler.needs.degrees:
        tables += [source.table for source in assembler.degrees if isinstance(source, StoredDegrees)]
    return tables


def _time_inputs(target: Target, view: View, assembler: Assembler, ranks: Ranks) -> list[Stage]:
    """The stages that add ages and history to a subgraph, if the seeds have times."""
    if not target.timed:
        return []
    listed: list[Stage] = [partial(time_stages.add_ages, assembler=assembler)]
    reader = history_reader(target.seen, view, ranks)
    if reader:
        listed.append(partial(time_stages.add_history, reader=reader, assembler=assembler))
    if reader and reader.has_pairs:
        listed.append(partial(time_stages.add_pair_history, reader=reader, assembler=assembler))
    return listed


def _root_stage(target: Target) -> Stage:
    if isinstance(target, GraphTarget):
        return partial(stages.find_members, client=target.client)
    find_roots = time_stages.find_roots_in_time if target.timed else stages.find_roots
    return partial(find_roots, num_nodes=target.client.manifest.num_nodes)


def _training_sampler(
    target: Target, queries: list[Query], assembler: Assembler, ranks: Ranks, settings: LoaderSettings
) -> Sampler:
    if not queries:
        return _host_sampler(target, queries)
    if isinstance(target, LinkTarget) and target.pairs.in_order:
        return SamplerInOrder(target.client, queries[0])
    if settings.on_device:
        return DeviceSampler(target.client, queries, assembler.mover.device)
    if settings.sampling == "labor":
        codes = publish_labor_codes(target.client, ranks)
        queries = [replace(query, labor=codes) for query in queries]
    return _host_sampler(target, queries)


def _host_sampler(target: Target, queries: list[Query], disjoint: bool = False) -> Sampler:
    if target.timed:
        return time_stages.TimedSampler(target.client, queries, disjoint)
    return NeighbourSampler(target.client, queries)


def _negative_stage(target: LinkTarget, order: SeedOrder, settings: LoaderSettings) -> Stage:
    pairs = target.pairs
    if not pairs.shared_ends:
        return partial(stages.add_negatives, sampler=_pair_sampler(target, order, settings))
    scores = min(settings.batch_size, len(order)) * min(pairs.negatives, target.client.manifest.num_nodes)
    require_memory(_BYTES_PER_SCORE * scores, "A batch's negatives", "Lower --negatives or --batch-size")
    distribution = node_distribution(pairs.negatives_from, Population.everyone(target.client), target.placement)
    return partial(target.add_shared_negatives, distribution=distribution)


def _pair_sampler(target: LinkTarget, order: SeedOrder, settings: LoaderSettings) -> stages.PairSampler:
    negatives = target.pairs.negatives
    pairs = min(settings.batch_size, len(order)) * (1 + negatives)
    require_memory(_BYTES_PER_PAIR * pairs, "A batch's negatives", "Lower --negatives or --batch-size")
    distribution = partial(node_distribution, target.pairs.negatives_from, placement=target.placement)
    if target.timed:
        return time_stages.TimedNegativeSampler(target.client, negatives, distribution)
    return NegativeSampler(negatives, distribution(Population.everyone(target.client)))
