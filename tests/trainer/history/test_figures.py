"""A history equals a pandas computation on the raw tables, on one host and on several."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import graphshard as gs
from graphshard.partition.store.manifest import Clock, Labels, View
from graphshard.server.client import GraphClient
from graphshard.server.host import HostParts
from graphshard.server.kernels import timelines
from graphshard.server.tables import id_table
from graphshard.trainer.config.alignment import Alignment
from graphshard.trainer.config.times import history_windows
from graphshard.trainer.history.layout import layout_for
from graphshard.trainer.history.reader import History, HistoryReader, scaled
from graphshard.trainer.runtime.placement import Placement
from graphshard.trainer.runtime.ranks import Ranks
from tests.support import cut_files, served, table

CUSTOMERS = 12
WINDOWS = ["4", "30"]  # so an active day is 4 long
PERIODS = ["latest 1", "latest 5", "latest 20", "last 4", "last 30", "ever"]
YAML = """
nodes:
  customer: {file: customers.csv}
  order: {file: orders.csv, time: time, features: [amount], links: {customer: customer}}
edges:
  pays: {file: pays.csv, from: customer, to: customer, time: time, features: [sum], reverse: true, split: split}
"""


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """Customers, their orders, and payments between them. Customer 0 is a hub, and the last has no past."""
    random = np.random.default_rng(0)

    def customers(count):
        return random.integers(CUSTOMERS - 1, size=count) * (random.random(count) < 0.7)

    orders = pd.DataFrame({"id": range(150), "customer": customers(150), "time": random.integers(100, size=150)})
    orders["amount"] = random.integers(-50, 50, size=150) / 4
    pays = pd.DataFrame({"src": customers(300), "dst": customers(300), "time": random.integers(100, size=300)})
    pays = pays[pays.src != pays.dst].assign(low=lambda t: t.iloc[:, :2].min(axis=1), both=lambda t: t.src + t.dst)
    pays = pays.drop_duplicates(["low", "both", "time"])[["src", "dst", "time"]].reset_index(drop=True)
    pays["sum"] = random.integers(1000, size=len(pays)) / 8
    pays["split"] = random.choice(["train", "train", "val", "test"], len(pays))
    tables = {"customers": pd.DataFrame({"id": range(CUSTOMERS)}), "orders": orders, "pays": pays}
    files = {f"{name}.csv": table.to_csv(index=False) for name, table in tables.items()} | {"graph.yaml": YAML}
    folder = tmp_path_factory.mktemp("shop")
    return SimpleNamespace(orders=orders, pays=pays, parts=cut_files(folder, files, 3), whole=cut_files(folder, files))


def expected(events, column, time, horizon=0):
    """The figures of a table's rows before `time`, in the order of their names."""
    past = events[(events.time < time) & (events.time >= time - (horizon or np.inf))].sort_values("time", kind="stable")
    periods = [
        past.tail(1),
        past.tail(5),
        past.tail(20),
        past[past.time >= time - 4],
        past[past.time >= time - 30],
        past,
    ]
    return [
        value
        for rows in periods
        for value in (len(rows), (rows.time // 4).nunique(), time - rows.time.min(), rows[column].mean())
    ]


def of_customer(shop, customer, time, view=View.ALL, horizon=0):
    pays = shop.pays if view == View.ALL else shop.pays[shop.pays.split == "train"]
    return [
        *expected(pays[pays.dst == customer], "sum", time, horizon),
        *expected(pays[pays.src == customer], "sum", time, horizon),
        *expected(shop.orders[shop.orders.customer == customer], "amount", time, horizon),
    ]


def of_pair(shop, src, dst, time, view=View.ALL, horizon=0):
    pays = shop.pays if view == View.ALL else shop.pays[shop.pays.split == "train"]
    there = pays[(pays.src == src) & (pays.dst == dst)]
    back = pays[(pays.src == dst) & (pays.dst == src)]
    return [*expected(there, "sum", time, horizon), *expected(back, "sum", time, horizon)]


def assert_equal(found, wanted):
    np.testing.assert_allclose(np.asarray(found, float), np.array(wanted, float), rtol=1e-6, atol=1e-9)


@pytest.fixture(scope="module")
def cluster(shop, tmp_path_factory):
    """Three hosts, whose timelines were written a few edges at a time."""
    scratch = tmp_path_factory.mktemp("scratch")
    (scratch / "job").mkdir()
    with served(shop.parts, 3, scratch, message_bytes=2000) as hosts, pytest.MonkeyPatch.context() as patch:
        patch.setattr(timelines, "_EDGES_AT_ONCE", 40)
        patch.setattr(timelines, "_FEATURE_BYTES_AT_ONCE", 200)
        manifest = hosts.manifest
        ranks = Ranks(Placement(shop.parts, scratch, "job", manifest.fingerprint, tuple(hosts.endpoints[:1])))
        history = History(
            layout_for(manifest, WINDOWS, [1], [0]), hosts.client, Alignment.identity(manifest), None, False
        )
        writer = GraphClient(HostParts(shop.parts, manifest, range(3), scratch), [])
        for view in (View.ALL, View.TRAIN):
            HistoryReader(replace(history, client=writer), view, False, 0, ranks)
        hosts.reader = lambda view, horizon: HistoryReader(history, view, False, horizon, ranks)
        hosts.ids = hosts.client.fetch(id_table(manifest), np.arange(CUSTOMERS)).astype(np.int64)
        yield hosts


@settings(max_examples=20, deadline=None)
@given(
    st.lists(st.tuples(*[st.integers(0, CUSTOMERS - 1)] * 2, st.integers(-2, 110)), min_size=1, max_size=4),
    st.sampled_from([View.ALL, View.TRAIN]),
    st.sampled_from([0, 0, 1, 17]),
)
def test_figures_from_several_hosts_equal_a_pandas_computation(shop, cluster, asked, view, horizon):
    reader = cluster.reader(view, horizon)
    src, dst, times = np.array(asked).T.copy()
    found = reader.of_nodes(cluster.ids[src], times)["customer"]
    assert_equal(found, [of_customer(shop, node, time, view, horizon) for node, _, time in asked])
    found = reader.of_pairs(cluster.ids[src], cluster.ids[dst], times)
    assert_equal(found, [of_pair(shop, *row, view, horizon) for row in asked])


def test_no_bit_depends_on_the_cut_or_the_hosts(shop, cluster):
    labels = pd.DataFrame({"id": range(CUSTOMERS), "time": 70, "label": "a", "split": "train"})
    labels.loc[0, "label"] = "b"
    with gs.connect(shop.whole) as job:
        arguments = {"node_type": "customer", "history": "exact", "history_windows": WINDOWS}
        (batch,) = gs.NodeLoader(job, fanout=[], labels=labels, **arguments)
    calls = cluster.client.calls
    remote = cluster.reader(View.ALL, 0).of_nodes(cluster.ids[batch.index], np.full(CUSTOMERS, 70))["customer"]
    assert cluster.client.calls > calls
    assert np.array_equal(batch.history["customer"], remote.astype(np.float32), equal_nan=True)


@pytest.mark.parametrize(("split", "view", "window"), [("train", View.TRAIN, None), ("val", View.ALL, 17)])
def test_a_link_loader_gives_the_figures_of_each_end_and_pair(shop, split, view, window):
    with gs.connect(shop.parts) as job:
        arguments = {"edge_types": ["pays"], "history": "exact", "history_windows": WINDOWS, "window": window}
        loader = gs.LinkLoader(job, split, fanout=[1], negatives=1, batch_size=6, **arguments)
        batch = next(iter(loader))
        ids = torch.tensor(job.ids(batch, "inputs", "customer").to_pylist())
    src, dst = batch.endpoints({"customer": torch.cat([ids[:, None], batch.history["customer"]], 1)})
    for seed, time in enumerate(batch.time.tolist()):
        assert_equal(src[seed, 0, 1:], of_customer(shop, src[seed, 0, 0].item(), time, view, window))
        for pair in range(2):
            ends = (src[seed, pair, 0].item(), dst[seed, pair, 0].item())
            assert_equal(batch.pair_history[seed, pair], of_pair(shop, *ends, time, view, window))
    assert len(loader.pair_history_names) == batch.pair_history.shape[2]
    assert loader.pair_history_names[3] == "pays from src to dst: mean of sum, latest 1"
    assert loader.pair_history_names[-4] == "pays from dst to src: count, ever"


def test_neighbours_get_their_figures_at_the_time_of_their_seed(shop):
    with gs.connect(shop.parts) as job:
        arguments = {"node_type": "order", "history": "exact", "history_windows": WINDOWS, "batch_size": 1}
        loader = gs.NodeLoader(job, "all", fanout=[1], **arguments)
        for _, batch in zip(range(4), loader, strict=False):
            order = shop.orders.iloc[batch.index.item()]
            assert_equal(batch.history["customer"], [of_customer(shop, order.customer, order.time)])
    names = loader.history_names["customer"]
    assert [name.split(", ")[1] for name in names[-24::4]] == PERIODS and "mean of order.amount" in names[-1]


def test_a_relation_that_no_hop_samples_gives_no_figures(shop):
    with gs.connect(shop.parts) as job:
        loader = gs.NodeLoader(job, "all", node_type="order", fanout=[{"pays": 0, "*": 1}], history=True)
    assert not [name for name in loader.history_names["customer"] if name.startswith("pays:")]
    assert len(loader.history_names["customer"]) == 2 * 9 * 4 - 2 * 4  # the span has room for only four windows


def label_table(splits):
    times = np.arange(10, 100, 10)
    return pd.DataFrame({"id": 1, "time": times, "label": times * 1.5 + 0.25, "split": splits})


def earlier_labels(shop, labels, split):
    """For each seed of a split in time order: how many labels it sees, and the age of the latest."""
    with gs.connect(shop.parts) as job:
        arguments = {"node_type": "customer", "history": "exact", "label_window": 20, "shuffle": "global"}
        loader = gs.NodeLoader(job, split, fanout=[], labels=labels, **arguments)
        (batch,) = loader
    assert batch.y[:, 0].tolist() == (batch.time * 1.5 + 0.25).tolist()
    names = loader.history_names["customer"]
    columns = [names.index(f"earlier labels: {name}") for name in ("count, ever", "age of first, latest 1")]
    return batch.history["customer"][batch.time.argsort()][:, columns].T.nan_to_num(-1).tolist()


def test_a_label_is_history_once_its_window_has_closed(shop):
    labels = label_table(["train"] * 5 + ["val"] * 2 + ["test"] * 2)
    assert earlier_labels(shop, labels, "train") == [[0, 0, 1, 2, 3], [-1, -1, 1, 1, 1]]
    assert earlier_labels(shop, labels, "test") == [[6, 7], [1, 1]]


def test_no_seed_sees_a_label_of_a_later_split(shop):
    labels = label_table(["test", "val", "train", "train", "train", "train", "train", "val", "test"])
    assert earlier_labels(shop, labels, "train")[0] == [0, 0, 1, 2, 3]
    assert earlier_labels(shop, labels, "val")[0] == [0, 5]


def test_a_loader_takes_labels_without_times_from_a_file(plain, tmp_path):
    with gs.connect(plain.parts(2)) as job:
        ids = job.ids(next(iter(gs.NodeLoader(job, fanout=[], batch_size=3)))).to_pylist()
        labels = pd.DataFrame({"id": ids, "label": ["no", "yes", "no"], "split": ["train", "train", "val"]})
        labels.to_csv(tmp_path / "labels.csv", index=False)
        loader = gs.NodeLoader(job, fanout=[2], labels=tmp_path / "labels.csv")
        (batch,) = loader
        found = dict(zip(job.ids(batch).to_pylist(), batch.y.tolist(), strict=True))
        assert {node: loader.label_names[y] for node, y in found.items()} == {ids[0]: "no", ids[1]: "yes"}
        with pytest.raises(gs.InputError, match="already has a label"):
            gs.NodeLoader(job, fanout=[2], labels=labels.iloc[[0, 1, 0]])
        with pytest.raises(gs.InputError, match="History needs seeds that have times"):
            gs.NodeLoader(job, fanout=[2], history=True)


@pytest.mark.parametrize(
    ("clock", "trained_until", "windows"),
    [
        ({"unit": "s", "latest": 10**9}, None, ["30d", "90d", "365d", "1095d", "3650d"]),
        ({"unit": "s", "latest": 10**9, "val_from": 86_400 * 200}, None, ["6h", "1d", "7d", "30d", "90d"]),
        ({"unit": "ms", "latest": 10**12}, 86_400_000 * 200, ["6h", "1d", "7d", "30d", "90d"]),
        ({"latest": 5000, "decimals": 2}, None, ["0.1", "0.3", "1", "3", "10"]),
        ({"latest": 0}, None, ["1"]),
    ],
)
def test_windows_follow_the_training_period(clock, trained_until, windows):
    labels = Labels(kind="class", names=[0, 1], trained_until=trained_until)
    assert history_windows(Clock(**{"kind": "number", "decimals": 0, "earliest": 0, **clock}), labels) == windows


def test_ages_beyond_those_of_training_are_scaled_alike():
    ages = np.array([10, 59, 60, 10**12, np.nan])
    recency = scaled(np.stack([ages, ages, ages], 1)[:, None], [4, 30])[:, 0, 2]
    assert recency[0] > recency[1] > 0 and np.allclose(recency[2:], 0, atol=1e-6)


def history_of(parts, split="train", **arguments):
    """The named figures of a split's nodes, by their IDs."""
    with gs.connect(parts) as job:
        loader = gs.NodeLoader(job, split, fanout=[], history="exact", history_windows=WINDOWS, **arguments)
        (batch,) = loader
        ((name, names),) = loader.history_names.items()
        return pd.DataFrame(batch.history[name].numpy(), job.ids(batch).to_pylist(), names)


def one_target(folder, header, *columns, entry=""):
    """Node 0, at time 99, and edges to it at times 1, 2 and so on. Of their sources, node 1 is trained on and 2 not."""
    edges = table(f"dst,time,{header}", [0] * len(columns[0]), range(1, len(columns[0]) + 1), *columns)
    nodes = "id,time,label,split\n0,99,a,train\n1,0,b,train\n2,0,b,val\n"
    yaml = f"nodes: {{n: {{file: n.csv, time: time}}}}\nedges: {{e: {{file: e.csv, time: time{entry}}}}}"
    return cut_files(folder, {"n.csv": nodes, "e.csv": edges, "graph.yaml": yaml})


@pytest.mark.parametrize(("arguments", "count"), [({}, 4), ({"inductive": True}, 3), ({"weighted": True}, 2)])
def test_only_edges_that_could_be_sampled_count(tmp_path, arguments, count):
    parts = one_target(tmp_path, "src,w", [1, 1, 1, 2], [0, 0, 1, 1], entry=", weight: w")
    assert history_of(parts, **arguments).loc[0, "e: count, ever"] == count


def test_encoded_columns_give_means_and_shares(tmp_path):
    stars = [1, 3, 3, 3, 3, 3, 5, 5]
    kinds = ["view"] * 6 + ["buy"] * 2
    entry = ", encode: {stars: number, kind: category}"
    figures = history_of(one_target(tmp_path, "src,stars,kind", [1] * 8, stars, kinds, entry=entry)).loc[0]
    assert figures["e: mean of kind = buy, latest 5"] == pytest.approx(0.4)
    assert figures[["e: mean of stars is low, ever", "e: mean of stars is high, ever"]].tolist() == [1 / 8, 2 / 8]
    assert figures["e: mean of stars, latest 1"] == pytest.approx((5 - np.mean(stars)) / np.std(stars), rel=1e-5)


def test_many_relations_of_one_table_count_as_one(tmp_path):
    kinds = [f"r{19 - i}" for i in range(20)]
    figures = history_of(one_target(tmp_path, "src,r", [1] * 20, kinds, entry=", relation: r")).loc[0]
    assert len(figures) == 3 * len(PERIODS)
    assert figures[["e: count, ever", "e: age of first, latest 5"]].tolist() == [20, 99 - 16]
